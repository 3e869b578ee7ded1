//! Runs programs in a temporary folder, with an environment of their own.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::{env, fs, iter};

use tempfile::TempDir;

use super::{Process, Server, TinyModel, list, number, programs, string, wait_for};

/// A chat model whose context is long enough for a request to outlast any test.
pub fn tiny() -> TinyModel {
    TinyModel {
        layers: 2,
        context: 1 << 18,
        chat: true,
        ..TinyModel::stories260k()
    }
}

/// With enough layers to page, and weights that outweigh its scratch.
pub fn deep() -> TinyModel {
    TinyModel {
        layers: 12,
        width: 128,
        ffn_width: 512,
        context: 4096,
        ..tiny()
    }
}

#[derive(Clone)]
pub struct Sandbox {
    folder: Rc<TempDir>,
    variables: Vec<(String, String)>,
}

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self {
            folder: Rc::new(TempDir::new().unwrap()),
            variables: Vec::new(),
        };
        fs::create_dir(sandbox.path("models")).unwrap();
        sandbox
    }

    /// With `tiny.gguf` and `models/tiny.jlm`.
    pub fn with(model: &TinyModel) -> Self {
        let sandbox = Self::new();
        sandbox.add("tiny", model);
        sandbox
    }

    pub fn add(&self, name: &str, model: &TinyModel) {
        model.write_gguf(&self.path(&format!("{name}.gguf")));
        self.run(&format!("jitllm convert {name}.gguf models/{name}.jlm"))
            .ok();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Even while a program writes to it.
    pub fn delete_folder(&self, name: &str) {
        _ = wait_for(|| fs::remove_dir_all(self.path(name)), Result::is_ok);
    }

    /// The same folder, with one more variable.
    pub fn env(&self, name: &str, value: &str) -> Self {
        let mut sandbox = self.clone();
        sandbox.variables.push((name.into(), value.into()));
        sandbox
    }

    /// `line` is split at white space.
    pub fn command(&self, line: &str) -> Command {
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path = iter::once(programs::folder()).chain(env::split_paths(&inherited));
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command
            .args(words)
            .current_dir(self.path(""))
            .stdin(Stdio::null())
            .env_clear();
        command.env("PATH", env::join_paths(path).unwrap());
        command
            .env("HOME", self.path(""))
            .env("XDG_DATA_HOME", self.path("data"));
        // What a test finds must not depend on this machine's GPUs.
        command.env(super::gpu::DRIVERS, "no-driver.json");
        command.envs(self.variables.iter().cloned());
        command
    }

    pub fn run(&self, line: &str) -> Process {
        Process::start(&mut self.command(line))
    }

    /// Starts a server, on one thread unless `flags` say otherwise, and does not wait for it.
    pub fn try_serve(&self, flags: &str) -> Process {
        self.run(&format!(
            "jitllmd serve -addr 127.0.0.1:0 -models models -threads 1 {flags}"
        ))
    }

    pub fn serve(&self, flags: &str) -> Server {
        Server::of(self, self.try_serve(flags))
    }

    /// A separate pager at `pager.sock`, once it listens.
    pub fn pager(&self, flags: &str) -> Process {
        let pager = self.run(&format!("jitllmd pager -socket pager.sock {flags}"));
        pager.wait_for_log("listens on");
        pager
    }

    /// The kernels that this CPU runs.
    pub fn cpu_tiers(&self) -> Vec<String> {
        let report = self.run("jitllm doctor").json();
        list(&report["host"]["cpu_tiers"])
            .iter()
            .map(|tier| string(tier).to_owned())
            .collect()
    }

    /// A figure that `jitllm info` gives for a model.
    pub fn info(&self, name: &str, figure: &str) -> u64 {
        number(
            &self
                .run(&format!("jitllm info models/{name}.jlm -json"))
                .json()[figure],
        ) as u64
    }

    /// The size of so many tokens' KV in `tiny`.
    pub fn kv_bytes(&self, tokens: u64) -> u64 {
        tokens * self.info("tiny", "kv_bytes_per_token")
    }
}
