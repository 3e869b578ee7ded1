//! Runs a `tokenizers` normaliser, pre-tokenizer and model on the text between added tokens.
//!
//! That crate's own `encode` parses either all control tokens or none, so it cannot encode a chat.

use std::ops::Range;

use tokenizers::normalizer::Range::Normalized;
use tokenizers::{
    Model, NormalizedString, Normalizer, NormalizerWrapper, OffsetReferential, OffsetType,
    PreTokenizedString, PreTokenizer, PreTokenizerWrapper,
};

use super::added::{AddedTokens, AllowControl, Segment};
use super::byte_chars;
use super::sentence_piece::SPACE;
use super::splitter::Splitter;
use super::table::TokenTable;
use crate::Error;

/// One stage of cutting text into the words that the model sees.
pub enum PipelineStage {
    Split(Splitter),
    PrefixSpace,
    BytesToChars,
    /// Spells each space as `▁`.
    MarkSpaces,
    /// A `Split` that keeps only the matches of a pattern that needs backtracking.
    BacktrackingMatches(PreTokenizerWrapper),
    Library(PreTokenizerWrapper),
    /// Treats the very start of the prompt differently from the rest.
    ByPosition {
        at_start: PreTokenizerWrapper,
        later: PreTokenizerWrapper,
    },
}

pub struct Pipeline {
    /// Supplies the normaliser and the model only.
    pub library: tokenizers::Tokenizer,
    /// The added tokens that are matched after normalising.
    pub normalized_added: AddedTokens,
    pub steps: Vec<PipelineStage>,
}

impl Pipeline {
    /// Whether the library cuts text into words, of which it then holds all at once.
    pub fn lists_words(&self) -> bool {
        self.steps.iter().any(|step| {
            matches!(
                step,
                PipelineStage::BacktrackingMatches(_)
                    | PipelineStage::Library(_)
                    | PipelineStage::ByPosition { .. }
            )
        })
    }

    /// Encodes `prompt[bytes]`.
    pub fn encode(
        &self,
        prompt: &str,
        bytes: Range<usize>,
        allow_control: AllowControl,
        table: &TokenTable,
        tokens: &mut Vec<u32>,
    ) -> Result<(), Error> {
        let original = &prompt[bytes.clone()];
        let normalized = self.normalize(original)?;
        let text = normalized.as_ref().map_or(original, NormalizedString::get);
        let allow_normalized = |found: Range<usize>| {
            let found = match &normalized {
                Some(normalized) => normalized.convert_offsets(Normalized(found)),
                None => Some(found),
            };
            // A normaliser that prepends a space makes the space before a token part of its match.
            let found = found.and_then(|found| {
                Some((original.get(found.clone())?.trim_start().len(), found.end))
            });
            found.is_some_and(|(length, end)| {
                allow_control(bytes.start + end - length..bytes.start + end)
            })
        };
        for (range, segment) in self.normalized_added.split(text, &allow_normalized) {
            match segment {
                Segment::Token(id) => tokens.push(id),
                Segment::Text => {
                    let at_start = bytes.start == 0 && range.start == 0;
                    let mut encode_word = |word: &str| self.encode_word(word, table, tokens);
                    for_each_word(&self.steps, &text[range], at_start, &mut encode_word)?;
                }
            }
        }
        Ok(())
    }

    fn normalize(&self, text: &str) -> Result<Option<NormalizedString>, Error> {
        let changes =
            |normalizer: &&_| !matches!(normalizer, NormalizerWrapper::NFC(_)) || !text.is_ascii();
        let Some(normalizer) = self.library.get_normalizer().filter(changes) else {
            return Ok(None);
        };
        let mut normalized = NormalizedString::from(text);
        normalizer
            .normalize(&mut normalized)
            .map_err(Error::encode)?;
        Ok(Some(normalized))
    }

    fn encode_word(
        &self,
        word: &str,
        table: &TokenTable,
        tokens: &mut Vec<u32>,
    ) -> Result<(), Error> {
        let tokenize = |text: &str| {
            self.library
                .get_model()
                .tokenize(text)
                .map_err(Error::encode)
        };
        for token in tokenize(word)? {
            // Control tokens are often in the model's vocabulary too, where plain text could merge
            // into one. The unknown token is a control token as well, but it stands for some other
            // text.
            let source = word
                .get(token.offsets.0..token.offsets.1)
                .unwrap_or_default();
            if table.is_control(token.id) && source.as_bytes() == table.bytes(token.id) {
                for character in source.split_inclusive(|_| true) {
                    tokens.extend(tokenize(character)?.iter().map(|token| token.id));
                }
            } else {
                tokens.push(token.id);
            }
        }
        Ok(())
    }
}

fn for_each_word(
    steps: &[PipelineStage],
    text: &str,
    mut at_start: bool,
    visit: &mut dyn FnMut(&str) -> Result<(), Error>,
) -> Result<(), Error> {
    let Some((step, rest)) = steps.split_first() else {
        return visit(text);
    };
    let starts_prompt = at_start;
    let mut next = |word: &str| for_each_word(rest, word, std::mem::take(&mut at_start), visit);
    let pre_tokenizer = match step {
        PipelineStage::Split(splitter) => return splitter.split(text, next),
        PipelineStage::PrefixSpace if text.starts_with(' ') => return next(text),
        PipelineStage::PrefixSpace => return next(&format!(" {text}")),
        PipelineStage::BytesToChars => return next(&byte_chars::spell_bytes(text.as_bytes())),
        PipelineStage::MarkSpaces => return next(&text.replace(' ', SPACE)),
        PipelineStage::BacktrackingMatches(split) => return for_each_match(split, text, &mut next),
        PipelineStage::Library(pre_tokenizer) => pre_tokenizer,
        PipelineStage::ByPosition { at_start, .. } if starts_prompt => at_start,
        PipelineStage::ByPosition { later, .. } => later,
    };
    pre_tokenize(pre_tokenizer, text)?
        .get_splits(OffsetReferential::Original, OffsetType::None)
        .iter()
        .try_for_each(|word| next(word.0))
}

/// The backtracking engine gives up on a very long run without saying so, and all that follows then
/// counts as unmatched. So a long unmatched end is searched again, in halves.
fn for_each_match(
    split: &PreTokenizerWrapper,
    text: &str,
    visit: &mut dyn FnMut(&str) -> Result<(), Error>,
) -> Result<(), Error> {
    const SAFE_BYTES: usize = 4096;
    let mut covered = 0;
    let words = pre_tokenize(split, text)?;
    for (word, (_, end), _) in words.get_splits(OffsetReferential::Original, OffsetType::Byte) {
        visit(word)?;
        covered = end;
    }
    let rest = &text[covered..];
    if rest.len() > SAFE_BYTES {
        let (first, second) = rest.split_at(rest.floor_char_boundary(rest.len() / 2));
        for_each_match(split, first, visit)?;
        for_each_match(split, second, visit)?;
    }
    Ok(())
}

fn pre_tokenize(
    pre_tokenizer: &PreTokenizerWrapper,
    text: &str,
) -> Result<PreTokenizedString, Error> {
    let mut words = PreTokenizedString::from(text);
    pre_tokenizer
        .pre_tokenize(&mut words)
        .map_err(Error::encode)?;
    Ok(words)
}
