//! Turns a request into a worker's job, with the model's tokenizer and chat template.

use std::sync::PoisonError;

use jitllm_proto::worker::{LogitsSettings, Submit};
use jitllm_text::{
    PartMap, ReplyConstraints, ReplyReader, StopFilter, TextStream, Thinking, TilePlace,
    has_marker, is_marker,
};

use super::choice::Detokenizer;
use super::lines::LineFilter;
use super::pairs::tokenize_pairs;
use super::prompts::{Prompts, tokenize_prompts};
use super::reasoning::reasoning_budget;
use crate::content::Image;
use crate::error::ApiError;
use crate::memory::account::Memory;
use crate::model::events::Job;
use crate::model::ready::ReadyModel;
use crate::model::recent_prompts::PromptOverlap;
use crate::request::{Ending, Prompt, Request};

const MAX_WARNINGS: usize = 32;

pub struct Prepared {
    /// It lacks its tiles, since no image is decoded yet.
    pub job: Job,
    pub images: Vec<Image>,
    pub tiles: Vec<TilePlace>,
    /// Each choice starts with a clone of this.
    pub detokenizer: Detokenizer,
    /// A prompt has the room left in the context here, if that is less than was asked for.
    pub shortened_to: Vec<Option<usize>>,
    /// About the first prompt.
    pub overlap: PromptOverlap,
    pub parts: Option<PartMap>,
    pub reasoning_budget: Option<usize>,
    pub warnings: Vec<String>,
}

pub fn prepare(
    loaded: &ReadyModel,
    id: &str,
    owner: u64,
    memory: &Memory,
    mut request: Request,
) -> Result<Prepared, ApiError> {
    let model = &loaded.model;
    model.check_ids("logit_bias", request.logits.bias.keys().copied())?;
    let Prompts {
        all: prompts,
        shortened_to,
        mut chat,
        second_text,
    } = match request.query.take() {
        Some(query) => tokenize_pairs(loaded, query, &mut request)?,
        None => tokenize_prompts(loaded, &mut request)?,
    };
    let tiles = chat.as_mut().map(|chat| std::mem::take(&mut chat.tiles));
    let tiles = tiles.unwrap_or_default();
    let images = match request.prompts.first_mut() {
        Some(Prompt::Chat(conversation)) => std::mem::take(&mut conversation.images),
        _ => Vec::new(),
    };

    let no_tools = Default::default();
    let conversation = match request.prompts.first() {
        Some(Prompt::Chat(conversation)) if chat.is_some() => Some(conversation),
        _ => None,
    };
    let tools = conversation.map_or(&no_tools, |conversation| &conversation.tools);
    let thinking = chat.as_ref().map_or(Thinking::Off, |chat| chat.thinking);
    let format = chat.as_ref().and_then(|chat| chat.call_format);
    if format.is_none() && !tools.callable.is_empty() {
        let why = format!(
            "cannot be used with {}, whose format of calls is not one that can be parsed; leave \
             them out",
            model.id
        );
        return Err(ApiError::invalid("tools", why));
    }
    let demand = ReplyConstraints {
        thinking,
        schema: request.schema.as_ref().map(|(_, schema)| schema),
        calls: format.map(|format| (format, &tools.callable[..])),
        must_call: tools.must_call,
        one_call: tools.one_call,
    };
    let grammar_field = request
        .schema
        .as_ref()
        .filter(|_| !tools.must_call)
        .map_or("tools", |(field, _)| field);
    let grammar = demand.grammar(&mut request.warnings).map_err(|why| {
        let field = if why.is_about_tools() {
            "tools"
        } else {
            grammar_field
        };
        ApiError::invalid_schema(field, why.to_string())
    })?;
    let continued = conversation.filter(|conversation| conversation.ending == Ending::Unfinished);
    if let Some(conversation) = continued
        && (demand.schema.is_some() || demand.must_call)
    {
        let message = format!(
            "ends in a turn to be continued, but `{grammar_field}` holds a reply from its start; \
             leave one out"
        );
        return Err(ApiError::invalid(conversation.field, message));
    }
    if grammar.is_some() && request.ignore_eos {
        return Err(ApiError::invalid(
            "ignore_eos",
            format!(
                "cannot go with `{grammar_field}`, which says where a reply ends; leave one out"
            ),
        ));
    }

    // In a turn that is continued, the first word's space parts it from the words before.
    let strips_space = chat.is_some() && continued.is_none() && model.tokenizer.adds_space_prefix();
    // A stop string that holds a marker is meant for the reply's structure, and so sees all of it.
    let sees_all =
        |stop: &String| chat.is_none() || has_marker(stop) || model.tokenizer.spells_control(stop);
    let stops = std::mem::take(&mut request.stop).into_iter();
    let (text_stops, content_stops): (Vec<_>, Vec<_>) = stops.partition(sees_all);
    let mut text = TextStream::new(&text_stops, strips_space);
    if grammar.is_some() || format.is_some() || thinking != Thinking::Off {
        text = text.showing(is_marker);
    }
    let reader = chat.is_some().then(|| {
        ReplyReader::new(thinking, format, tools.callable.clone(), tools.one_call)
            .with_json(demand.schema.is_some())
    });
    let reasoning_budget = conversation
        .zip(chat.as_ref())
        .and_then(|(conversation, chat)| {
            reasoning_budget(model, conversation, chat, prompts[0].max_tokens)
        });
    let budget_tokens = reasoning_budget
        .as_ref()
        .map(|budget| budget.tokens as usize);
    let asked_penalty = request.logits.repetition_penalty;
    let repetition_penalty = asked_penalty.or(model.default_repetition_penalty());
    let submit = Submit {
        priority: request.priority,
        ignore_eos: request.ignore_eos,
        sampling: Some(model.sampling(&request)),
        logits: Some(LogitsSettings {
            grammar,
            repetition_penalty,
            reasoning_budget,
            bias: model.biases(request.logits.bias),
            ..request.logits
        }),
        score_prompt: request.score_prompt,
        owner,
        second_text,
        ..Submit::default()
    };
    let mut recent = loaded.recent.lock().unwrap_or_else(PoisonError::into_inner);
    let overlap = match prompts.first() {
        Some(prompt) => {
            let tokens = telling_images_apart(&prompt.tokens, &tiles, &images);
            recent.compare_and_add(owner, id, &tokens, memory)
        }
        None => PromptOverlap::default(),
    };
    Ok(Prepared {
        overlap,
        images,
        tiles,
        parts: chat.map(|chat| chat.parts),
        job: Job {
            prompts,
            choices: request.choices,
            generates_text: !model.embeds(),
            submit,
            grammar_field,
            tile_memory: None,
        },
        detokenizer: Detokenizer {
            text,
            reader,
            content_stops: StopFilter::new(&content_stops),
            lines: request.line_limits.map(LineFilter::new),
            reasoning_tokens: 0,
        },
        shortened_to,
        reasoning_budget: budget_tokens,
        warnings: abridged(request.warnings),
    })
}

/// All images have the same placeholders, so two different ones would seem to be a shared prefix.
fn telling_images_apart(tokens: &[u32], tiles: &[TilePlace], images: &[Image]) -> Vec<u32> {
    let mut tokens = tokens.to_vec();
    for place in tiles {
        let [a, b, c, d, ..] = images[place.image].file_hash;
        tokens[place.tokens.clone()].fill(u32::from_le_bytes([a, b, c, d]) | 1 << 31);
    }
    tokens
}

/// A long conversation may have the same fault in hundreds of places.
fn abridged(mut warnings: Vec<String>) -> Vec<String> {
    if let Some(more @ 2..) = warnings.len().checked_sub(MAX_WARNINGS) {
        warnings.truncate(MAX_WARNINGS);
        warnings.push(format!("there are {more} more warnings"));
    }
    warnings
}
