//! Gets a model's tokenizer and template without loading its weights.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::Mutex;

use super::Registry;
use crate::error::ApiError;
use crate::images::open::open_images;
use crate::memory::charge::Charge;
use crate::model::config::ModelConfig;
use crate::model::files::OpenedFiles;
use crate::model::info::ModelInfo;
use crate::model::tokenize::TokenizeOptions;
use crate::request::{Arrival, Prompt};
use crate::settings::ModelEntry;
use crate::task::blocking;

struct CachedInfo {
    config: Arc<ModelConfig>,
    files: OpenedFiles,
    info: Arc<ModelInfo>,
}

/// This keeps the last model that was asked about while it was not loaded, since a tokenizer is
/// slow to build and too large to keep for every model.
#[derive(Default)]
pub struct InfoCache(Mutex<Option<CachedInfo>>);

/// By id, the settings and files that last passed [`Registry::check_model`].
#[derive(Default)]
pub struct CheckedModels(Mutex<HashMap<String, (ModelEntry, OpenedFiles)>>);

impl Registry {
    /// Checks that a model could be loaded. That builds its tokenizer, which a reload must not do
    /// again for each model that is as it was.
    pub(super) async fn check_model(&self, config: &ModelConfig) -> Result<(), ApiError> {
        let mut checked = self.checked.0.lock().await;
        let now = (config.entry(), OpenedFiles::now(config));
        if checked.get(&config.id) != Some(&now) {
            ModelInfo::read(config).await?;
            checked.insert(config.id.clone(), now);
        }
        Ok(())
    }

    /// Also returns the longest sequence that the model can run.
    pub(crate) async fn model_info(&self, name: &str) -> Result<(Arc<ModelInfo>, usize), ApiError> {
        let model = self.get(name)?;
        self.directory().check_enabled(&model.config.id)?;
        if let Some(loaded) = model.snapshot().await.loaded {
            return Ok((loaded.model.clone(), loaded.longest_sequence()));
        }
        let config = model.config;
        let mut last = self.last_info.0.lock().await;
        let files = OpenedFiles::now(&config);
        let cached = last
            .take()
            .filter(|cached| Arc::ptr_eq(&cached.config, &config) && cached.files == files);
        let info = match cached {
            Some(cached) => cached.info,
            None => ModelInfo::read(&config).await?,
        };
        *last = Some(CachedInfo {
            config,
            files,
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
