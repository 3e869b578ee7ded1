//! Loads GGUF's BPE vocabularies, whose merges join either bytes or characters.

use jitllm_container::TokenKind;
use tokenizers::models::bpe::{BPE, BpeBuilder, Vocab};

use super::added::AddedTokens;
use super::loaded::{LoadedVocabulary, Model};
use super::pipeline::{Pipeline, PipelineStage};
use super::splitter::Splitter;
use super::table::TokenTable;
use super::{byte_chars, pre_tokenizers, sentence_piece};
use crate::Error;

pub(super) fn load_bytes(
    tokens: &[String],
    kinds: &[TokenKind],
    merges: &[String],
    pre: &str,
    nfc: bool,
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
    let model = builder(tokens, kinds, merges)?.ignore_merges(pre_tokenizer.ignore_merges);
    let mut library = tokenizers::Tokenizer::new(model.build().map_err(Error::vocabulary)?);
    let nfc = nfc || pre_tokenizers::WITH_NFC.contains(&pre);
    _ = library.with_normalizer(nfc.then_some(tokenizers::normalizers::NFC));
    assemble(table, library, steps)
}

pub(super) fn load_chars(
    tokens: &[String],
    kinds: &[TokenKind],
    merges: &[String],
) -> Result<LoadedVocabulary, Error> {
    let table = TokenTable::new(tokens, kinds, sentence_piece::spell)?;
    // Without an unknown token, the library would silently drop a character that has no bytes.
    let model = builder(tokens, kinds, merges)?
        .byte_fallback(true)
        .unk_token("<unk>".into())
        .fuse_unk(true);
    let library = tokenizers::Tokenizer::new(model.build().map_err(Error::vocabulary)?);
    assemble(table, library, vec![PipelineStage::MarkSpaces])
}

fn builder(tokens: &[String], kinds: &[TokenKind], merges: &[String]) -> Result<BpeBuilder, Error> {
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
    Ok(BPE::builder().vocab_and_merges(ids, merges))
}

fn assemble(
    table: TokenTable,
    library: tokenizers::Tokenizer,
    steps: Vec<PipelineStage>,
) -> Result<LoadedVocabulary, Error> {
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
