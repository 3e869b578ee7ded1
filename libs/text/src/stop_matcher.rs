//! Finds a stop string in text that arrives in pieces.

/// A Knuth-Morris-Pratt matcher, so that a long stop string costs no more per token than a short
/// one.
#[derive(Clone, Debug)]
pub struct StopMatcher {
    pub bytes: Vec<u8>,
    /// For a match of `i + 1` bytes, the longest shorter match that it ends with.
    fallback: Vec<usize>,
    /// How many of its first bytes the text so far ends with.
    pub matched: usize,
}

impl StopMatcher {
    pub fn new(text: &str) -> Self {
        let mut stop = Self {
            bytes: text.into(),
            fallback: vec![0],
            matched: 0,
        };
        for byte in text.bytes().skip(1) {
            stop.advance(byte);
            stop.fallback.push(stop.matched);
        }
        Self { matched: 0, ..stop }
    }

    fn advance(&mut self, byte: u8) {
        while self.matched > 0 && self.bytes[self.matched] != byte {
            self.matched = self.fallback[self.matched - 1];
        }
        self.matched += usize::from(self.bytes[self.matched] == byte);
    }

    /// The offset in `bytes` at which the stop string ends, if it does.
    pub fn feed(&mut self, bytes: &[u8]) -> Option<usize> {
        let last = bytes.iter().position(|&byte| {
            self.advance(byte);
            self.matched == self.bytes.len()
        });
        Some(last? + 1)
    }
}
