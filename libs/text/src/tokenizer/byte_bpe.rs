//! Loads GGUF's byte-level BPE vocabularies.

use jitllm_container::TokenKind;
use tokenizers::models::bpe::{BPE, Vocab};

use super::added::AddedTokens;
use super::loaded::{LoadedVocabulary, Model};
use super::pipeline::{Pipeline, PipelineStage};
use super::splitter::Splitter;
use super::table::TokenTable;
use super::{byte_chars, pre_tokenizers};
use crate::Error;

pub(super) fn load(
    tokens: &[String],
    kinds: &[TokenKind],
    merges: &[String],
    pre: &str,
) -> Result<LoadedVocabulary, Error> {
    let unknown = || Error::UnknownPreTokenizer(pre.to_owned());
    let pre_tokenizer = pre_tokenizers::find(pre).ok_or_else(unknown)?;
    let splits = pre_tokenizer
        .patterns
        .iter()
        .map(|pattern| Splitter::new(pattern).map(PipelineStage::Split));
    let steps = splits
        .chain([Some(PipelineStage::BytesToChars)])
        .collect::<Option<_>>()
        .ok_or_else(unknown)?;

    let table = TokenTable::new(tokens, kinds, |text, kind| match kind {
        TokenKind::UserDefined => text.into(),
        _ => byte_chars::decode(text),
    })?;
    let mut ids = Vocab::with_capacity(tokens.len());
    for ((id, text), &kind) in (0..).zip(tokens).zip(kinds) {
        // An added token may repeat a normal token's spelling while standing for other bytes.
        if kind == TokenKind::Normal || !ids.contains_key(text) {
            ids.insert(text.clone(), id);
        }
    }
    let merges = merges
        .iter()
        .map(|merge| parse_merge(merge, &ids))
        .collect::<Result<_, _>>()?;
    let model = BPE::builder()
        .vocab_and_merges(ids, merges)
        .ignore_merges(pre_tokenizer.ignore_merges);
    let mut library = tokenizers::Tokenizer::new(model.build().map_err(Error::vocabulary)?);
    _ = library.with_normalizer(
        pre_tokenizers::WITH_NFC
            .contains(&pre)
            .then_some(tokenizers::normalizers::NFC),
    );
    let pipeline = Pipeline {
        library,
        normalized_added: AddedTokens::new(Vec::new())?,
        steps,
    };
    let added = AddedTokens::new(table.added_tokens().collect())?;
    Ok(LoadedVocabulary {
        table,
        added,
        model: Model::Pipeline(Box::new(pipeline)),
    })
}

/// Checks the result here, since `tokenizers` panics on one that is longer than every token.
fn parse_merge(merge: &str, ids: &Vocab) -> Result<(String, String), Error> {
    match merge.split_once(' ') {
        Some((left, right)) if ids.contains_key(&[left, right].concat()) => {
            Ok((left.into(), right.into()))
        }
        _ => Err(Error::Vocabulary(format!(
            "the merge {merge:?} does not join two tokens into a third"
        ))),
    }
}
