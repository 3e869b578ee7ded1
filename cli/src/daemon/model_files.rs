//! Finds the server's default folders, and the model file that a name stands for.

use std::path::{Path, PathBuf};

use jitllm_container::ModelFile;
use jitllm_sys::host::xdg_folder;

pub fn default_models_folder() -> PathBuf {
    xdg_folder("XDG_DATA_HOME", ".local/share").join("models")
}

pub fn default_state_folder() -> PathBuf {
    xdg_folder("XDG_STATE_HOME", ".local/state")
}

/// A bare name is looked for in the models folder first, since that is what the name means in
/// requests.
pub fn resolve(name: &Path, folder: &Path) -> Result<PathBuf, String> {
    let stored = folder.join(name);
    let suffixed = folder.join(name).with_added_extension("jlm");
    let is_bare = name.components().count() == 1;
    let places = if is_bare {
        [&stored, &suffixed, name]
    } else {
        [name, &stored, &suffixed]
    };
    let Some(path) = places.into_iter().find(|path| path.is_file()) else {
        let name = name.display();
        let folder = folder.display();
        return Err(format!(
            "{name}: no such file, here or in {folder}; make a .jlm with `jitllm convert SRC \
             DST.jlm`"
        ));
    };
    ModelFile::open(path).map_err(|error| error.to_string())?;
    Ok(path.to_owned())
}
