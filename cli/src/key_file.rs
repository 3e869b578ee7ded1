//! Reads a file of API keys, for the server and for its clients.

use std::path::Path;

/// The lines that hold a key, with their numbers. A file without any is an error, since it would
/// let everybody in.
pub fn lines(path: &Path) -> Result<Vec<(usize, String)>, String> {
    let text = crate::text_file::read(path)?;
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
    let keys: Vec<_> = lines
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
        .map(|(number, line)| (number, line.to_owned()))
        .collect();
    if keys.is_empty() {
        Err("it holds no key; write one on each line".into())
    } else {
        Ok(keys)
    }
}
