//! Names the gateway's files in the `-state` folder, and keeps them private.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use jitllm_journal::{CHANGES, REQUESTS};

pub const OVERRIDES_FILE: &str = "models.json";
pub const LAST_SETTINGS_FILE: &str = "last-settings.json";

/// A folder may hold files that others can read, and the logs name keys and requests.
pub fn make_files_private(folder: &Path) {
    let logs = REQUESTS.paths(folder).chain(CHANGES.paths(folder));
    let others = [LAST_SETTINGS_FILE, OVERRIDES_FILE].map(|name| folder.join(name));
    for path in logs.chain(others) {
        if fs::symlink_metadata(&path).is_ok_and(|file| file.is_file()) {
            let _ = fs::set_permissions(path, fs::Permissions::from_mode(0o600));
        }
    }
}
