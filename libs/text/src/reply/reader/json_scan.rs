//! Follows the nesting of JSON that arrives in pieces, without validating it.

#[derive(Clone, Copy, Default)]
pub struct JsonScanner {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    /// Bytes of the text that have been looked at.
    pub seen: usize,
}

#[derive(PartialEq)]
pub enum JsonEvent {
    /// A bracket has led to this depth, and is the last byte seen.
    Opened(usize),
    Closed(usize),
    /// A `<` follows what has been seen, so the model has left its JSON unfinished.
    Unfinished,
}

impl JsonScanner {
    /// Scans on to the next event. Returns `None` at the end of the text.
    pub fn next(&mut self, text: &str) -> Option<JsonEvent> {
        for &byte in &text.as_bytes()[self.seen..] {
            if byte == b'<' && !self.in_string {
                return Some(JsonEvent::Unfinished);
            }
            self.seen += 1;
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'"' => self.in_string = !self.in_string,
                b'\\' => self.is_escaped = self.in_string,
                b'{' | b'[' if !self.in_string => {
                    self.depth += 1;
                    return Some(JsonEvent::Opened(self.depth));
                }
                b'}' | b']' if !self.in_string => {
                    self.depth = self.depth.saturating_sub(1);
                    return Some(JsonEvent::Closed(self.depth));
                }
                _ => {}
            }
        }
        None
    }
}
