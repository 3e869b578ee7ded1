//! The tokenizer. It cuts text at added tokens, and hands the text between them to the vocabulary's
//! own algorithm, such as BPE.

mod added;
mod byte_chars;
mod gguf_bpe;
mod images;
mod json;
mod loaded;
mod overflow;
mod pipeline;
mod pre_tokenizers;
mod sentence_piece;
mod splitter;
mod table;

use std::ops::Range;

use jitllm_container::{TextSpec, TokenKind, Vocabulary};

pub use self::byte_chars::spell_bytes;
pub use self::images::{ImagePiece, TilePlace};
pub use self::overflow::Overflow;

use self::added::{AddedTokens, AllowControl, Segment};
use self::loaded::{LoadedVocabulary, Model};
use self::sentence_piece::SentencePiece;
use self::table::TokenTable;
use crate::error::Error;
use crate::parts::PartMap;
use crate::prompt::Rendered;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EncodeOptions {
    /// Start with BOS if the model wants one and the text does not supply it. For an embedding
    /// model, also end with its closing token.
    pub add_bos: bool,
    /// Turn a control token's text into that token.
    pub parse_control: bool,
}

#[derive(Clone, Debug)]
pub struct ChatPrompt {
    pub tokens: Vec<u32>,
    pub parts: PartMap,
    /// For each token, the offset in the rendered text at which it ends.
    token_ends: Vec<usize>,
}

pub struct Tokenizer {
    table: TokenTable,
    added: AddedTokens,
    model: Model,
    /// Finds all control tokens by their plain text, whatever the model normalises.
    controls: AddedTokens,
    bos_to_add: Option<u32>,
    chat_bos: Option<u32>,
    closing_token: Option<u32>,
    space_at_start: bool,
    space_after_added: bool,
}

impl Tokenizer {
    pub fn new(spec: &TextSpec) -> Result<Self, Error> {
        let LoadedVocabulary {
            table,
            mut added,
            model,
        } = match &spec.vocabulary {
            Vocabulary::TokenizerJson(text) => json::load(text)?,
            Vocabulary::ByteBpe {
                tokens,
                kinds,
                merges,
                pre,
                nfc,
            } => gguf_bpe::load_bytes(tokens, kinds, merges, pre, *nfc)?,
            Vocabulary::CharBpe {
                tokens,
                kinds,
                merges,
            } => gguf_bpe::load_chars(tokens, kinds, merges)?,
            Vocabulary::SentencePiece {
                tokens,
                kinds,
                scores,
                add_space_prefix,
            } => load_sentence_piece(tokens, kinds, scores, *add_space_prefix)?,
        };
        let size = table.len();
        if size == 0 {
            return Err(Error::vocabulary("it has no tokens"));
        }
        let mut named_ids = spec
            .bos
            .iter()
            .chain(&spec.eos)
            .chain(&spec.end_tokens)
            .chain(&spec.closing);
        if let Some(id) = named_ids.find(|&&id| id as usize >= size) {
            return Err(Error::Vocabulary(format!(
                "start or end token {id} is outside its {size} tokens"
            )));
        }
        added.strip_spaces_after(&spec.eat_spaces);
        let mut tokenizer = Self {
            controls: AddedTokens::new(
                table.added_tokens().filter(|token| token.control).collect(),
            )?,
            table,
            added,
            model,
            bos_to_add: spec.bos.filter(|_| spec.add_bos),
            chat_bos: spec.chat_bos(),
            closing_token: spec.closing,
            space_at_start: false,
            space_after_added: false,
        };
        tokenizer.space_at_start = tokenizer.encoding_adds_space(true);
        tokenizer.space_after_added = tokenizer.encoding_adds_space(false);
        Ok(tokenizer)
    }

    pub fn vocab_size(&self) -> usize {
        self.table.len()
    }

    /// The bytes that a token stands for; a control token's are its text. Empty for an unused id or
    /// one past the vocabulary, since models pad their embedding.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.table.bytes(id)
    }

    pub fn is_control(&self, id: u32) -> bool {
        self.table.is_control(id)
    }

    /// Whether encoding puts a space before the text, as SentencePiece does. Such a model starts
    /// its chat replies with one too.
    pub fn adds_space_prefix(&self) -> bool {
        self.space_at_start
    }

    /// The token that [`EncodeOptions::add_bos`] puts before a text.
    pub fn opening_token(&self) -> Option<u32> {
        self.bos_to_add
    }

    /// The token that it puts after an embedding model's text.
    pub fn closing_token(&self) -> Option<u32> {
        self.closing_token
    }

    /// The most memory that encoding takes for each byte of a text: of one long word, or for some
    /// tokenizers of very many short ones. Ordinary text takes a tenth of it.
    pub fn worst_memory_per_byte(&self) -> usize {
        match &self.model {
            Model::Pipeline(pipeline) if pipeline.lists_words() => 384,
            _ => 128,
        }
    }

    pub fn spells_control(&self, text: &str) -> bool {
        !self.find_controls(text).is_empty()
    }

    /// Encodes a raw prompt.
    pub fn encode(&self, text: &str, options: EncodeOptions) -> Result<Vec<u32>, Error> {
        let mut tokens = Vec::new();
        let allow_control = |_| options.parse_control;
        for (bytes, segment) in self.added.split(text, &allow_control) {
            self.encode_segment(text, bytes, segment, &allow_control, &mut tokens)?;
        }
        if let Some(bos) = self.bos_to_add
            && options.add_bos
            && tokens.first() != Some(&bos)
        {
            tokens.insert(0, bos);
        }
        tokens.extend(self.closing_token.filter(|_| options.add_bos));
        Ok(tokens)
    }

    /// Encodes a rendered chat. Its only control tokens are those that the template wrote, and a
    /// BOS if the model needs one that the template left out.
    pub fn encode_chat(&self, rendered: &Rendered) -> Result<ChatPrompt, Error> {
        let allow_control = |bytes| rendered.template_wrote(bytes);
        let mut tokens = Vec::new();
        let mut token_ends = Vec::new();
        for (bytes, segment) in self.added.split(&rendered.text, &allow_control) {
            let first = tokens.len();
            self.encode_segment(
                &rendered.text,
                bytes.clone(),
                segment,
                &allow_control,
                &mut tokens,
            )?;
            // Offsets are counted back from the segment's end, because a space may have been added
            // at its start.
            token_ends.resize(tokens.len(), 0);
            let mut end = bytes.end;
            for index in (first..tokens.len()).rev() {
                token_ends[index] = end;
                end = end
                    .saturating_sub(self.token_bytes(tokens[index]).len())
                    .max(bytes.start);
            }
        }
        if let Some(bos) = self.chat_bos
            && !self.starts_with(&tokens, bos)
        {
            tokens.insert(0, bos);
            token_ends.insert(0, 0);
        }
        Ok(ChatPrompt {
            tokens,
            parts: PartMap::new(&rendered.parts, &token_ends),
            token_ends,
        })
    }

    /// Careless templates write white space before their BOS, which is no reason for a second.
    fn starts_with(&self, tokens: &[u32], bos: u32) -> bool {
        let is_blank = |id: u32| id != bos && self.token_bytes(id).trim_ascii().is_empty();
        tokens.iter().find(|&&id| !is_blank(id)) == Some(&bos)
    }

    /// For each of `shared_bytes`, how many of the prompt's tokens another prompt has too if it
    /// starts with that much of the same text. The counts ascend, and none is zero or repeated.
    pub fn fork_points(&self, prompt: &ChatPrompt, shared_bytes: &[usize]) -> Vec<u32> {
        let shared_tokens = |bytes: &usize| {
            let count = prompt.token_ends.partition_point(|end| end <= bytes);
            let last = *prompt.tokens[..count].last()?;
            // Plain text at the very end may merge with what the other prompt has next.
            let is_fixed = self.is_control(last) || self.added.contains(last);
            Some(count as u32 - u32::from(!is_fixed)).filter(|count| *count > 0)
        };
        let mut points: Vec<_> = shared_bytes.iter().filter_map(shared_tokens).collect();
        points.sort_unstable();
        points.dedup();
        points
    }

    /// The inverse of `encode` for a whole prompt, less its control tokens.
    pub fn decode(&self, ids: &[u32]) -> String {
        self.detokenize(ids, false, |_| {})
    }

    /// Like [`Self::decode`], but can keep the control tokens. It calls `starts` for each token
    /// with the number of characters before it.
    pub fn detokenize(
        &self,
        ids: &[u32],
        with_controls: bool,
        mut starts: impl FnMut(usize),
    ) -> String {
        let mut text = Vec::<u8>::new();
        let mut counted = 0;
        let mut characters = 0;
        let mut space_was_added = self.space_at_start;
        for &id in ids {
            characters += text[counted..]
                .iter()
                .filter(|byte| **byte & 0xc0 != 0x80)
                .count();
            counted = text.len();
            starts(characters);
            let bytes = self.token_bytes(id);
            if self.is_control(id) {
                text.extend(bytes.iter().filter(|_| with_controls));
                space_was_added |= self.space_after_added;
            } else if self.added.contains(id) {
                text.extend_from_slice(bytes);
                space_was_added = self.space_after_added;
            } else if !bytes.is_empty() {
                text.extend_from_slice(
                    bytes
                        .strip_prefix(b" ")
                        .filter(|_| space_was_added)
                        .unwrap_or(bytes),
                );
                space_was_added = false;
            }
        }
        String::from_utf8_lossy(&text).into_owned()
    }

    /// Where `text` spells a control token.
    pub(crate) fn find_controls(&self, text: &str) -> Vec<Range<usize>> {
        let segments = self.controls.split(text, &|_| true).into_iter();
        segments
            .filter(|(_, segment)| *segment != Segment::Text)
            .map(|(bytes, _)| bytes)
            .collect()
    }

    fn encode_segment(
        &self,
        text: &str,
        bytes: Range<usize>,
        segment: Segment,
        allow_control: AllowControl,
        tokens: &mut Vec<u32>,
    ) -> Result<(), Error> {
        match (segment, &self.model) {
            (Segment::Token(id), _) => tokens.push(id),
            (Segment::Text, Model::SentencePiece(model)) => model.encode(&text[bytes], tokens)?,
            (Segment::Text, Model::Pipeline(model)) => {
                model.encode(text, bytes, allow_control, &self.table, tokens)?
            }
        }
        Ok(())
    }

    /// A tokenizer.json has several ways to ask for a leading space, so try it instead of reading
    /// them.
    fn encoding_adds_space(&self, at_start: bool) -> bool {
        let mut tokens = Vec::new();
        let start = usize::from(!at_start);
        self.encode_segment("aa", start..2, Segment::Text, &|_| false, &mut tokens)
            .is_ok()
            && tokens
                .first()
                .is_some_and(|&id| self.token_bytes(id).starts_with(b" "))
    }
}

fn load_sentence_piece(
    tokens: &[String],
    kinds: &[TokenKind],
    scores: &[f32],
    add_space_prefix: bool,
) -> Result<LoadedVocabulary, Error> {
    let model = SentencePiece::new(tokens, kinds, scores, add_space_prefix)?;
    let table = TokenTable::new(tokens, kinds, sentence_piece::spell)?;
    let added = AddedTokens::new(table.added_tokens().collect())?;
    Ok(LoadedVocabulary {
        table,
        added,
        model: Model::SentencePiece(model),
    })
}
