//! Finds out that a text has too many tokens, without the time and memory of encoding all of it.

use super::{EncodeOptions, Tokenizer};

const PIECE_BYTES: usize = 16 << 10;
/// A cut changes only the tokens near it, so it adds far fewer than this.
const TOKENS_PER_CUT: usize = 64;

/// The start of a text, which alone has too many tokens.
#[derive(Clone, Copy, Debug)]
pub struct Overflow {
    pub bytes: usize,
    /// Within a few for each piece.
    pub tokens: usize,
}

impl Tokenizer {
    /// Encodes `texts` piece by piece, until they clearly have more than `most_tokens` together.
    pub fn find_overflow(&self, texts: &[&str], most_tokens: usize) -> Option<Overflow> {
        // A control token's text gives the fewest tokens in this way.
        let options = EncodeOptions {
            add_bos: false,
            parse_control: true,
        };
        let mut read = Overflow {
            bytes: 0,
            tokens: 0,
        };
        let mut certain_tokens = 0;
        for mut rest in texts.iter().copied() {
            while !rest.is_empty() {
                let piece;
                (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
                let tokens = self.encode(piece, options).ok()?.len();
                read.bytes += piece.len();
                read.tokens += tokens;
                certain_tokens += tokens.saturating_sub(TOKENS_PER_CUT);
                if certain_tokens > most_tokens {
                    return Some(read);
                }
            }
        }
        None
    }
}
