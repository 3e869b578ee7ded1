//! Asks for embeddings and gathers them, whatever the API.

use super::fields::Fields;
use super::options::{raw_prompts, saturate, token_limit};
use crate::error::ApiError;
use crate::generation::Delta;
use crate::request::{Prompt, Request};

/// OpenAI has the same limit.
pub const MAX_INPUTS: usize = 2048;

pub fn read_inputs(body: &mut Fields) -> Result<Vec<Prompt>, ApiError> {
    let prompts = raw_prompts(body, "input")?;
    let count = prompts.len();
    if count > MAX_INPUTS {
        let message = format!("holds {count} texts; send at most {MAX_INPUTS} at once");
        return Err(ApiError::invalid("input", message));
    }
    Ok(prompts)
}

/// Returns the tokens that a prompt is cut to, if the request asks for that.
pub fn read_truncation(body: &mut Fields) -> Result<Option<usize>, ApiError> {
    let cuts = body.flag("truncate")? == Some(true);
    let most_tokens = token_limit(body, &["truncate_prompt_tokens"], 1)?;
    let most_tokens = most_tokens.or(cuts.then_some(None));
    Ok(most_tokens.map(|most| most.map_or(usize::MAX, |most| most as usize)))
}

pub struct Vectors {
    dimensions: usize,
    all: Vec<Vec<f32>>,
}

impl Vectors {
    /// Makes `request` one for embeddings. Where `least_dimensions` allows 0, that means all.
    pub fn ask(
        body: &mut Fields,
        request: &mut Request,
        least_dimensions: i128,
    ) -> Result<Self, ApiError> {
        let asked = body.integer("dimensions", least_dimensions..=i128::MAX)?;
        let dimensions = asked.map(|count| saturate(count) as usize);
        let dimensions = dimensions.filter(|count| *count > 0);
        request.embedding_dimensions = Some(dimensions.unwrap_or(1));
        request.max_tokens = Some(1);
        Ok(Self {
            dimensions: dimensions.unwrap_or(usize::MAX),
            all: vec![Vec::new(); request.prompts.len()],
        })
    }

    pub fn add(&mut self, delta: Delta) {
        self.all[delta.choice] = delta.token.embedding;
    }

    /// Each is cut to the dimensions that were asked for, and has length 1.
    pub fn normalised(&self) -> impl Iterator<Item = Vec<f32>> {
        self.all.iter().map(|whole| {
            let kept = &whole[..self.dimensions.min(whole.len())];
            let values = kept.iter().copied().map(f64::from);
            let squares: f64 = values.clone().map(|value| value.powi(2)).sum();
            let length = squares.sqrt().max(1e-30);
            values.map(|value| (value / length) as f32).collect()
        })
    }
}
