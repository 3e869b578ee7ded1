//! `jitllm manual`, which writes the manual pages and shell completions of the three programs.

use std::path::PathBuf;
use std::{fs, io};

use anyhow::anyhow;
use clap::{Args, CommandFactory};
use clap_complete::Shell;

use crate::{Client, Daemon, Local};

#[derive(Args)]
pub struct Manual {
    /// It gets the folders man1, bash, zsh and fish
    #[arg(value_name = "DIR")]
    folder: PathBuf,
}

impl Manual {
    pub fn run(self) -> anyhow::Result<()> {
        self.write().map_err(|error| {
            anyhow!(
                "cannot write in {}: {error}; name a writable folder",
                self.folder.display()
            )
        })
    }

    fn write(&self) -> io::Result<()> {
        let folder = |name: &str| {
            let path = self.folder.join(name);
            fs::create_dir_all(&path).map(|()| path)
        };
        for mut command in [Local::command(), Daemon::command(), Client::command()] {
            let name = command.get_name().to_owned();
            clap_mangen::generate_to(command.clone(), folder("man1")?)?;
            // The names under which each shell looks for them.
            for (shell, file) in [
                (Shell::Bash, name.clone()),
                (Shell::Zsh, format!("_{name}")),
                (Shell::Fish, format!("{name}.fish")),
            ] {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut command, &name, &mut script);
                fs::write(folder(&shell.to_string())?.join(file), script)?;
            }
        }
        Ok(())
    }
}
