//! Reads a text file that a user has written.

use std::path::Path;

/// The error has the cause and the fix, but not the path.
pub fn read(path: &Path) -> Result<String, String> {
    let bytes =
        std::fs::read(path).map_err(|error| format!("cannot read it: {error}; check the path"))?;
    // Windows PowerShell's `>` writes UTF-16. Without its mark, the zero bytes give it away.
    if matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) || bytes.contains(&0) {
        return Err("it is saved as UTF-16, or is no text; save it as UTF-8".into());
    }
    String::from_utf8(bytes).map_err(|_| "it is not UTF-8 text; save it as UTF-8".into())
}
