//! Reads the server-sent events of a streamed reply.

use serde_json::Value;

#[derive(Default)]
pub struct EventReader {
    /// The start of a line whose end has not come.
    buffer: Vec<u8>,
}

impl EventReader {
    /// Returns the JSON events that these bytes complete.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<Value> {
        self.buffer.extend_from_slice(bytes);
        let last_newline = self.buffer.iter().rposition(|byte| *byte == b'\n');
        let whole = last_newline.map_or(0, |end| end + 1);
        let events = self.buffer[..whole]
            .split(|byte| *byte == b'\n')
            .filter_map(|line| serde_json::from_slice(line.strip_prefix(b"data:")?).ok())
            .collect();
        self.buffer.drain(..whole);
        events
    }
}

pub const UNFINISHED: &str = "a stream ended with no finish reason; see the server's log";

/// The message of an event that reports a failure.
pub fn error_in(event: &Value) -> Option<String> {
    let error = Some(&event["error"]).filter(|error| error.is_object() || error.is_string())?;
    let message = error["message"].as_str();
    Some(message.map_or_else(|| error.to_string(), str::to_owned))
}
