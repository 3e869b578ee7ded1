//! One block on disk: where it is kept, and what its file holds.
//!
//! The folder is named by a hash of the id, which stands for the arithmetic and the owner, and of
//! all tokens up to the block's first. The file is named by the block's own tokens, so a listing
//! finds the closest match. It holds a checksum, the id, a digest of all tokens before the block,
//! the block's own tokens, and the block. So its size does not depend on where in a sequence it is.

use std::ops::Range;
use std::path::{Path, PathBuf};

use jitllm_model::{BLOCK_TOKENS, Batch};
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::cache::common_prefix;

pub const EXTENSION: &str = "kv";
const HEX_DIGITS: usize = 6;
/// It is part of the id, so that files of another layout are never found.
const LAYOUT: u32 = 2;
/// Where the digest is in a file, after the checksum and the id.
const HISTORY: Range<usize> = 32..64;
/// The most that a file holds beside its block.
pub const OVERHEAD_BYTES: usize = HISTORY.end + 4 * BLOCK_TOKENS;

pub fn block_start(tokens: &[u32]) -> usize {
    (tokens.len() - 1) / BLOCK_TOKENS * BLOCK_TOKENS
}

/// Digests the tokens before a block. Blocks mostly come in order, so it goes on from the last.
///
/// The digest stands in for those tokens, and so must be one that no prompt can make collide.
#[derive(Default)]
pub struct History {
    tokens: Vec<u32>,
    hash: Sha256,
}

impl History {
    /// For the last block that `tokens` reach into.
    pub fn digest(&mut self, tokens: &[u32]) -> [u8; 32] {
        let earlier = &tokens[..block_start(tokens)];
        if !earlier.starts_with(&self.tokens) {
            *self = Self::default();
        }
        let new = &earlier[self.tokens.len()..];
        self.hash.update(token_bytes(new));
        self.tokens.extend(new);
        self.hash.clone().finalize().into()
    }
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
            id: xxh3_128(format!("{LAYOUT} {arithmetic_id}").as_bytes()),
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
        self.folder_named(&hash)
    }

    pub fn path(&self, tokens: &[u32]) -> PathBuf {
        self.folder(tokens)
            .join(name(&tokens[block_start(tokens)..]))
    }

    /// Those of all blocks of a sequence, in order. It hashes each token once.
    pub fn all_paths(&self, tokens: &[u32]) -> impl Iterator<Item = PathBuf> {
        let mut hash = Xxh3::new();
        hash.update(&self.id.to_le_bytes());
        tokens.chunks(BLOCK_TOKENS).map(move |own| {
            hash.update(&token_bytes(&own[..1]));
            let folder = self.folder_named(&hash);
            hash.update(&token_bytes(&own[1..]));
            folder.join(name(own))
        })
    }

    fn folder_named(&self, hash: &Xxh3) -> PathBuf {
        self.root.join(format!("{:032x}", hash.digest128()))
    }

    /// It is incomplete until it is sealed.
    pub fn encode(&self, tokens: &[u32], block: &[u8]) -> Vec<u8> {
        let own = token_bytes(&tokens[block_start(tokens)..]);
        [&[0; 16][..], &self.id.to_le_bytes(), &[0; 32], &own, block].concat()
    }

    /// The block, and how many of `tokens` it is good for. What is stored decides, never the name.
    pub fn decode<'a>(
        &self,
        file: &'a [u8],
        tokens: &[u32],
        history: &mut History,
        block_bytes: usize,
    ) -> Option<(&'a [u8], usize)> {
        let (checksum, body) = file.split_first_chunk()?;
        let (id, rest) = body.split_first_chunk()?;
        let (digest, rest) = rest.split_first_chunk()?;
        let (own, block) = rest.split_at(rest.len().checked_sub(block_bytes)?);
        let own = own.as_chunks().0.iter().copied().map(u32::from_le_bytes);
        let is_sound = u128::from_le_bytes(*checksum) == xxh3_128(body)
            && u128::from_le_bytes(*id) == self.id
            && *digest == history.digest(tokens);
        let start = block_start(tokens);
        is_sound.then(|| {
            (
                block,
                start + common_prefix(&Vec::from_iter(own), &tokens[start..]),
            )
        })
    }
}

/// Fills in an encoded entry's digest and checksum. This is apart, so that the engine's thread need
/// not.
pub fn seal(file: &mut [u8], tokens: &[u32], history: &mut History) {
    file[HISTORY].copy_from_slice(&history.digest(tokens));
    let (checksum, body) = file.split_at_mut(16);
    checksum.copy_from_slice(&xxh3_128(body).to_le_bytes());
}

/// An image's token is named by its first digits, which no token of a vocabulary has.
pub fn name(block_tokens: &[u32]) -> String {
    let shortened = |token: &u32| {
        if *token < Batch::IMAGE_TOKEN {
            *token
        } else {
            token >> 8
        }
    };
    let digits: String = block_tokens
        .iter()
        .map(shortened)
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
