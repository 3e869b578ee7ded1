//! The `rm` verb, which removes models from the models folder.

use anyhow::anyhow;
use clap::Args;

use crate::models_folder::{ModelsFlag, names, stored};
use crate::output;

#[derive(Args)]
pub struct Remove {
    /// A name that `jitllm list` shows, or what the model was pulled as
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,
    #[command(flatten)]
    models: ModelsFlag,
}

impl Remove {
    pub fn run(self) -> anyhow::Result<()> {
        let folder = self.models.folder();
        let known = stored::all_names(&folder);
        let find = |typed: &String| {
            stored::choose(typed, &folder, known.iter()).ok_or_else(|| {
                anyhow!(
                    "there is no model `{typed}` in {}, which has {}; check the name, or -models",
                    folder.display(),
                    names::list(known.iter())
                )
            })
        };
        // A mistyped name stops the command before anything is gone.
        let found: Vec<_> = self.names.iter().map(find).collect::<Result<_, _>>()?;
        for name in found {
            stored::remove(name, &folder)?;
            output::line(format_args!("removed {name}"));
        }
        Ok(())
    }
}
