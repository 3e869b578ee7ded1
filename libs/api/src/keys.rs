//! Reads a key line, which the server and its clients take from the same variables and files.

/// Returns the part of `KEY [label=NAME] ...` that a client sends as its bearer token.
pub fn key_secret(line: &str) -> &str {
    line.split_whitespace().next().unwrap_or_default()
}
