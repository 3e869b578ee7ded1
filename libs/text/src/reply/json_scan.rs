//! Follows the nesting of JSON that arrives in pieces, without judging it.

#[derive(Clone, Copy, Default)]
pub struct Scan {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    /// Bytes of the text that have been looked at.
    pub seen: usize,
}

#[derive(PartialEq)]
pub enum Turn {
    /// A bracket has led to this depth, and is the last byte seen.
    Opened(usize),
    Closed(usize),
    /// A `<` follows what has been seen, so the model has left its JSON unfinished.
    Broken,
}

impl Scan {
    /// Looks on to the next turn, or to the end of the text.
    pub fn next(&mut self, text: &str) -> Option<Turn> {
        for &byte in &text.as_bytes()[self.seen..] {
            if byte == b'<' && !self.in_string {
                return Some(Turn::Broken);
            }
            self.seen += 1;
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'"' => self.in_string = !self.in_string,
                b'\\' => self.is_escaped = self.in_string,
                b'{' | b'[' if !self.in_string => {
                    self.depth += 1;
                    return Some(Turn::Opened(self.depth));
                }
                b'}' | b']' if !self.in_string => {
                    self.depth = self.depth.saturating_sub(1);
                    return Some(Turn::Closed(self.depth));
                }
                _ => {}
            }
        }
        None
    }
}
