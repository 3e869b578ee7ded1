//! Encodes with SentencePiece's BPE, which keeps joining the two neighbours that form the
//! best-scoring token.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use jitllm_container::TokenKind;

use crate::Error;

pub const SPACE: &str = "\u{2581}";

pub struct SentencePiece {
    pieces: HashMap<String, Piece>,
    /// Every two characters that are neighbours in some piece. No token spans any other pair.
    joinable: HashSet<(char, char)>,
    byte_ids: HashMap<u8, u32>,
    unknown: Option<u32>,
    add_space_prefix: bool,
}

struct Piece {
    id: u32,
    /// The place of its score among all scores, from the lowest.
    priority: usize,
}

impl SentencePiece {
    pub fn new(
        tokens: &[String],
        kinds: &[TokenKind],
        scores: &[f32],
        add_space_prefix: bool,
    ) -> Result<Self, Error> {
        if tokens.len() != scores.len() {
            return Err(Error::Vocabulary(format!(
                "{} tokens have {} scores",
                tokens.len(),
                scores.len()
            )));
        }

        let mut sorted_scores = scores.to_vec();
        sorted_scores.sort_by(f32::total_cmp);
        let mut model = Self {
            pieces: HashMap::with_capacity(tokens.len()),
            joinable: HashSet::new(),
            byte_ids: HashMap::new(),
            unknown: None,
            add_space_prefix,
        };
        for (((id, text), kind), score) in (0..).zip(tokens).zip(kinds).zip(scores) {
            match kind {
                TokenKind::Normal | TokenKind::UserDefined => {
                    let priority = sorted_scores.partition_point(|other| other < score);
                    model.pieces.insert(text.clone(), Piece { id, priority });
                    model
                        .joinable
                        .extend(text.chars().zip(text.chars().skip(1)));
                }
                TokenKind::Byte => model
                    .byte_ids
                    .extend(fallback_byte(text).map(|byte| (byte, id))),
                TokenKind::Unknown => model.unknown = model.unknown.or(Some(id)),
                TokenKind::Control | TokenKind::Unused => {}
            }
        }
        Ok(model)
    }
}

/// Reads a token such as `<0x0A>`.
pub fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token
        .strip_prefix("<0x")?
        .strip_suffix('>')
        .filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

pub fn spell(token: &str, kind: TokenKind) -> Vec<u8> {
    match fallback_byte(token) {
        Some(byte) if kind == TokenKind::Byte => vec![byte],
        _ => token.replace(SPACE, " ").into(),
    }
}

impl SentencePiece {
    pub fn encode(&self, text: &str, tokens: &mut Vec<u32>) -> Result<(), Error> {
        let text = [
            if self.add_space_prefix { SPACE } else { "" },
            &text.replace(' ', SPACE),
        ]
        .concat();
        // Cutting where no token can span keeps each merge queue about the size of a word.
        let mut start = 0;
        for (before, (offset, after)) in text.chars().zip(text.char_indices().skip(1)) {
            if !self.joinable.contains(&(before, after)) {
                self.encode_run(&text[start..offset], tokens)?;
                start = offset;
            }
        }
        self.encode_run(&text[start..], tokens)
    }

    fn encode_run(&self, text: &str, tokens: &mut Vec<u32>) -> Result<(), Error> {
        // A symbol is a run of text that has been joined so far, and is indexed by its first byte.
        // An end of 0 means that no symbol starts at that byte.
        let mut ends = vec![0; text.len() + 1];
        let mut previous = vec![None; text.len() + 1];
        for (start, character) in text.char_indices() {
            ends[start] = start + character.len_utf8();
            previous[ends[start]] = Some(start);
        }
        let pair_at = |start: usize, ends: &[usize]| {
            let end = ends[ends[start]];
            let piece = self
                .pieces
                .get(text.get(start..end).filter(|_| end != 0)?)?;
            Some((piece.priority, Reverse(start), end))
        };
        let mut queue: BinaryHeap<_> = text
            .char_indices()
            .filter_map(|(start, _)| pair_at(start, &ends))
            .collect();
        while let Some((_, Reverse(start), end)) = queue.pop() {
            let middle = ends[start];
            let is_stale = middle == 0 || ends[middle] != end;
            if is_stale {
                continue;
            }
            ends[start] = end;
            ends[middle] = 0;
            previous[end] = Some(start);
            queue.extend(previous[start].and_then(|before| pair_at(before, &ends)));
            queue.extend(pair_at(start, &ends));
        }
        let mut start = 0;
        while start < text.len() {
            self.push_symbol(&text[start..ends[start]], tokens)?;
            start = ends[start];
        }
        Ok(())
    }

    fn push_symbol(&self, symbol: &str, tokens: &mut Vec<u32>) -> Result<(), Error> {
        if let Some(piece) = self.pieces.get(symbol) {
            tokens.push(piece.id);
        } else if symbol.bytes().all(|byte| self.byte_ids.contains_key(&byte)) {
            tokens.extend(symbol.bytes().filter_map(|byte| self.byte_ids.get(&byte)));
        } else {
            tokens.push(
                self.unknown
                    .ok_or_else(|| Error::Encode(format!("no token spells {symbol:?}")))?,
            );
        }
        Ok(())
    }
}
