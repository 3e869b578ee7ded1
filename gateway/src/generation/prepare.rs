//! From a request to a worker's job, which takes the model's tokenizer and template.

use jitllm_proto::worker::{LogitsSettings, Submit};
use jitllm_text::{PartMap, ReplyConstraints, ReplyReader, TextStream, Thinking, is_marker};

use super::choice::Choice;
use crate::error::unenforceable;
use crate::model::{Job, Kinship, Loaded, Tokenized};
use crate::{ApiError, Ending, Prompt, Request};

pub struct Prepared {
    pub job: Job,
    /// What each choice starts as.
    pub choice: Choice,
    /// For each prompt, the room left in the context, where that is less than was asked for.
    pub shortened_to: Vec<Option<usize>>,
    /// Of the first prompt.
    pub kinship: Kinship,
    pub parts: Option<PartMap>,
}

pub fn prepare(
    loaded: &Loaded,
    id: &str,
    owner: u64,
    request: &mut Request,
) -> Result<Prepared, ApiError> {
    let model = &loaded.model;
    let mut prompts = Vec::new();
    let mut shortened_to = Vec::new();
    let mut reply = None;
    let mut parts = None;
    model.check_purpose(request.embedding_dimensions)?;
    model.check_ids("logit_bias", request.steering.bias.keys().copied())?;
    for prompt in &mut request.prompts {
        let tokens;
        Tokenized {
            tokens,
            parts,
            reply,
        } = model.tokenize(prompt, true)?;
        if tokens.is_empty() {
            return Err(ApiError::invalid(
                model.field_of(prompt),
                "is empty; send at least one token",
            ));
        }
        let room = loaded.room_after(tokens.len(), model.field_of(prompt))?;
        let asked = request.max_tokens.map_or(room, |asked| asked as usize);
        shortened_to.push((asked > room).then_some(room));
        prompts.push((tokens, asked.min(room) as u32));
    }

    let no_tools = Default::default();
    let toolbox = if let Some(Prompt::Chat(conversation)) = request.prompts.first() {
        &conversation.toolbox
    } else {
        &no_tools
    };
    let (thinking, format) = reply.unwrap_or((Thinking::Off, None));
    if format.is_none() && !toolbox.callable.is_empty() {
        let why = format!(
            "cannot be used with {}, whose format of calls is not one that can be parsed; leave them out",
            model.id
        );
        return Err(ApiError::invalid("tools", why));
    }
    let demand = ReplyConstraints {
        thinking,
        schema: request.schema.as_ref().map(|(_, schema)| schema),
        calls: format.map(|format| (format, &toolbox.callable[..])),
        must_call: toolbox.must_call,
        one_call: toolbox.one_call,
    };
    let grammar_field = request
        .schema
        .as_ref()
        .filter(|_| !toolbox.must_call)
        .map_or("tools", |(field, _)| field);
    let grammar = demand.grammar().map_err(|why| {
        unenforceable(
            if why.is_about_tools() {
                "tools"
            } else {
                grammar_field
            },
            &why.to_string(),
        )
    })?;
    if let Some(Prompt::Chat(conversation)) = request.prompts.first()
        && conversation.ending == Ending::Unfinished
        && (demand.schema.is_some() || demand.must_call)
    {
        let message = format!(
            "ends in a turn to be continued, but `{grammar_field}` holds a reply from its start; leave one out"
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

    let text = TextStream::new(
        &request.stop,
        reply.is_some() && model.tokenizer.adds_space_prefix(),
    );
    let shows_markers = grammar.is_some() || format.is_some() || thinking != Thinking::Off;
    let reader = |_| {
        ReplyReader::new(thinking, format, toolbox.callable.clone(), toolbox.one_call)
            .with_json(demand.schema.is_some())
    };
    let choice = Choice {
        text: if shows_markers {
            text.showing(is_marker)
        } else {
            text
        },
        reader: reply.map(reader),
    };
    let repetition_penalty = request
        .steering
        .repetition_penalty
        .or(model.default_repetition_penalty());
    let submit = Submit {
        priority: request.priority,
        ignore_eos: request.ignore_eos,
        sampling: Some(model.sampling(request.sampling, request.logprobs)),
        steering: Some(LogitsSettings {
            grammar,
            repetition_penalty,
            ..std::mem::take(&mut request.steering)
        }),
        score_prompt: request.score_prompt,
        owner,
        ..Submit::default()
    };
    let mut recent = loaded
        .recent
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner);
    let kinship = prompts
        .first()
        .map(|(tokens, _)| recent.entry(owner).or_default().meet(id, tokens))
        .unwrap_or_default();
    Ok(Prepared {
        kinship,
        parts,
        job: Job {
            prompts,
            choices: request.choices,
            submit,
            grammar_field,
        },
        choice,
        shortened_to,
    })
}
