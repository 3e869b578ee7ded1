//! `tokenizer.model`: the few fields of SentencePiece's protobuf that decide tokenization.

use std::path::Path;

use jitllm_container::TokenKind;

use crate::{Error, input};

pub(super) struct SentencePieceModel {
    pub tokens: Vec<String>,
    pub kinds: Vec<TokenKind>,
    pub scores: Vec<f32>,
    pub add_space_prefix: bool,
    is_bpe: bool,
    normalises: bool,
    collapses_spaces: bool,
    space_is_suffix: bool,
}

impl SentencePieceModel {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let fix = "use a checkpoint that has a tokenizer.json";
        let model = Self::parse(&input::read_bytes(path)?).filter(|model| !model.tokens.is_empty());
        let model = model
            .ok_or_else(|| Error::refused(path, "it is not a whole SentencePiece model", fix))?;
        let variants = [
            (!model.is_bpe, "a type other than BPE"),
            (model.normalises, "Unicode normalisation"),
            (model.collapses_spaces, "remove_extra_whitespaces"),
            (model.space_is_suffix, "treat_whitespace_as_suffix"),
        ];
        match variants.iter().find(|(present, _)| *present) {
            Some((_, what)) => Err(Error::refused(
                path,
                format!("SentencePiece with {what} is not supported"),
                fix,
            )),
            None => Ok(model),
        }
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        const PIECE: u64 = 1;
        const TRAINER: u64 = 2;
        const NORMALISER: u64 = 3;
        let mut model = Self {
            tokens: Vec::new(),
            kinds: Vec::new(),
            scores: Vec::new(),
            add_space_prefix: true,
            is_bpe: false,
            normalises: false,
            collapses_spaces: true,
            space_is_suffix: false,
        };
        for_each_field(bytes, |section, field| match (section, field) {
            (PIECE, Field::Bytes(piece)) => model.add_piece(piece),
            (TRAINER | NORMALISER, Field::Bytes(settings)) => {
                for_each_field(settings, |number, field| {
                    match (section, number, field) {
                        (TRAINER, 3, Field::Number(kind)) => model.is_bpe = kind == 2,
                        (TRAINER, 24, Field::Number(flag)) => model.space_is_suffix = flag != 0,
                        (NORMALISER, 2, Field::Bytes(map)) => model.normalises = !map.is_empty(),
                        (NORMALISER, 3, Field::Number(flag)) => model.add_space_prefix = flag != 0,
                        (NORMALISER, 4, Field::Number(flag)) => model.collapses_spaces = flag != 0,
                        _ => {}
                    }
                    Some(())
                })
            }
            _ => Some(()),
        })?;
        Some(model)
    }

    fn add_piece(&mut self, piece: &[u8]) -> Option<()> {
        let mut token = None;
        let mut score = 0.0;
        let mut kind = TokenKind::Normal;
        for_each_field(piece, |number, field| {
            match (number, field) {
                (1, Field::Bytes(text)) => token = str::from_utf8(text).ok(),
                (2, Field::Bytes(bits)) => score = f32::from_le_bytes(bits.try_into().ok()?),
                (3, Field::Number(number)) => kind = (number as i64).try_into().ok()?,
                _ => {}
            }
            Some(())
        })?;
        self.tokens.push(token?.to_owned());
        self.scores
            .push(if score.is_finite() { score } else { f32::MIN });
        self.kinds.push(kind);
        Some(())
    }
}

enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// Visits a protobuf message's fields. `None` means that it is malformed.
fn for_each_field<'a>(
    mut message: &'a [u8],
    mut visit: impl FnMut(u64, Field<'a>) -> Option<()>,
) -> Option<()> {
    while !message.is_empty() {
        let tag = varint(&mut message)?;
        let field = match tag & 7 {
            0 => Field::Number(varint(&mut message)?),
            1 => Field::Bytes(message.split_off(..8)?),
            2 => {
                let len = varint(&mut message)?.try_into().ok()?;
                Field::Bytes(message.split_off(..len)?)
            }
            5 => Field::Bytes(message.split_off(..4)?),
            _ => return None,
        };
        visit(tag >> 3, field)?;
    }
    Some(())
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 127) << shift;
        if byte < 128 {
            return Some(value);
        }
    }
    None
}
