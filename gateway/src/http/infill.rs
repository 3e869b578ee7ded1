//! Serves llama.cpp's `/infill`, with which editors fill in the middle of a file.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use jitllm_api::{ModelName, Timings};
use jitllm_text::{Fragment, Infill};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::common::fields::{Fields, expected};
use super::common::options::{self, saturate};
use super::common::reply::{ReplyFormat, data_event, generate_reply};
use super::common::schema::{SamplerFields, Stop};
use super::state::AppState;
use crate::error::ApiError;
use crate::generation::choice::Finish;
use crate::generation::{Delta, Generation};
use crate::request::{Arrival, LineLimits, Prompt, Request};

#[derive(Serialize, ToSchema)]
pub struct InfillRequest {
    /// It may be left out if the server has one model, or has loaded only one.
    model: Option<ModelName>,
    input_prefix: String,
    input_suffix: String,
    /// It follows the prefix.
    prompt: Option<String>,
    input_extra: Option<Vec<ExtraFile>>,
    #[serde(flatten)]
    sampler: SamplerFields,
    #[schema(minimum = -1)]
    n_predict: Option<isize>,
    #[schema(minimum = -1)]
    max_tokens: Option<isize>,
    n_indent: Option<usize>,
    t_max_predict_ms: Option<isize>,
    stop: Option<Stop>,
    stream: Option<bool>,
    response_fields: Option<Vec<String>>,
}

#[derive(Serialize, ToSchema)]
struct ExtraFile {
    filename: Option<String>,
    text: String,
}

#[derive(Serialize)]
struct InfillReply {
    content: String,
    stop: bool,
    model: String,
    stop_type: &'static str,
    stopping_word: String,
    tokens_predicted: usize,
    tokens_evaluated: usize,
    tokens_cached: usize,
    truncated: bool,
    timings: Value,
    jitllm: Timings,
}

pub struct InfillWriter {
    stream: bool,
    /// Paths such as `timings/prompt_ms`.
    wanted_fields: Vec<String>,
    unsent: String,
    finish: Option<Finish>,
}

/// llama.cpp's figures for the prompt or for the reply.
fn add_rates(timings: &mut Value, name: &str, tokens: usize, ms: f64) {
    let ratio = |amount: f64, of: f64| if of > 0.0 { amount / of } else { 0.0 };
    timings[format!("{name}_n")] = tokens.into();
    timings[format!("{name}_ms")] = ms.into();
    timings[format!("{name}_per_token_ms")] = ratio(ms, tokens as f64).into();
    timings[format!("{name}_per_second")] = ratio(1e3 * tokens as f64, ms).into();
}

impl ReplyFormat for InfillWriter {
    fn is_stream(&self) -> bool {
        self.stream
    }

    fn push(&mut self, _: &Generation, delta: Delta) -> String {
        for fragment in delta.fragments {
            if let Fragment::Content(text) = fragment {
                self.unsent += &text;
            }
        }
        self.finish = delta.finish;
        if !self.stream || self.unsent.is_empty() {
            return String::new();
        }
        data_event(json!({"content": std::mem::take(&mut self.unsent), "stop": false}))
    }

    fn close(&mut self, generation: &Generation) -> String {
        data_event(self.to_json(generation))
    }

    fn fail(&mut self, _: Option<&Generation>, error: &ApiError) -> String {
        data_event(error.openai_body())
    }

    fn to_json(&self, generation: &Generation) -> String {
        let jitllm = generation.timings();
        let prompt = generation.prompt_tokens();
        let restored = generation.restored_tokens;
        let generated = generation.generated_tokens;
        let mut timings = json!({"cache_n": restored});
        add_rates(&mut timings, "prompt", prompt - restored, jitllm.prefill_ms);
        add_rates(&mut timings, "predicted", generated, jitllm.decode_ms);
        let (stop_type, stopping_word) = match &self.finish {
            Some(Finish::StopString(word)) => ("word", word.clone()),
            Some(Finish::Length) => ("limit", String::new()),
            _ => ("eos", String::new()),
        };
        let whole = json!(InfillReply {
            content: self.unsent.clone(),
            stop: true,
            model: generation.loaded.model.id.clone(),
            stop_type,
            stopping_word,
            tokens_predicted: generated,
            tokens_evaluated: prompt,
            tokens_cached: prompt + generated.saturating_sub(1),
            truncated: false,
            timings,
            jitllm,
        });
        if self.wanted_fields.is_empty() {
            return whole.to_string();
        }
        let field =
            |path: &String| Some((path.clone(), whole.pointer(&format!("/{path}"))?.clone()));
        Value::from_iter(self.wanted_fields.iter().filter_map(field)).to_string()
    }
}

fn read_files(body: &mut Fields) -> Result<Infill, ApiError> {
    let mut infill = Infill {
        prefix: body.required_string("input_prefix", "the text before the cursor")?,
        suffix: body.required_string("input_suffix", "the text after the cursor")?,
        files: Vec::new(),
    };
    infill.prefix.extend(body.string("prompt")?);
    for mut file in body.objects("input_extra")? {
        let name = file.string("filename")?.unwrap_or_default();
        let text = file.required_string("text", "the file's text")?;
        infill.files.push((name, text));
    }
    Ok(infill)
}

/// The request's `model` is empty if the body names none.
pub fn parse_infill(mut body: Fields) -> Result<(Request, InfillWriter), ApiError> {
    let model = body.string("model")?.unwrap_or_default();
    options::refuse(&mut body, &[("n_probs", &["0"])], "use /v1/completions")?;
    let prompt = Prompt::Infill(read_files(&mut body)?);
    let least_indentation = body.integer("n_indent", 0..=i128::MAX)?;
    let milliseconds = body.integer("t_max_predict_ms", i128::MIN..=i128::MAX)?;
    let milliseconds = milliseconds.map(saturate).filter(|ms| *ms > 0);
    let request = Request {
        max_tokens: options::token_limit(&mut body, &["n_predict", "max_tokens"], 0)?.flatten(),
        stop: options::stops(&mut body, "stop")?,
        line_limits: Some(LineLimits {
            least_indentation: least_indentation.map_or(0, saturate) as usize,
            time: milliseconds.map(|ms| Duration::from_millis(ms.into())),
        }),
        ..options::with_sampling(&mut body, Request::new(model, vec![prompt]))?
    };
    let given = body.take("response_fields").unwrap_or(json!([]));
    let wanted_fields = serde_json::from_value(given.clone())
        .map_err(|_| expected("response_fields", "an array of names", &given))?;
    let writer = InfillWriter {
        stream: body.flag("stream")?.unwrap_or(false),
        wanted_fields,
        unsent: String::new(),
        finish: None,
    };
    Ok((request, writer))
}

#[utoipa::path(post, path = "/infill", summary = "llama.cpp's filling in of the middle",
    request_body = InfillRequest,
    responses((status = 200, content((Object = "application/json"), ("text/event-stream")))),
)]
pub async fn infill(
    State(app): State<Arc<AppState>>,
    Extension(arrival): Extension<Arrival>,
    body: Fields,
) -> Result<Response, ApiError> {
    let (mut request, writer) = parse_infill(body)?;
    if request.model.is_empty() {
        let why = "is missing, and the server has not just one; send an id from /v1/models";
        let only = app.registry.only_model();
        request.model = only.ok_or_else(|| ApiError::invalid("model", why))?;
    }
    generate_reply(&app, arrival, request, writer).await
}
