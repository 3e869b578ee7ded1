//! Tokenizes a request's prompts, and fits each into the context.

use crate::error::{ApiError, ErrorCode};
use crate::model::events::JobPrompt;
use crate::model::info::ModelInfo;
use crate::model::ready::ReadyModel;
use crate::model::tokenize::{ChatLayout, TokenizeOptions, Tokenized};
use crate::request::{Prompt, Request};
use crate::task::map_in_parallel;

const FOREIGN_IDS: &str = "send text, which LangChain's OpenAIEmbeddings does with \
    `check_embedding_ctx_length=False`";

#[derive(Default)]
pub struct Prompts {
    pub all: Vec<JobPrompt>,
    /// A prompt has the room left in the context here, if that is less than was asked for.
    pub shortened_to: Vec<Option<usize>>,
    /// A chat comes alone.
    pub chat: Option<ChatLayout>,
    /// Where each pair's document starts, if the model is told.
    pub second_text: Option<u32>,
}

pub fn tokenize_prompts(loaded: &ReadyModel, request: &mut Request) -> Result<Prompts, ApiError> {
    let model = &loaded.model;
    if model.embeds() {
        check_vocabulary(model, request)?;
    }
    let count = request.prompts.len();
    let most_tokens = request
        .truncate
        .map(|most| most.min(loaded.longest_sequence()));
    let mut prompts = Prompts::default();
    let mut cut = Vec::new();
    let all = map_in_parallel(&mut request.prompts, |one| {
        tokenize(model, one, most_tokens)
    });
    for (index, (prompt, tokenized)) in request.prompts.iter().zip(all).enumerate() {
        let field = model.field_of(prompt);
        let name_item = |error: ApiError| match count {
            1 => error,
            _ => error.about_item(field, index),
        };
        let (tokenized, is_cut) = tokenized.map_err(name_item)?;
        let room = loaded.room_after(tokenized.tokens.len(), field);
        let room = room.map_err(name_item)?;
        let asked = request.max_tokens.map_or(room, |asked| asked as usize);
        cut.extend(is_cut.then_some(index));
        prompts.shortened_to.push((asked > room).then_some(room));
        prompts.chat = tokenized.chat;
        prompts.all.push(JobPrompt {
            tokens: tokenized.tokens,
            fork_points: tokenized.fork_points,
            // The worker always picks a token, even where none is shown.
            max_tokens: asked.clamp(1, room) as u32,
        });
    }
    if let Some((first, most)) = cut.first().zip(most_tokens) {
        request.warnings.push(format!(
            "{} of the texts were cut to {most} tokens, the first being `input[{first}]`",
            cut.len()
        ));
    }
    Ok(prompts)
}

/// Also returns whether the prompt was cut to `most_tokens`.
fn tokenize(
    model: &ModelInfo,
    prompt: &mut Prompt,
    most_tokens: Option<usize>,
) -> Result<(Tokenized, bool), ApiError> {
    let mut is_cut = false;
    if let (Prompt::Text(text), Some(_)) = (&mut *prompt, most_tokens) {
        is_cut = model.cut_far_beyond_context(text);
    }
    let options = TokenizeOptions {
        add_bos: true,
        must_fit: most_tokens.is_none(),
    };
    let mut tokenized = model.tokenize(prompt, options)?;
    let tokens = &mut tokenized.tokens;
    let Some(&last) = tokens.last() else {
        let message = "is empty; send at least one token";
        return Err(ApiError::invalid(model.field_of(prompt), message));
    };
    if let Some(most) = most_tokens.filter(|most| tokens.len() > *most) {
        is_cut = true;
        tokens.truncate(most);
        // Pooling may read the closing token.
        if model.tokenizer.closing_token() == Some(last) {
            tokens[most - 1] = last;
        }
    }
    Ok((tokenized, is_cut))
}

/// LangChain sends OpenAI's token ids unless it is told not to, and they embed as nonsense.
fn check_vocabulary(model: &ModelInfo, request: &mut Request) -> Result<(), ApiError> {
    let opening = model.tokenizer.opening_token();
    let closing = model.tokenizer.closing_token();
    let mut is_doubtful = false;
    for prompt in &request.prompts {
        let Prompt::Tokens(tokens) = prompt else {
            continue;
        };
        if let Err(error) = model.check_ids("input", tokens.iter().copied()) {
            let message = format!("{error}, so these are of another vocabulary; {FOREIGN_IDS}");
            return Err(ApiError::new(ErrorCode::InvalidValue, message).with_param("input"));
        }
        let is_framed = opening.is_none_or(|id| tokens.first() == Some(&id))
            && closing.is_none_or(|id| tokens.last() == Some(&id));
        is_doubtful |= !is_framed || opening.or(closing).is_none();
    }
    if is_doubtful {
        request.warnings.push(format!(
            "`input` holds token ids, which were read as those of {}; if they are another \
             tokenizer's, {FOREIGN_IDS}",
            model.id
        ));
    }
    Ok(())
}
