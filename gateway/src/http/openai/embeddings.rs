//! `/v1/embeddings`.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use base64::Engine;
use serde::Serialize;
use serde_json::json;

use super::parse::raw_prompts;
use crate::http::fields::{Fields, expected};
use crate::http::options::{self, saturate};
use crate::http::reply::{Format, answer};
use crate::{ApiError, Arrival, Delta, Generation, Request, Server};

/// As OpenAI's.
const MOST_INPUTS: usize = 2048;

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

struct Reply {
    model: String,
    dimensions: usize,
    in_base64: bool,
    vectors: Vec<Vec<f32>>,
}

impl Reply {
    fn item(&self, (index, whole): (usize, &Vec<f32>)) -> Item {
        let kept = &whole[..self.dimensions.min(whole.len())];
        let length = kept
            .iter()
            .map(|value| f64::from(*value).powi(2))
            .sum::<f64>()
            .sqrt()
            .max(1e-30);
        let unit = kept.iter().map(|value| (f64::from(*value) / length) as f32);
        let embedding = match self.in_base64 {
            true => Vector::Base64(
                base64::prelude::BASE64_STANDARD
                    .encode(unit.flat_map(f32::to_le_bytes).collect::<Vec<_>>()),
            ),
            false => Vector::Floats(unit.collect()),
        };
        Item {
            object: "embedding",
            index,
            embedding,
        }
    }
}

impl Format for Reply {
    fn is_stream(&self) -> bool {
        false
    }

    fn take(&mut self, _: &Generation, delta: Delta) -> String {
        self.vectors[delta.choice] = delta.token.embedding;
        String::new()
    }

    fn whole(&self, generation: &Generation) -> String {
        // Not through a `Value`, which would spell each f32 with the digits of an f64.
        let items: Vec<_> = self
            .vectors
            .iter()
            .enumerate()
            .map(|one| self.item(one))
            .collect();
        let data = serde_json::to_string(&items).unwrap_or_default();
        let tokens = generation.prompt_tokens();
        let rest = json!({"model": self.model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}, "jitllm": generation.timings()});
        format!(
            r#"{{"object":"list","data":{data},{}"#,
            &rest.to_string()[1..]
        )
    }
}

pub async fn embeddings(
    State(server): State<Arc<Server>>,
    Extension(arrival): Extension<Arrival>,
    mut body: Fields,
) -> Result<Response, ApiError> {
    let model = options::model(&mut body)?;
    let prompts = raw_prompts(&mut body, "input")?;
    if prompts.len() > MOST_INPUTS {
        return Err(ApiError::invalid(
            "input",
            format!(
                "holds {} texts; send at most {MOST_INPUTS} at once",
                prompts.len()
            ),
        ));
    }
    let others: [(_, &[_]); 4] = [
        ("truncate_prompt_tokens", &[]),
        ("add_special_tokens", &["true"]),
        ("normalize", &["true"]),
        ("stream", &["false"]),
    ];
    options::refuse(&mut body, &others, "leave it out")?;
    let in_base64 = match body.string("encoding_format")?.as_deref() {
        None | Some("float") => false,
        Some("base64") => true,
        Some(other) => {
            return Err(expected(
                "encoding_format",
                "float or base64",
                &other.into(),
            ));
        }
    };
    let dimensions = body
        .integer("dimensions", 1..=i128::MAX)?
        .map(|count| saturate(count) as usize);
    let reply = Reply {
        model: model.clone(),
        dimensions: dimensions.unwrap_or(usize::MAX),
        in_base64,
        vectors: vec![Vec::new(); prompts.len()],
    };
    let request = Request {
        embedding_dimensions: Some(dimensions.unwrap_or(1)),
        max_tokens: Some(1),
        priority: options::priority(&mut body)?,
        ..Request::new(model, prompts)
    };
    answer(&server, arrival, request, reply).await
}
