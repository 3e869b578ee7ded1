//! Reads what the gateway needs from a model's file: its shape, tokenizer and chat template.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use jitllm_container::ModelFile;
use jitllm_image::Markers;
use jitllm_model::{FORBIDDEN_LOGIT, ModelSpec};
use jitllm_proto::worker::{Sampling, Vocabulary};
use jitllm_text::{ChatTemplate, InfillFormat, TemplateFile, Tokenizer, is_fork_marker, is_marker};
use xxhash_rust::xxh3::xxh3_64;

use super::config::ModelConfig;
use super::draft::DraftInfo;
use super::files::PageLayout;
use crate::error::{ApiError, ErrorCode};
use crate::request::{Request, SamplingOptions};
use crate::task::blocking;

/// A request keeps the info that it began with, even if the settings are reloaded.
pub struct ModelInfo {
    pub id: String,
    pub spec: ModelSpec,
    pub digest: String,
    pages: PageLayout,
    pub draft: Option<DraftInfo>,
    /// Of the tokenizer, the templates and the defaults in its file, which the digest leaves out.
    pub text_hash: u64,
    pub context: usize,
    pub weight_bytes: u64,
    pub bytes_per_token: u64,
    pub tokenizer: Tokenizer,
    pub infill: Option<InfillFormat>,
    pub end_tokens: Vec<u32>,
    /// They open a tool call or end reasoning.
    pub fork_tokens: Vec<u32>,
    suppressed_tokens: Vec<u32>,
    pub revision: Option<String>,
    pub template_hash: Option<String>,
    pub(super) longest_token_bytes: usize,
    /// A template that does not compile still leaves the model its completions.
    template: Option<Result<ChatTemplate, String>>,
    /// Some models have another template for chats with tools.
    tool_template: Option<ChatTemplate>,
    sampling_defaults: BTreeMap<String, f64>,
    configured_sampling: SamplingOptions,
}

impl ModelInfo {
    pub async fn read(config: &ModelConfig) -> Result<Arc<Self>, ApiError> {
        let config = config.clone();
        blocking(move || {
            let info = Self::read_blocking(&config);
            // Each earlier tokenizer was built on another thread, whose heap would stay that large.
            jitllm_sys::process::release_free_memory();
            info.map(Arc::new)
        })
        .await
    }

    fn read_blocking(config: &ModelConfig) -> Result<Self, ApiError> {
        let ModelConfig {
            id, path, settings, ..
        } = config;
        let file = ModelFile::open(path)?;
        let broken = |message: String| ApiError::engine(message);
        settings
            .worker_limits(file.spec())
            .check(file.spec())
            .map_err(broken)?;
        let text = file.read_text()?;
        let given = &settings.text;
        let tokenizer = Tokenizer::new(&text)
            .map_err(|error| broken(format!("{}: {error}", path.display())))?;
        let draft =
            DraftInfo::read(&settings.worker.speculation, &file, &tokenizer).map_err(broken)?;
        let given_file = given
            .chat_template
            .as_deref()
            .map(TemplateFile::parse)
            .transpose();
        let given_file = given_file.map_err(|why| broken(format!("-chat-template: {why}")))?;
        let (template_text, for_tools) = match &given_file {
            Some(file) => (Some(&file.default), file.tool_use.as_ref()),
            None => (
                text.chat_template.as_ref(),
                text.named_templates.get("tool_use"),
            ),
        };
        let markers = file
            .spec()
            .vision
            .as_ref()
            .map(|one| Markers::of(one.processor));
        let compile = |jinja: &String| {
            ChatTemplate::new(jinja, &text, &tokenizer).map(|template| match &markers {
                Some(markers) => template.with_images(markers.written, markers.anchor),
                None => template,
            })
        };
        let template = template_text.map(|jinja| compile(jinja).map_err(|error| error.to_string()));
        match &template {
            Some(Err(why)) if given.chat_template.is_some() => {
                return Err(broken(format!("-chat-template: {why}")));
            }
            Some(Ok(template)) if given.chat_template.is_some() => {
                template
                    .check_renders()
                    .map_err(|why| broken(format!("-chat-template: {why}")))?;
            }
            Some(Err(why)) => tracing::warn!("{id} cannot chat: {why}"),
            _ => {}
        }
        if let Some(drift) = template
            .iter()
            .flatten()
            .find_map(|template| jitllm_text::gate::drift(template, &tokenizer))
        {
            tracing::warn!("{id}: {drift}; see `jitllm template check`");
        }
        let tool_template = match for_tools.map(compile).transpose() {
            Err(why) if given_file.is_some() => {
                return Err(broken(format!("-chat-template: `tool_use`: {why}")));
            }
            compiled => compiled.ok().flatten(),
        };
        let spec = file.spec().clone();
        let context = settings.worker.context(file.spec().context);
        if settings
            .worker
            .max_seq
            .is_some_and(|asked| asked as usize > context)
        {
            tracing::warn!(
                "{id} was trained for {context} positions, so that is its limit in spite of \
                 -max-seq"
            );
        }
        Ok(Self {
            id: id.clone(),
            revision: given.revision.clone(),
            template_hash: template_text.map(|jinja| format!("{:016x}", xxh3_64(jinja.as_bytes()))),
            configured_sampling: given.sampling,
            spec,
            digest: file.digest().to_string(),
            pages: PageLayout::of(&file),
            draft,
            text_hash: xxh3_64(&serde_json::to_vec(&text).unwrap_or_default()),
            context,
            weight_bytes: file.weight_bytes(),
            bytes_per_token: file.bytes_per_token(),
            longest_token_bytes: (0..tokenizer.vocab_size() as u32)
                .map(|id| tokenizer.token_bytes(id).len())
                .fold(1, usize::max),
            fork_tokens: (0..tokenizer.vocab_size() as u32)
                .filter(|id| is_fork_marker(tokenizer.token_bytes(*id)))
                .collect(),
            infill: InfillFormat::of(&tokenizer),
            tokenizer,
            end_tokens: text.end_tokens,
            suppressed_tokens: text.suppressed_tokens,
            template,
            tool_template,
            sampling_defaults: text.sampling_defaults,
        })
    }

    /// Those of the files that its worker reads.
    pub fn digests(&self) -> Vec<String> {
        let draft = self.draft.iter().map(|draft| draft.digest.clone());
        [self.digest.clone()].into_iter().chain(draft).collect()
    }

    /// Its own, and then its draft's.
    pub fn page_layouts(&self) -> impl Iterator<Item = PageLayout> {
        let draft = self.draft.iter().map(|draft| draft.pages);
        [self.pages].into_iter().chain(draft)
    }

    pub fn embeds(&self) -> bool {
        self.spec.pooling().is_some()
    }

    pub fn template(&self, has_tools: bool) -> Result<&ChatTemplate, ApiError> {
        if let Some(template) = self.tool_template.as_ref().filter(|_| has_tools) {
            return Ok(template);
        }
        let why = match &self.template {
            Some(Ok(template)) => return Ok(template),
            Some(Err(why)) => format!("has a chat template that does not compile ({why})"),
            None => "has no chat template, so it is probably a base model".into(),
        };
        let message = format!(
            "model {} {why}; send a `prompt` to /v1/completions, or serve it with -chat-template \
             FILE",
            self.id
        );
        Err(ApiError::new(ErrorCode::NoChatTemplate, message).with_param("messages"))
    }

    /// A request's own bias for a suppressed token stands.
    pub fn biases(&self, asked: HashMap<u32, f32>) -> HashMap<u32, f32> {
        let suppressed = self
            .suppressed_tokens
            .iter()
            .map(|id| (*id, FORBIDDEN_LOGIT));
        suppressed.chain(asked).collect()
    }

    pub fn default_repetition_penalty(&self) -> Option<f32> {
        self.sampling_defaults
            .get("repetition_penalty")
            .map(|penalty| *penalty as f32)
            .filter(|penalty| *penalty > 0.0)
    }

    /// Returns the text that each token writes, as grammars see it.
    pub fn vocabulary(&self) -> Vocabulary {
        let text = |id: u32| {
            Some(self.tokenizer.token_bytes(id))
                .filter(|bytes| !self.tokenizer.is_control(id) || is_marker(bytes))
        };
        Vocabulary {
            tokens: (0..self.spec.vocab_size as u32)
                .map(|id| text(id).unwrap_or_default().to_vec())
                .collect(),
        }
    }

    /// The gateway draws the seed, so that it holds all that is needed to run the request again.
    pub fn sampling(&self, request: &Request) -> Sampling {
        let recommended = |name: &str| self.sampling_defaults.get(name).map(|n| *n as f32);
        let by_model = SamplingOptions {
            temperature: recommended("temperature"),
            top_k: recommended("top_k").map(|k| k as u32),
            top_p: recommended("top_p"),
            min_p: recommended("min_p"),
            seed: None,
        };
        let options = request
            .sampling
            .or(self.configured_sampling)
            .or(by_model)
            .or(request.default_sampling);
        Sampling {
            temperature: options.temperature.unwrap_or(1.0),
            top_k: options.top_k.unwrap_or(0),
            top_p: options.top_p.unwrap_or(1.0),
            min_p: options.min_p.unwrap_or(0.0).min(1.0),
            seed: request.sampling.seed.unwrap_or_else(|| fastrand::u64(..)),
            choice: 0,
            logprobs: request.logprobs,
        }
    }
}
