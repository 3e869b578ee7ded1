//! Parses what precedes a GGUF's weights. No count in the file is trusted with an allocation.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::rc::Rc;

use jitllm_container::WeightType;

use crate::Error;
use crate::gguf_keys::metadata::{Metadata, Value};
use crate::input::{Input, MAX_METADATA_BYTES, Region};
use crate::published::iq::{self, Iq, IqType};
use crate::tensors::{SourceTensor, SourceTensors};

/// Keys, list items and tensors in all. The largest real vocabularies need under two million.
const MAX_ITEMS: u64 = 1 << 23;

/// ggml's types by number. Blanks are retired.
#[rustfmt::skip]
const TYPE_NAMES: [&str; 44] = [
    "f32", "f16", "q4_0", "q4_1", "", "", "q5_0", "q5_1", "q8_0", "q8_1",
    "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q8_k", "iq2_xxs", "iq2_xs", "iq3_xxs", "iq1_s",
    "iq4_nl", "iq3_s", "iq2_s", "iq4_xs", "i8", "i16", "i32", "i64", "f64", "iq1_m",
    "bf16", "", "", "", "tq1_0", "tq2_0", "", "", "", "mxfp4",
    "nvfp4", "q1_0", "q2_0", "f8_e4m3",
];

pub(crate) struct Header {
    pub input: Rc<Input>,
    pub metadata: Metadata,
    entries: Vec<TensorEntry>,
    len: u64,
}

struct TensorEntry {
    name: String,
    shape: Vec<u64>,
    type_number: u32,
    offset: u64,
}

impl Header {
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::of(Input::open(path)?)
    }

    pub fn of(input: Input) -> Result<Self, Error> {
        let input = Rc::new(input);
        let path = &input.path;
        check_magic(&input)?;
        let mut parser = Parser {
            input: &input,
            reader: BufReader::new(&*input.file),
            position: 0,
            items: 0,
        };
        parser.bytes::<4>()?;
        match parser.u32()? {
            2 | 3 => {}
            version => {
                let what = if version.swap_bytes() <= 3 && version > 0 {
                    "big-endian GGUF".into()
                } else {
                    format!("GGUF version {version}")
                };
                return Err(Error::refused(
                    path,
                    format!("{what} is not supported"),
                    "use a little-endian file of version 2 or 3",
                ));
            }
        }
        let tensor_count = parser.count()?;
        let key_count = parser.count()?;
        let mut values = BTreeMap::new();
        for _ in 0..key_count {
            let key = parser.text()?;
            let kind = parser.u32()?;
            if values.contains_key(&key) {
                return Err(Error::damaged(path, format!("key {key:?} appears twice")));
            }
            values.insert(key, parser.value(kind)?);
        }
        let entries = (0..tensor_count)
            .map(|_| parser.tensor_entry())
            .collect::<Result<_, _>>()?;
        let len = parser.position;
        Ok(Self {
            metadata: Metadata {
                path: path.to_owned(),
                values,
            },
            input,
            entries,
            len,
        })
    }

    pub fn add_tensors(&self, tensors: &mut SourceTensors) -> Result<(), Error> {
        let alignment = self
            .metadata
            .get::<usize>("general.alignment")?
            .unwrap_or(32);
        let data_start =
            (self.len.checked_next_multiple_of(alignment as u64)).ok_or_else(|| {
                Error::damaged(&self.input.path, format!("its alignment is {alignment}"))
            })?;
        for entry in &self.entries {
            let offset = data_start.saturating_add(entry.offset);
            self.tensor(entry, offset)?.add_to(tensors)?;
        }
        Ok(())
    }

    fn tensor(&self, entry: &TensorEntry, offset: u64) -> Result<SourceTensor, Error> {
        let TensorEntry {
            name,
            shape,
            type_number,
            ..
        } = entry;
        let known = TYPE_NAMES
            .get(*type_number as usize)
            .filter(|name| !name.is_empty());
        let type_name =
            known.map_or_else(|| format!("number {type_number}"), |name| name.to_string());
        if let Some(ty) = WeightType::ALL
            .into_iter()
            .find(|ty| ty.to_string() == type_name)
        {
            return SourceTensor::new(name.clone(), &self.input, offset, ty, shape.clone());
        }
        if let Some(ty) = IqType::ALL
            .into_iter()
            .find(|ty| ty.to_string() == type_name)
        {
            return self.iq_tensor(entry, offset, ty);
        }
        let stored = WeightType::ALL.map(|ty| ty.to_string()).join(", ");
        let converted = IqType::ALL.map(|ty| ty.to_string()).join(", ");
        let fix = match type_name.as_str() {
            "f8_e4m3" => "convert its checkpoint instead, or make the GGUF with --fp8-as-q8".into(),
            _ => format!("choose a GGUF made only of {stored}, {converted}"),
        };
        Err(Error::refused(
            &self.input.path,
            format!("weight type {type_name}, of tensor {name:?}, is not supported"),
            fix,
        ))
    }

    fn iq_tensor(
        &self,
        entry: &TensorEntry,
        offset: u64,
        ty: IqType,
    ) -> Result<SourceTensor, Error> {
        let TensorEntry { name, shape, .. } = entry;
        // A shape that overflows, or that blocks do not divide, is refused below.
        let weights = shape
            .iter()
            .try_fold(1u64, |count, size| count.checked_mul(*size));
        let count = weights.unwrap_or(0) / iq::BLOCK_LEN as u64;
        let blocks = Region {
            input: self.input.clone(),
            offset,
        };
        let view = self.input.viewed(Iq { ty, blocks }, count);
        let tensor = SourceTensor::new(name.clone(), &view, 0, ty.stored_type(), shape.clone())?;
        self.input
            .check_holds(offset, count * ty.block_bytes() as u64)?;
        Ok(tensor)
    }
}

fn check_magic(input: &Input) -> Result<(), Error> {
    let head = input.head()?;
    if head.starts_with(b"GGUF") {
        return Ok(());
    }
    let fix = if head.get(8) == Some(&b'{') || input.path.extension().is_some_and(|e| e == "json") {
        "to convert a checkpoint, name its folder"
    } else {
        "give a GGUF file, a checkpoint folder or a hub repository"
    };
    Err(Error::refused(&input.path, "it is not a GGUF file", fix))
}

struct Parser<'a> {
    input: &'a Input,
    reader: BufReader<&'a File>,
    position: u64,
    items: u64,
}

impl Parser<'_> {
    fn damaged(&self, cause: impl Into<String>) -> Error {
        Error::damaged(&self.input.path, cause)
    }

    fn claim(&mut self, len: u64) -> Result<(), Error> {
        self.input.check_holds(self.position, len)?;
        self.position += len;
        if self.position > MAX_METADATA_BYTES {
            Err(self.damaged("its header is impossibly large"))
        } else {
            Ok(())
        }
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        self.claim(N as u64)?;
        let mut bytes = [0; N];
        self.reader
            .read_exact(&mut bytes)
            .map_err(|e| Error::read(&self.input.path, e))?;
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32, Error> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, Error> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn count(&mut self) -> Result<u64, Error> {
        let count = self.u64()?;
        self.items = self.items.saturating_add(count);
        // An item takes 32 bytes of memory, however few it takes in the file.
        if self.items > MAX_ITEMS.min((1 << 19) + self.input.len / 8) {
            Err(self.damaged(format!("its header has the impossible count {count}")))
        } else {
            Ok(count)
        }
    }

    fn text(&mut self) -> Result<String, Error> {
        let len = self.u64()?;
        self.claim(len)?;
        let mut bytes = vec![0; len as usize];
        self.reader
            .read_exact(&mut bytes)
            .map_err(|e| Error::read(&self.input.path, e))?;
        // Some writers cut descriptions and tokens in the middle of a character.
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn value(&mut self, kind: u32) -> Result<Value, Error> {
        const LIST: u32 = 9;
        if kind != LIST {
            return self.scalar(kind);
        }
        let kind = self.u32()?;
        let count = self.count()?;
        let mut items = Vec::with_capacity(count as usize);
        (0..count).try_for_each(|_| self.scalar(kind).map(|item| items.push(item)))?;
        Ok(Value::List(items))
    }

    fn scalar(&mut self, kind: u32) -> Result<Value, Error> {
        Ok(match kind {
            0 => Value::Integer(u8::from_le_bytes(self.bytes()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.bytes()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.bytes()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.bytes()?).into()),
            4 => Value::Integer(self.u32()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.bytes()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Value::Bool(self.bytes()? != [0]),
            8 => Value::Text(self.text()?),
            10 => Value::Integer(self.u64()?.try_into().unwrap_or(i64::MAX)),
            11 => Value::Integer(i64::from_le_bytes(self.bytes()?)),
            12 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            _ => {
                return Err(
                    self.damaged(format!("its header has a value of the unknown type {kind}"))
                );
            }
        })
    }

    fn tensor_entry(&mut self) -> Result<TensorEntry, Error> {
        let name = self.text()?;
        let dimensions = self.u32()?;
        if !(1..=4).contains(&dimensions) {
            return Err(self.damaged(format!("tensor {name:?} has {dimensions} dimensions")));
        }
        let mut shape = (0..dimensions)
            .map(|_| self.u64())
            .collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        Ok(TensorEntry {
            name,
            shape,
            type_number: self.u32()?,
            offset: self.u64()?,
        })
    }
}
