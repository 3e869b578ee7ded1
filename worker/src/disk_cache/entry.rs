//! One block on disk: where it is kept, and what its file holds.
//!
//! The folder is named by a hash of the id, which stands for the arithmetic and the owner, and of
//! all tokens up to the block's first. The file is named by the block's own tokens, so a listing
//! finds the closest match. It holds a checksum, the id, every token from the start of the
//! sequence, and the block.

use std::path::{Path, PathBuf};

use jitllm_model::BLOCK_TOKENS;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::cache::common_prefix;

pub const EXTENSION: &str = "kv";
const HEX_DIGITS: usize = 6;

pub fn block_start(tokens: &[u32]) -> usize {
    (tokens.len() - 1) / BLOCK_TOKENS * BLOCK_TOKENS
}

/// The files of one id.
#[derive(Clone)]
pub struct Entries {
    root: PathBuf,
    id: u128,
}

impl Entries {
    pub fn new(root: &Path, arithmetic_id: &str) -> Self {
        Self {
            root: root.to_owned(),
            id: xxh3_128(arithmetic_id.as_bytes()),
        }
    }

    pub fn of(&self, owner: u64) -> Self {
        Self {
            root: self.root.clone(),
            id: xxh3_128(&[&self.id.to_le_bytes()[..], &owner.to_le_bytes()].concat()),
        }
    }

    /// The folder of the last block that `tokens` reach into.
    pub fn folder(&self, tokens: &[u32]) -> PathBuf {
        let mut hash = Xxh3::new();
        hash.update(&self.id.to_le_bytes());
        hash.update(&token_bytes(&tokens[..=block_start(tokens)]));
        self.root.join(format!("{:032x}", hash.digest128()))
    }

    pub fn path(&self, tokens: &[u32]) -> PathBuf {
        self.folder(tokens)
            .join(name(&tokens[block_start(tokens)..]))
    }

    pub fn encode(&self, tokens: &[u32], block: &[u8]) -> Vec<u8> {
        [
            &[0; 16][..],
            &self.id.to_le_bytes(),
            &token_bytes(tokens),
            block,
        ]
        .concat()
    }

    /// The block, and how many of `tokens` it is good for. The stored tokens decide, never the
    /// name.
    pub fn decode<'a>(
        &self,
        file: &'a [u8],
        tokens: &[u32],
        block_bytes: usize,
    ) -> Option<(&'a [u8], usize)> {
        let (checksum, body) = file.split_first_chunk()?;
        let (id, rest) = body.split_first_chunk()?;
        let (stored, block) = rest.split_at(rest.len().checked_sub(block_bytes)?);
        let stored: Vec<_> = stored
            .as_chunks()
            .0
            .iter()
            .map(|bytes| u32::from_le_bytes(*bytes))
            .collect();
        let sound =
            u128::from_le_bytes(*checksum) == xxh3_128(body) && u128::from_le_bytes(*id) == self.id;
        (sound && !stored.is_empty() && block_start(&stored) == block_start(tokens))
            .then(|| (block, common_prefix(&stored, tokens)))
    }
}

/// Fills in the checksum of an encoded entry. This is apart, so that the engine's thread need not.
pub fn seal(file: &mut [u8]) {
    let (checksum, body) = file.split_at_mut(16);
    checksum.copy_from_slice(&xxh3_128(body).to_le_bytes());
}

pub fn name(block_tokens: &[u32]) -> String {
    let digits: String = block_tokens
        .iter()
        .map(|token| format!("{token:0HEX_DIGITS$x}"))
        .collect();
    format!("{digits}.{EXTENSION}")
}

/// How many tokens two names share.
pub fn shared_tokens(a: &str, b: &str) -> usize {
    a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count() / HEX_DIGITS
}

fn token_bytes(tokens: &[u32]) -> Vec<u8> {
    tokens
        .iter()
        .flat_map(|token| token.to_le_bytes())
        .collect()
}
