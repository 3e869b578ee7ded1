//! Gets a model's tokenizer and template without loading its weights.

use std::sync::Arc;
use std::time::SystemTime;

use tokio::sync::Mutex;

use super::Registry;
use crate::error::ApiError;
use crate::images::open::open_images;
use crate::memory::charge::Charge;
use crate::model::config::ModelConfig;
use crate::model::info::ModelInfo;
use crate::model::tokenize::TokenizeOptions;
use crate::request::{Arrival, Prompt};
use crate::task::blocking;

struct CachedInfo {
    config: Arc<ModelConfig>,
    file_modified: Option<SystemTime>,
    info: Arc<ModelInfo>,
}

/// This keeps the last model that was asked about while it was not loaded, since a tokenizer is
/// slow to build and too large to keep for every model.
#[derive(Default)]
pub struct InfoCache(Mutex<Option<CachedInfo>>);

impl Registry {
    /// Also returns the longest sequence that the model can run.
    pub(crate) async fn model_info(&self, name: &str) -> Result<(Arc<ModelInfo>, usize), ApiError> {
        let model = self.get(name)?;
        self.directory().check_enabled(&model.config.id)?;
        if let Some(loaded) = model.snapshot().await.loaded {
            return Ok((loaded.model.clone(), loaded.longest_sequence()));
        }
        let config = model.config;
        let mut last = self.last_info.0.lock().await;
        let file_modified = config.path.metadata().and_then(|file| file.modified()).ok();
        let cached = last.take().filter(|cached| {
            Arc::ptr_eq(&cached.config, &config) && cached.file_modified == file_modified
        });
        let info = match cached {
            Some(cached) => cached.info,
            None => ModelInfo::read(&config).await?,
        };
        *last = Some(CachedInfo {
            config,
            file_modified,
            info: info.clone(),
        });
        let longest = info.context;
        Ok((info, longest))
    }

    /// Returns the tokens that a request would run with, and the longest sequence.
    pub(crate) async fn tokenize(
        &self,
        name: &str,
        mut prompt: Prompt,
        add_bos: bool,
        arrival: &Arrival,
    ) -> Result<(Vec<u32>, usize), ApiError> {
        let (info, longest) = self.model_info(name).await?;
        let vision = info.spec.vision.as_ref();
        let fetcher = self.fetcher(&arrival.account);
        open_images(&mut prompt, vision, fetcher, &mut Vec::new()).await?;
        let bytes = info.tokenizing_bytes(std::slice::from_ref(&prompt), None);
        let scratch = Charge::for_scratch(&arrival.account, bytes).await?;
        let memory = (scratch, arrival.body_memory.clone());
        let options = TokenizeOptions {
            add_bos,
            must_fit: false,
        };
        let tokenized = blocking(move || {
            let _memory = memory;
            info.tokenize(&mut prompt, options)
        })
        .await?;
        Ok((tokenized.tokens, longest))
    }
}
