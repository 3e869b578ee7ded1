//! Tokenizes a query with each of its documents, for a reranker.

use jitllm_model::Reranker;
use jitllm_text::PairFrame;

use super::prompts::Prompts;
use crate::error::ApiError;
use crate::model::events::JobPrompt;
use crate::model::info::ModelInfo;
use crate::model::ready::ReadyModel;
use crate::model::tokenize::too_long;
use crate::request::{Query, Request};
use crate::task::map_in_parallel;

/// Each document gets a copy of the query.
const MAX_QUERY_TOKENS_IN_ALL: usize = 1 << 23;

fn untokenized(field: &str, error: jitllm_text::Error) -> ApiError {
    ApiError::invalid(field, format!("cannot be turned into tokens: {error}"))
}

fn frame(model: &ModelInfo, query: &Query) -> Result<PairFrame, ApiError> {
    let instruction = query.instruction.as_deref();
    model.check_texts_fit(&[&query.text, instruction.unwrap_or_default()], "query")?;
    let tokenizer = &model.tokenizer;
    let frame = match model.spec.reranker {
        Some(Reranker::Qwen3) => PairFrame::judged(tokenizer, &query.text, instruction),
        _ if instruction.is_some() => {
            let fix = format!("{} was trained without one, so leave it out", model.id);
            return Err(ApiError::unsupported("instruction", &fix));
        }
        Some(Reranker::Roberta) => PairFrame::separated(tokenizer, &query.text, 2),
        _ => PairFrame::separated(tokenizer, &query.text, 1),
    };
    frame.map_err(|error| untokenized("query", error))
}

pub fn tokenize_pairs(
    loaded: &ReadyModel,
    query: Query,
    request: &mut Request,
) -> Result<Prompts, ApiError> {
    let model = &loaded.model;
    let frame = frame(model, &query)?;
    let frame_len = frame.before.len() + frame.after.len();
    let longest = loaded.longest_sequence();
    if frame_len >= longest {
        let limit = format!("a pair may have {longest}, document included; shorten it");
        return Err(too_long("query", &frame_len.to_string(), &limit));
    }
    if frame_len * query.documents.len() > MAX_QUERY_TOKENS_IN_ALL {
        let message = "is too long for so many documents; send fewer at once";
        return Err(ApiError::invalid("query", message));
    }
    let most_tokens = request.truncate.map(|most| {
        let room = most.min(longest).saturating_sub(frame_len);
        room.min(query.document_tokens.unwrap_or(usize::MAX))
    });
    if most_tokens == Some(0) {
        let message = format!("leaves no room for a document; raise it above {frame_len}");
        return Err(ApiError::invalid("truncate_prompt_tokens", message));
    }
    let tokenize = |document: &mut String| {
        let was_long = most_tokens.is_some() && model.cut_far_beyond_context(document);
        if most_tokens.is_none() {
            model.check_texts_fit(&[document], "documents")?;
        }
        let own = frame.encode(&model.tokenizer, document);
        let own = own.map_err(|error| untokenized("documents", error))?;
        let kept = own.len().min(most_tokens.unwrap_or(usize::MAX));
        loaded.room_after(frame_len + kept, "documents")?;
        let tokens = [&frame.before[..], &own[..kept], &frame.after[..]].concat();
        model.check_ids("documents", tokens.iter().copied())?;
        Ok((tokens, kept < own.len() || was_long))
    };
    let mut documents = query.documents;
    let mut prompts = Prompts::default();
    let mut cut = Vec::new();
    for (index, pair) in map_in_parallel(&mut documents, tokenize)
        .into_iter()
        .enumerate()
    {
        let (tokens, is_cut) = pair.map_err(|why: ApiError| why.about_item("documents", index))?;
        cut.extend(is_cut.then_some(index));
        prompts.shortened_to.push(None);
        prompts.all.push(JobPrompt {
            tokens,
            fork_points: Vec::new(),
            max_tokens: 1,
        });
    }
    if let Some((first, most)) = cut.first().zip(most_tokens) {
        request.warnings.push(format!(
            "{} of the documents were cut to {most} tokens, the first being `documents[{first}]`",
            cut.len()
        ));
    }
    let has_token_types = model.spec.reranker == Some(Reranker::Bert);
    prompts.second_text = has_token_types.then_some(frame.before.len() as u32);
    Ok(prompts)
}
