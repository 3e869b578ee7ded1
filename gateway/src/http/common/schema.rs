//! Describes for `/openapi.json` the fields that several APIs share.
//!
//! Bodies are parsed field by field, so that every error names its field. These types only describe
//! them, and the tests in `http/openapi` tie them to the parsers.

#![expect(dead_code, reason = "these types only describe bodies")]

use jitllm_api::ModelName;
use serde::Serialize;
use utoipa::openapi::RefOr;
use utoipa::openapi::schema::{self, ArrayBuilder, ObjectBuilder, OneOfBuilder, Type};
use utoipa::{PartialSchema, ToSchema};

use super::options::{MAX_LOGIT_BIAS, MAX_STOPS};

#[derive(Serialize, ToSchema)]
#[schema(as = Sampling)]
pub struct SamplingFields {
    model: ModelName,
    stream: Option<bool>,
    #[serde(flatten)]
    sampler: SamplerFields,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Sampler)]
pub struct SamplerFields {
    #[schema(minimum = 0, maximum = 100)]
    temperature: Option<f64>,
    #[schema(minimum = 0, maximum = 1)]
    top_p: Option<f64>,
    #[schema(minimum = -1)]
    top_k: Option<isize>,
    #[schema(minimum = 0, maximum = 1)]
    min_p: Option<f64>,
    /// -1 is a random one.
    seed: Option<isize>,
    #[schema(minimum = -2, maximum = 2)]
    presence_penalty: Option<f64>,
    #[schema(minimum = -2, maximum = 2)]
    frequency_penalty: Option<f64>,
    #[schema(minimum = 0.01, maximum = 100)]
    repetition_penalty: Option<f64>,
    /// llama.cpp's name for `repetition_penalty`.
    #[schema(minimum = 0, maximum = 100)]
    repeat_penalty: Option<f64>,
    #[schema(minimum = -1)]
    repeat_last_n: Option<isize>,
    #[schema(schema_with = logit_bias_schema)]
    logit_bias: Option<()>,
    ignore_eos: Option<bool>,
    priority: Option<i32>,
}

fn logit_bias_schema() -> schema::Object {
    let token_id = ObjectBuilder::new()
        .schema_type(Type::String)
        .pattern(Some("^[0-9]+$"));
    let bias = ObjectBuilder::new()
        .schema_type(Type::Number)
        .minimum(Some(-MAX_LOGIT_BIAS))
        .maximum(Some(MAX_LOGIT_BIAS));
    ObjectBuilder::new()
        .property_names(Some(token_id))
        .additional_properties(Some(bias))
        .build()
}

/// The derive cannot limit the length of an array inside an enum, so this schema is built.
#[derive(Serialize)]
pub struct Stop;

impl ToSchema for Stop {}

impl PartialSchema for Stop {
    fn schema() -> RefOr<schema::Schema> {
        let text = || ObjectBuilder::new().schema_type(Type::String);
        let list = ArrayBuilder::new().items(text()).max_items(Some(MAX_STOPS));
        OneOfBuilder::new().item(text()).item(list).into()
    }
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[schema(as = Text)]
pub enum TextContent {
    Whole(String),
    Parts(Vec<TextPart>),
}

/// Only users' turns and tools' results may hold images.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum Content {
    Whole(String),
    Parts(Vec<ContentPart>),
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum ContentPart {
    Text(TextPart),
    Image(ImagePart),
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ImagePart {
    ImageUrl { image_url: ImageUrl },
    InputImage { image_url: String },
    Image { source: ImageSource },
}

#[derive(Serialize, ToSchema)]
pub struct ImageUrl {
    /// A `data:` URL in base64, or one on a host that `-allow-image-host` names.
    url: String,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ImageSource {
    Base64 { data: String },
    Url { url: String },
}

#[derive(Serialize, ToSchema)]
pub struct TextPart {
    r#type: Option<TextPartType>,
    text: String,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum TextPartType {
    Text,
    InputText,
    OutputText,
    ReasoningText,
    SummaryText,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Templating)]
pub struct TemplateFields {
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<()>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    parallel_tool_calls: Option<bool>,
    reasoning_effort: Option<String>,
    #[schema(minimum = -1)]
    thinking_token_budget: Option<isize>,
    reasoning: Option<Reasoning>,
}

#[derive(Serialize, ToSchema)]
struct Reasoning {
    effort: Option<String>,
    #[schema(minimum = -1)]
    max_tokens: Option<isize>,
}

#[derive(Serialize, ToSchema)]
#[schema(pattern = "^[A-Za-z0-9_.-]{1,128}$")]
pub struct ToolName(String);

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FunctionType {
    Function,
}

#[derive(Serialize, ToSchema)]
pub struct FunctionDefinition {
    name: ToolName,
    description: Option<String>,
    #[schema(value_type = Option<Object>)]
    parameters: Option<()>,
    strict: Option<bool>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ToolMode {
    Auto,
    None,
    Required,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FormatType {
    Text,
    JsonObject,
    JsonSchema,
}

/// Where the request's time went.
#[derive(Default, Serialize, ToSchema)]
#[schema(as = Timings)]
pub struct TimingsSchema {
    request_id: String,
    #[schema(format = DateTime)]
    received_at: String,
    upload_ms: f64,
    load_ms: f64,
    tokenize_ms: f64,
    queued_ms: f64,
    image_ms: f64,
    prefill_ms: f64,
    decode_ms: f64,
    ttft_ms: f64,
    total_ms: f64,
    queue_depth_on_entry: usize,
    waiting_on_entry: usize,
    image_tokens: usize,
    restored_tokens: usize,
    #[schema(value_type = Option<Object>)]
    prefix_cache: Option<()>,
    decode_tokens_per_second: f64,
    #[serde(rename = "device_blocks")]
    device_layers: usize,
    #[serde(rename = "host_blocks")]
    host_layers: usize,
    #[serde(rename = "host_expert_blocks")]
    host_expert_layers: usize,
    bytes_per_token: u64,
    paging_ms: f64,
    client_stall_ms: f64,
    preemptions: u32,
    drafted_tokens: usize,
    accepted_tokens: usize,
    worker_restarts: u32,
    worker: Option<String>,
    prefill_worker: Option<String>,
    handover_ms: f64,
    revision: Option<String>,
    template_hash: Option<String>,
    warnings: Option<Vec<String>>,
}
