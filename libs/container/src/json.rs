//! Bounds the memory that parsing JSON from a file takes, which depends on its values and not on
//! its bytes.

/// Whether `json` has at most `free` values, and one more for each `bytes_each` of its bytes. It
/// counts too many, since it does not look at what is inside a string.
pub fn is_sparse(json: &[u8], free: usize, bytes_each: usize) -> bool {
    json.iter()
        .filter(|byte| matches!(byte, b',' | b'[' | b'{'))
        .count()
        <= free + json.len() / bytes_each
}
