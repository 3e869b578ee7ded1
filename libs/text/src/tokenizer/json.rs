//! Loads a `tokenizer.json`. Its truncation, padding and post-processor are never applied.

use std::panic::catch_unwind;

use jitllm_container::TokenKind;
use tokenizers::pre_tokenizers::metaspace::PrependScheme;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{
    ModelWrapper, NormalizedString, Normalizer, PreTokenizerWrapper, SplitDelimiterBehavior,
};

use super::added::{AddedToken, AddedTokens};
use super::loaded::{LoadedVocabulary, Model};
use super::pipeline::{Pipeline, PipelineStage};
use super::splitter::Splitter;
use super::table::TokenTable;
use super::{byte_chars, pre_tokenizers, sentence_piece};
use crate::Error;

/// This is far above any real vocabulary. It keeps one damaged id from making the table huge.
const MAX_TOKENS: usize = 1 << 22;

pub(super) fn load(text: &str) -> Result<LoadedVocabulary, Error> {
    let library = parse(text)?;
    let mut steps = Vec::new();
    if let Some(pre_tokenizer) = library.get_pre_tokenizer() {
        push_steps(pre_tokenizer, &mut steps);
    }
    let table = build_table(
        &library,
        steps
            .iter()
            .any(|step| matches!(step, PipelineStage::BytesToChars)),
    )?;

    let mut verbatim = Vec::new();
    let mut normalized = Vec::new();
    for (id, token) in library.get_added_tokens_decoder() {
        let control = is_control(&token);
        let mut text = NormalizedString::from(token.content);
        if let Some(normalizer) = library.get_normalizer().filter(|_| token.normalized) {
            normalizer.normalize(&mut text).map_err(Error::vocabulary)?;
        }
        let group = if token.normalized {
            &mut normalized
        } else {
            &mut verbatim
        };
        group.push(AddedToken {
            id,
            text: text.get().to_owned(),
            control,
            single_word: token.single_word,
            strips_space_before: token.lstrip,
            strips_space_after: token.rstrip,
        });
    }
    let pipeline = Pipeline {
        library,
        normalized_added: AddedTokens::new(normalized)?,
        steps,
    };
    Ok(LoadedVocabulary {
        table,
        added: AddedTokens::new(verbatim)?,
        model: Model::Pipeline(Box::new(pipeline)),
    })
}

fn parse(text: &str) -> Result<tokenizers::Tokenizer, Error> {
    // The parser panics on some inconsistent files, such as a merge longer than every token.
    let mut library = catch_unwind(|| {
        text.trim_start_matches('\u{feff}')
            .parse::<tokenizers::Tokenizer>()
    })
    .map_err(|_| Error::vocabulary("tokenizer.json contradicts itself"))?
    .map_err(|error| Error::Vocabulary(format!("tokenizer.json does not parse: {error}")))?;
    match library.get_model() {
        ModelWrapper::WordLevel(_) => {
            return Err(Error::vocabulary(
                "tokenizer.json holds a word model, not BPE, Unigram or WordPiece",
            ));
        }
        // Dropout is for training: it makes the ids random.
        ModelWrapper::BPE(model) if model.dropout.is_some() => {
            let mut model = model.clone();
            model.dropout = None;
            library.with_model(model);
        }
        _ => {}
    }
    Ok(library)
}

fn push_steps(pre_tokenizer: &PreTokenizerWrapper, steps: &mut Vec<PipelineStage>) {
    let unchanged = || PipelineStage::Library(pre_tokenizer.clone());
    match pre_tokenizer {
        PreTokenizerWrapper::Sequence(sequence) => {
            for inner in sequence.as_ref() {
                push_steps(inner, steps);
            }
        }
        PreTokenizerWrapper::ByteLevel(options) => {
            steps.extend(
                options
                    .add_prefix_space
                    .then_some(PipelineStage::PrefixSpace),
            );
            steps.extend(
                options
                    .use_regex
                    .then(|| Splitter::new(pre_tokenizers::GPT2))
                    .flatten()
                    .map(PipelineStage::Split),
            );
            steps.push(PipelineStage::BytesToChars);
        }
        PreTokenizerWrapper::Split(split) => {
            steps.push(split_stage(split).unwrap_or_else(unchanged));
        }
        PreTokenizerWrapper::Metaspace(metaspace)
            if metaspace.get_prepend_scheme() == PrependScheme::First =>
        {
            let mut later = metaspace.clone();
            later.set_prepend_scheme(PrependScheme::Never);
            steps.push(PipelineStage::ByPosition {
                at_start: pre_tokenizer.clone(),
                later: later.into(),
            });
        }
        _ => steps.push(unchanged()),
    }
}

/// `None` if the library's own way is good enough.
fn split_stage(split: &Split) -> Option<PipelineStage> {
    let SplitPattern::Regex(pattern) = &split.pattern else {
        return None;
    };
    match (split.behavior, Splitter::new(pattern)) {
        (SplitDelimiterBehavior::Isolated, Some(splitter)) => Some(PipelineStage::Split(splitter)),
        (SplitDelimiterBehavior::Removed, Some(splitter)) => {
            Some(PipelineStage::Split(splitter.removing(split.invert)))
        }
        (SplitDelimiterBehavior::Removed, None) if split.invert => {
            Some(PipelineStage::BacktrackingMatches(split.clone().into()))
        }
        _ => None,
    }
}

/// DeepSeek does not declare its role tokens, such as `<｜User｜>`, as special. A client could then
/// write turns of its own.
fn is_control(token: &tokenizers::AddedToken) -> bool {
    token.special || token.content.starts_with("<｜") && token.content.ends_with("｜>")
}

fn build_table(library: &tokenizers::Tokenizer, byte_level: bool) -> Result<TokenTable, Error> {
    let normal = library.get_vocab(false).into_iter().map(|(text, id)| {
        let is_byte = !byte_level && sentence_piece::fallback_byte(&text).is_some();
        let kind = if is_byte {
            TokenKind::Byte
        } else {
            TokenKind::Normal
        };
        (id, text, kind)
    });
    let added = library
        .get_added_tokens_decoder()
        .into_iter()
        .map(|(id, token)| {
            let kind = if is_control(&token) {
                TokenKind::Control
            } else {
                TokenKind::UserDefined
            };
            (id, token.content, kind)
        });
    let mut tokens = Vec::new();
    let mut kinds = Vec::new();
    for (id, text, kind) in normal.chain(added) {
        let id = id as usize;
        if id >= MAX_TOKENS {
            return Err(Error::Vocabulary(format!(
                "token id {id} is above the limit of {MAX_TOKENS}"
            )));
        }
        if id >= tokens.len() {
            tokens.resize(id + 1, String::new());
            kinds.resize(id + 1, TokenKind::Unused);
        }
        tokens[id] = text;
        kinds[id] = kind;
    }
    if let ModelWrapper::WordPiece(model) = library.get_model() {
        let prefix = &model.continuing_subword_prefix;
        return TokenTable::new(&tokens, &kinds, |text, _| {
            text.strip_prefix(prefix)
                .map_or_else(|| format!(" {text}"), str::to_owned)
                .into()
        });
    }
    TokenTable::new(&tokens, &kinds, |text, kind| match (byte_level, kind) {
        (true, TokenKind::UserDefined) => text.into(),
        (true, _) => byte_chars::decode(text),
        (false, _) => sentence_piece::spell(text, kind),
    })
}
