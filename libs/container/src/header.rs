//! The fixed-size start of a file.

use xxhash_rust::xxh3::xxh3_64;

use crate::{PAGE_ALIGN, Problem};

pub const FORMAT_VERSION: u32 = 2;
pub(crate) const HEADER_BYTES: usize = 48;
const MAGIC: &[u8; 8] = b"\x89JLM\r\n\x1a\n";
const FOREIGN_MAGIC: &[u8; 8] = b"JITLLM\0\0";

pub fn page_checksum(bytes: &[u8]) -> u64 {
    xxh3_64(bytes)
}

pub(crate) struct Header {
    pub version: u32,
    pub page_count: u32,
    pub index_len: u64,
    pub text_len: u64,
    /// Covers the page checksums and the index that follows them.
    pub index_sum: u64,
    pub text_sum: u64,
}

impl Header {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = [
            &MAGIC[..],
            &self.version.to_le_bytes(),
            &self.page_count.to_le_bytes(),
        ]
        .concat();
        for field in [self.index_len, self.text_len, self.index_sum, self.text_sum] {
            bytes.extend(field.to_le_bytes());
        }
        bytes
    }

    /// `start` is the file's first [`HEADER_BYTES`] bytes, or all of a shorter file.
    pub fn decode(start: &[u8]) -> Result<Self, Problem> {
        if start.starts_with(b"GGUF") {
            return Err(Problem::IsGguf);
        } else if start.starts_with(FOREIGN_MAGIC) {
            return Err(Problem::Foreign);
        } else if !start.starts_with(MAGIC) {
            return Err(Problem::NotJlm);
        } else if start.len() < HEADER_BYTES {
            return Err(Problem::Truncated {
                expected: HEADER_BYTES as u64,
                actual: start.len() as u64,
            });
        }
        let field = |i: usize| u64::from_le_bytes(start.as_chunks().0[i]);
        let version = field(1) as u32;
        let page_count = (field(1) >> 32) as u32;
        match version {
            0 => Err(Problem::Damaged("its format version is 0".into())),
            1..=FORMAT_VERSION => Ok(Self {
                version,
                page_count,
                index_len: field(2),
                text_len: field(3),
                index_sum: field(4),
                text_sum: field(5),
            }),
            _ => Err(Problem::NewerVersion(version)),
        }
    }

    // The offsets saturate, so that absurd lengths fail the check against the file's size.

    pub fn index_start(&self) -> u64 {
        HEADER_BYTES as u64 + 8 * u64::from(self.page_count)
    }

    pub fn text_start(&self) -> u64 {
        self.index_start().saturating_add(self.index_len)
    }

    pub fn data_start(&self) -> u64 {
        let end = self.text_start().saturating_add(self.text_len);
        end.checked_next_multiple_of(PAGE_ALIGN as u64)
            .unwrap_or(u64::MAX)
    }
}
