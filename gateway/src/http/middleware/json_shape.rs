//! Checks the shape of a JSON body, and estimates its memory, before it is parsed.

use crate::error::{ApiError, ErrorCode};

/// The JSON parser's own limit.
const MAX_DEPTH: usize = 127;
const MAX_VALUES: usize = 1 << 22;
/// The text is held raw, parsed, and as copied out of its field.
const TEXT_COPIES: usize = 3;
/// Tools are kept for the template, for the grammar and for a reply that repeats them.
const TOOL_COPIES: usize = 4;
/// Enough of a string to tell the keys that matter here, even if they are spelt with escapes.
const KEY_BYTES: usize = 64;

/// What `serde_json` allocates for this character. A container starts with room for some items.
fn tree_bytes(byte: u8) -> usize {
    match byte {
        b'{' => 376,
        b'[' => 304,
        b',' => 80,
        b':' => 48,
        b'"' => 16,
        _ => 0,
    }
}

/// `key` is as the body spells it, and one with an escape could be any.
fn may_be(key: &[u8], name: &str) -> bool {
    key == name.as_bytes() || key.contains(&b'\\')
}

/// Reads up to the end of a string, and leaves its first bytes in `start`. Returns what the string
/// would take if it were parsed as JSON itself.
fn read_string(json: &mut impl Iterator<Item = u8>, start: &mut Vec<u8>) -> usize {
    start.clear();
    let mut bytes = 0;
    let mut is_escaped = false;
    for byte in json {
        match byte {
            b'"' if !is_escaped => break,
            // This may spell any character.
            b'u' if is_escaped => bytes += tree_bytes(b'{'),
            _ => bytes += tree_bytes(byte),
        }
        is_escaped = byte == b'\\' && !is_escaped;
        if start.len() < KEY_BYTES {
            start.push(byte);
        }
    }
    bytes
}

/// Returns about how much memory the body takes once it is parsed.
pub fn check_shape(mut json: impl Iterator<Item = u8>, len: usize) -> Result<usize, ApiError> {
    let mut bytes = TEXT_COPIES * len;
    let mut depth = 0usize;
    let mut values = 0;
    let mut copies = 1;
    let mut last_string = Vec::new();
    // A call's arguments are JSON in a string, which is parsed too.
    let mut is_arguments = false;
    while let Some(byte) = json.next() {
        bytes += copies * tree_bytes(byte);
        match byte {
            b'"' => {
                let nested_bytes = read_string(&mut json, &mut last_string);
                bytes += tree_bytes(byte) + if is_arguments { nested_bytes } else { 0 };
            }
            b':' if depth == 1 && may_be(&last_string, "tools") => copies = TOOL_COPIES,
            b':' if depth == 1 => copies = 1,
            b':' => is_arguments = may_be(&last_string, "arguments"),
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        if matches!(byte, b'[' | b'{' | b',') {
            values += 1;
            is_arguments = false;
        }
        if depth > MAX_DEPTH {
            return Err(ApiError::invalid_json(format!(
                "its nesting is deeper than {MAX_DEPTH} levels; flatten it"
            )));
        } else if values > MAX_VALUES {
            let message = format!("the body holds more than {MAX_VALUES} values; send less");
            return Err(ApiError::new(ErrorCode::BodyTooLarge, message));
        }
    }
    Ok(bytes)
}
