//! The part of `bench` that decodes with drafts, which takes the whole engine.

use jitllm_gateway::{Arrival, Generation, Prompt, Registry, Request, SamplingOptions};
use serde::Serialize;

use super::private_server::PrivateServer;

#[derive(Serialize)]
pub struct SpeculativeRate {
    pub tokens_per_second: f64,
    pub tokens: usize,
    pub drafted_tokens: usize,
    pub accepted_tokens: usize,
}

pub struct SpeculativeTest {
    pub depth: usize,
    pub tokens: usize,
    pub repeats: usize,
    pub vocab_size: usize,
}

impl SpeculativeTest {
    /// The median run.
    pub fn measure(&self, server: PrivateServer) -> anyhow::Result<SpeculativeRate> {
        let streams = server.streams;
        server.serve(async |registry, id| {
            let mut random = fastrand::Rng::with_seed(0);
            let mut runs = Vec::new();
            for _ in 0..self.repeats {
                let mut prompt = || {
                    let ids = (0..self.depth.max(1)).map(|_| random.u32(..self.vocab_size as u32));
                    Prompt::Tokens(ids.collect())
                };
                let prompts = (0..streams).map(|_| prompt()).collect();
                runs.push(
                    self.run_once(registry, Request::new(id.into(), prompts))
                        .await?,
                );
            }
            runs.sort_by(|a, b| a.tokens_per_second.total_cmp(&b.tokens_per_second));
            Ok(runs.swap_remove(runs.len() / 2))
        })
    }

    async fn run_once(
        &self,
        registry: &Registry,
        request: Request,
    ) -> anyhow::Result<SpeculativeRate> {
        let request = Request {
            sampling: SamplingOptions {
                temperature: Some(0.0),
                ..SamplingOptions::default()
            },
            // The first token comes from the prompt's step.
            max_tokens: Some(self.tokens as u32 + 1),
            ignore_eos: true,
            ..request
        };
        let mut generation = Generation::start(registry, Arrival::now(None), request).await?;
        let mut tokens = 0;
        while generation.next().await?.is_some() {
            tokens += 1;
        }
        let timings = generation.timings();
        Ok(SpeculativeRate {
            tokens_per_second: timings.decode_tokens_per_second,
            tokens,
            drafted_tokens: timings.drafted_tokens,
            accepted_tokens: timings.accepted_tokens,
        })
    }
}
