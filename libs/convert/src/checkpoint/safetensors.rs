//! Safetensors headers, and the index of a sharded checkpoint.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::rc::Rc;

use serde::Deserialize;
use serde::de::{self, Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::Error;
use crate::config::json::Json;
use crate::family::rules::{plain_name, tower_name};
use crate::input::{Input, Region};

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";

/// In one file. The largest checkpoints have under 200,000 in all of their files together.
const MAX_TENSORS: usize = 1_000_000;
const MAX_DIMENSIONS: usize = 8;

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

/// A tensor as a header lists it.
pub(crate) struct Listed {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<u64>,
    data: Region,
    /// `None` if it ends before it starts.
    bytes: Option<u64>,
}

impl Listed {
    pub fn path(&self) -> &Path {
        &self.data.input.path
    }

    pub fn damaged(&self, what: &str) -> Error {
        Error::damaged(self.path(), format!("tensor {:?} {what}", self.name))
    }

    /// Where its values lie and how many there are, if the file holds them at `item_bytes` each.
    pub fn values(&self, item_bytes: usize) -> Result<(Region, u64), Error> {
        let item_bytes = item_bytes as u64;
        let bytes = (self.shape.iter())
            .try_fold(item_bytes, |bytes, size| bytes.checked_mul(*size))
            .ok_or_else(|| self.damaged(&format!("has the impossible shape {:?}", self.shape)))?;
        self.data.input.check_holds(self.data.offset, bytes)?;
        if self.bytes != Some(bytes) {
            return Err(self.damaged("has a size that does not match its shape"));
        }
        Ok((self.data.clone(), bytes / item_bytes))
    }
}

/// The files in `folder` that hold weights.
pub(crate) fn shard_names(folder: &Path) -> Result<BTreeSet<String>, Error> {
    if folder.join(SINGLE_FILE).exists() {
        return Ok([SINGLE_FILE.into()].into());
    }
    if !folder.join(INDEX).exists() {
        let cause = format!("it has neither {SINGLE_FILE} nor {INDEX}");
        return Err(Error::refused(
            folder,
            cause,
            "download the weights, or save them as safetensors",
        ));
    }
    let index = Json::read(&folder.join(INDEX))?;
    let names: BTreeSet<_> = index
        .require::<BTreeMap<String, String>>("weight_map")?
        .into_values()
        .collect();
    match names.iter().find(|name| {
        name.contains(|c: char| c == '/' || c.is_control()) || !name.ends_with(".safetensors")
    }) {
        Some(name) => Err(Error::damaged(
            &index.path,
            format!("{name:?} is not a safetensors file in the same folder"),
        )),
        None => Ok(names),
    }
}

pub(super) fn open_shard(path: &Path) -> Result<Input, Error> {
    if !path.exists() {
        return Err(Error::refused(
            path,
            "this part of the checkpoint is missing",
            "download it into the same folder",
        ));
    }
    Input::open(path)
}

/// The tensors of a file that may be of use. Only its header is read.
pub(crate) fn list_tensors(input: Input) -> Result<Vec<Listed>, Error> {
    let mut header_len = [0; 8];
    input.check_holds(0, 8)?;
    input.read_into(0, &mut header_len)?;
    let header_len = u64::from_le_bytes(header_len);
    let header = input.read_metadata(8, header_len)?;

    let mut reader = HeaderReader {
        input: Rc::new(input),
        data_start: 8 + header_len,
        tensors: Vec::new(),
        refusal: None,
    };
    let mut json = serde_json::Deserializer::from_slice(&header);
    match json.deserialize_map(&mut reader).and_then(|()| json.end()) {
        Ok(()) => Ok(reader.tensors),
        Err(e) => Err(reader.refusal.unwrap_or_else(|| {
            Error::damaged(&reader.input.path, format!("its JSON is not valid: {e}"))
        })),
    }
}

/// Takes a header's entries one at a time. A tree of all its values would take many times the
/// memory of its text.
struct HeaderReader {
    input: Rc<Input>,
    data_start: u64,
    tensors: Vec<Listed>,
    /// Why it stopped the parser, whose own errors cannot carry ours.
    refusal: Option<Error>,
}

impl HeaderReader {
    fn stop<E: de::Error>(&mut self, refusal: Error) -> E {
        self.refusal = Some(refusal);
        E::custom("refused")
    }

    fn add(&mut self, name: String, entry: Result<Entry, impl fmt::Display>) -> Result<(), Error> {
        let damaged = |what| Error::damaged(&self.input.path, format!("tensor {name:?} {what}"));
        let Entry {
            dtype,
            shape,
            data_offsets: [start, end],
        } = entry.map_err(|e| damaged(format!("is not understood: {e}")))?;
        if shape.len() > MAX_DIMENSIONS {
            return Err(damaged(format!("has {} dimensions", shape.len())));
        }
        self.tensors.push(Listed {
            name,
            dtype,
            shape,
            data: Region {
                input: self.input.clone(),
                offset: start.saturating_add(self.data_start),
            },
            bytes: end.checked_sub(start),
        });
        Ok(())
    }
}

impl<'de> Visitor<'de> for &mut HeaderReader {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object with an entry for each tensor")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let mut count = 0;
        while let Some(name) = entries.next_key::<String>()? {
            let is_tensor = name != "__metadata__";
            count += usize::from(is_tensor);
            if count > MAX_TENSORS {
                return Err(self.stop(Error::refused(
                    &self.input.path,
                    format!("it lists more than {MAX_TENSORS} tensors"),
                    "save the checkpoint in more shards",
                )));
            }
            // What is of no use may have any type, as BERT's integer positions do.
            if is_tensor && plain_name(&name).or(tower_name(&name)).is_some() {
                self.add(name, entries.next_value())
                    .map_err(|refusal| self.stop(refusal))?;
            } else {
                entries.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}
