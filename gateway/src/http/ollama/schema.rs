//! Describes Ollama's request bodies for `/openapi.json`.

#![expect(dead_code, reason = "these types only describe bodies")]

use jitllm_api::ModelName;
use serde::Serialize;
use utoipa::ToSchema;

use crate::http::common::schema::TemplateFields;
use crate::http::common::schema::{SamplerFields, Stop};
use crate::http::openai::schema::{ChatMessage, ChatTool, ChatToolChoice};

#[derive(Serialize, ToSchema)]
#[schema(as = OllamaModelOptions)]
struct ModelFields {
    model: ModelName,
    keep_alive: Option<KeepAlive>,
    options: Option<OllamaOptions>,
}

/// Seconds, or a duration such as `5m`. Anything negative is for ever.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum KeepAlive {
    Seconds(f64),
    Duration(String),
}

#[derive(Serialize, ToSchema)]
struct OllamaOptions {
    #[serde(flatten)]
    sampler: SamplerFields,
    #[schema(minimum = -2)]
    num_predict: Option<isize>,
    stop: Option<Stop>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = OllamaGeneration)]
struct GenerationFields {
    #[serde(flatten)]
    model: ModelFields,
    /// It is on unless it is set to false.
    stream: Option<bool>,
    format: Option<OllamaFormat>,
    think: Option<Think>,
    logprobs: Option<bool>,
    #[schema(maximum = 20)]
    top_logprobs: Option<usize>,
}

/// `json`, or a JSON schema.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum OllamaFormat {
    Name(String),
    #[schema(value_type = Object)]
    Schema(()),
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Think {
    Switch(bool),
    Effort(String),
}

#[derive(Serialize, ToSchema)]
pub struct OllamaChatRequest {
    #[serde(flatten)]
    generation: GenerationFields,
    #[serde(flatten)]
    template: TemplateFields,
    /// Without any, the model is only loaded or unloaded.
    messages: Option<Vec<OllamaMessage>>,
    tools: Option<Vec<ChatTool>>,
    tool_choice: Option<ChatToolChoice>,
}

#[derive(Serialize, ToSchema)]
struct OllamaMessage {
    #[serde(flatten)]
    message: ChatMessage,
    thinking: Option<String>,
    tool_name: Option<String>,
    /// Files in base64.
    images: Option<Vec<String>>,
}

#[derive(Serialize, ToSchema)]
pub struct OllamaGenerateRequest {
    #[serde(flatten)]
    generation: GenerationFields,
    /// Without it, the model is only loaded or unloaded.
    prompt: Option<String>,
    /// Files in base64.
    images: Option<Vec<String>>,
    suffix: Option<String>,
    system: Option<String>,
    raw: Option<bool>,
    context: Option<Vec<u32>>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = OllamaEmbedding)]
struct EmbeddingFields {
    #[serde(flatten)]
    model: ModelFields,
    /// It is on unless it is set to false.
    truncate: Option<bool>,
    dimensions: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub struct OllamaEmbedRequest {
    #[serde(flatten)]
    embedding: EmbeddingFields,
    input: Option<Texts>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Texts {
    One(String),
    Many(Vec<String>),
}

#[derive(Serialize, ToSchema)]
pub struct OllamaEmbeddingsRequest {
    #[serde(flatten)]
    embedding: EmbeddingFields,
    prompt: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct OllamaShowRequest {
    model: ModelName,
    /// The older spelling of `model`.
    name: Option<String>,
}
