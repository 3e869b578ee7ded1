//! Opens a file and checks its metadata. Weights are read only by the pager.

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use jitllm_model::ModelSpec;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::header::{HEADER_BYTES, Header};
use crate::index::Index;
use crate::{Error, Group, Page, Problem, Tensor, TextSpec, page_checksum, version1};

/// Identifies a model's weights and graph, whatever the file is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digest(pub u128);

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

pub struct ModelFile {
    path: PathBuf,
    file: File,
    header: Header,
    index: Index,
    digest: Digest,
}

impl ModelFile {
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::read(path).map_err(|problem| problem.at(path))
    }

    // Metadata is read, not mapped: a mapping of a file that someone truncates raises SIGBUS.
    fn read(path: &Path) -> Result<Self, Problem> {
        // Opening a pipe would block, so look first.
        if !path.metadata().map_err(Problem::Read)?.is_file() {
            return Err(Problem::NotJlm);
        }
        let file = File::open(path).map_err(Problem::Read)?;
        let actual = file.metadata().map_err(Problem::Read)?.len();
        let needs = |expected| {
            if actual < expected {
                Err(Problem::Truncated { expected, actual })
            } else {
                Ok(())
            }
        };
        let header = Header::decode(&read_at(&file, 0, actual.min(HEADER_BYTES as u64))?)?;
        needs(header.data_start())?;

        let tables = read_at(
            &file,
            HEADER_BYTES as u64,
            header.text_start() - HEADER_BYTES as u64,
        )?;
        if xxh3_64(&tables) != header.index_sum {
            return Err(Problem::Damaged("its index fails its checksum".into()));
        }
        let (checksums, json) = tables.split_at(8 * header.page_count as usize);
        let mut index = parse_index(json, header.version)?;
        index.check().map_err(Problem::Invalid)?;
        if index.pages.len() != header.page_count as usize {
            return Err(Problem::Damaged("its page counts disagree".into()));
        }
        let mut offset = 0;
        for (page, checksum) in index.pages.iter_mut().zip(checksums.as_chunks().0) {
            page.offset = offset;
            page.checksum = u64::from_le_bytes(*checksum);
            offset += page.len as u64;
        }
        needs(header.data_start() + offset)?;
        Ok(Self {
            path: path.to_owned(),
            file,
            header,
            index,
            digest: Digest(xxh3_128(&tables)),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn spec(&self) -> &ModelSpec {
        &self.index.model
    }

    pub fn tensors(&self) -> &[Tensor] {
        &self.index.tensors
    }

    pub fn pages(&self) -> &[Page] {
        &self.index.pages
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// The file offset of the first page.
    pub fn data_start(&self) -> u64 {
        self.header.data_start()
    }

    /// The size of all pages.
    pub fn weight_bytes(&self) -> u64 {
        self.pages().iter().map(|page| page.len as u64).sum()
    }

    /// The size of these layers' routed experts.
    pub fn expert_bytes(&self, layers: Range<usize>) -> u64 {
        let is_wanted = |tensor: &&Tensor| match tensor.plan.group {
            Group::Expert { layer, .. } => layers.contains(&(layer as usize)),
            _ => false,
        };
        self.tensors()
            .iter()
            .filter(is_wanted)
            .map(Tensor::bytes)
            .sum()
    }

    /// Weight bytes that one token reads: routed experts only, and one row of an untied embedding.
    pub fn bytes_per_token(&self) -> u64 {
        let experts = self.spec().experts();
        let is_tied = self.spec().has_tied_output();
        let read = |tensor: &Tensor| match (tensor.plan.group, experts) {
            _ if self.spec().is_for_prediction(&tensor.plan.name) => 0,
            (Group::Vision, _) => 0,
            (Group::LayerInputs, _)
                if tensor.plan.name == jitllm_model::names::LAYER_INPUT_TABLE =>
            {
                tensor.plan.ty.row_bytes(tensor.plan.cols) as u64
            }
            (Group::Embedding, _) if !is_tied => tensor.plan.ty.row_bytes(tensor.plan.cols) as u64,
            (Group::Expert { expert, .. }, Some(experts)) if expert as usize >= experts.used => 0,
            _ => tensor.bytes(),
        };
        self.tensors().iter().map(read).sum()
    }

    pub fn read_text(&self) -> Result<TextSpec, Error> {
        let read = || {
            let json = read_at(&self.file, self.header.text_start(), self.header.text_len)?;
            if xxh3_64(&json) != self.header.text_sum {
                return Err(Problem::Damaged("its vocabulary fails its checksum".into()));
            }
            parse(&json)
        };
        read().map_err(|problem| problem.at(&self.path))
    }

    /// Checks bytes that were read as page number `page`.
    pub fn check_page(&self, page: usize, bytes: &[u8]) -> Result<(), Error> {
        let Page {
            checksum, group, ..
        } = self.index.pages[page];
        if page_checksum(bytes) == checksum {
            return Ok(());
        }
        Err(Problem::Damaged(format!("page {page} ({group:?}) fails its checksum")).at(&self.path))
    }

    /// Reads and checks one page through the file cache.
    pub fn read_page(&self, page: usize) -> Result<Vec<u8>, Error> {
        let Page { offset, len, .. } = self.index.pages[page];
        let bytes = read_at(&self.file, self.data_start() + offset, len as u64)
            .map_err(|p| p.at(&self.path))?;
        self.check_page(page, &bytes)?;
        Ok(bytes)
    }
}

fn read_at(file: &File, offset: u64, len: u64) -> Result<Vec<u8>, Problem> {
    let mut bytes = Vec::new();
    bytes
        .try_reserve_exact(len as usize)
        .map_err(|e| Problem::Read(io::Error::other(e)))?;
    bytes.resize(len as usize, 0);
    file.read_exact_at(&mut bytes, offset)
        .map_err(Problem::Read)?;
    Ok(bytes)
}

/// The checksum held, so the JSON is as its writer meant it.
fn parse_index(json: &[u8], version: u32) -> Result<Index, Problem> {
    if version > 1 {
        return parse(json);
    }
    let Index {
        model,
        pages,
        tensors,
    } = parse::<Index<version1::Model>>(json)?;
    let model = model
        .translate()
        .map_err(|why| Problem::Invalid(why.to_string()))?;
    Ok(Index {
        model,
        pages,
        tensors,
    })
}

fn parse<T: serde::de::DeserializeOwned>(json: &[u8]) -> Result<T, Problem> {
    if !crate::json::is_sparse(json, 1 << 20, 8) {
        return Err(Problem::Damaged(
            "its metadata has impossibly many values".into(),
        ));
    }
    serde_json::from_slice(json).map_err(|error| {
        Problem::Invalid(format!(
            "its metadata is not understood, perhaps because a newer jitllm wrote it ({error})"
        ))
    })
}
