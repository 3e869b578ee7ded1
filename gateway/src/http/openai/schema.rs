//! Describes OpenAI's request bodies for `/openapi.json`.

#![expect(dead_code, reason = "these types only describe bodies")]

use jitllm_api::ModelName;
use serde::Serialize;
use utoipa::ToSchema;

use crate::http::common::schema::{
    Content, FormatType, FunctionDefinition, FunctionType, SamplingFields, Stop, TemplateFields,
    ToolMode, ToolName,
};

#[derive(Serialize, ToSchema)]
pub struct CompletionRequest {
    #[serde(flatten)]
    sampling: SamplingFields,
    #[serde(flatten)]
    choices: ChoiceFields,
    prompt: RawPrompts,
    /// The model fills in the text between the prompt and this.
    suffix: Option<String>,
    echo: Option<bool>,
    #[schema(maximum = 20)]
    logprobs: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub struct ChatRequest {
    #[serde(flatten)]
    sampling: SamplingFields,
    #[serde(flatten)]
    choices: ChoiceFields,
    #[serde(flatten)]
    chat: ChatFields,
    logprobs: Option<bool>,
    #[schema(maximum = 20)]
    top_logprobs: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub struct EmbeddingRequest {
    model: ModelName,
    /// Text, token ids, or up to 2,048 of either
    input: RawPrompts,
    encoding_format: Option<EncodingFormat>,
    #[schema(minimum = 1)]
    dimensions: Option<usize>,
    /// Cuts a text that is longer than the context.
    truncate: Option<bool>,
    /// Cuts each text to so many tokens, or with -1 to the context.
    #[schema(minimum = -1)]
    truncate_prompt_tokens: Option<isize>,
    priority: Option<i32>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum EncodingFormat {
    Float,
    Base64,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum RawPrompts {
    Text(String),
    Tokens(Vec<usize>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<usize>>),
}

#[derive(Serialize, ToSchema)]
#[schema(as = Choices)]
struct ChoiceFields {
    /// -1 is no limit.
    #[schema(minimum = -1)]
    max_tokens: Option<isize>,
    #[schema(minimum = -1)]
    max_completion_tokens: Option<isize>,
    /// llama.cpp's name for `max_tokens`.
    #[schema(minimum = -1)]
    n_predict: Option<isize>,
    #[schema(minimum = 1, maximum = 128)]
    n: Option<usize>,
    /// Accepted only up to `n`, where it changes nothing.
    #[schema(minimum = 1)]
    best_of: Option<usize>,
    stop: Option<Stop>,
    stream_options: Option<StreamOptions>,
    return_token_ids: Option<bool>,
    response_format: Option<ResponseFormat>,
}

#[derive(Serialize, ToSchema)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct ResponseFormat {
    r#type: FormatType,
    json_schema: Option<NamedSchema>,
}

#[derive(Serialize, ToSchema)]
struct NamedSchema {
    name: Option<String>,
    #[schema(value_type = Object)]
    schema: (),
    strict: Option<bool>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Chat)]
pub struct ChatFields {
    #[serde(flatten)]
    template: TemplateFields,
    #[schema(min_items = 1)]
    messages: Vec<ChatMessage>,
    tools: Option<Vec<ChatTool>>,
    tool_choice: Option<ChatToolChoice>,
}

#[derive(Serialize, ToSchema)]
pub struct ChatMessage {
    role: ChatRole,
    content: Option<Content>,
    reasoning_content: Option<String>,
    refusal: Option<String>,
    tool_calls: Option<Vec<ToolCall>>,
    tool_call_id: Option<String>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum ChatRole {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

#[derive(Serialize, ToSchema)]
pub struct ToolCall {
    id: Option<String>,
    r#type: Option<FunctionType>,
    function: FunctionCall,
}

#[derive(Serialize, ToSchema)]
struct FunctionCall {
    name: String,
    arguments: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct ChatTool {
    r#type: FunctionType,
    function: FunctionDefinition,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub enum ChatToolChoice {
    Mode(ToolMode),
    Function {
        r#type: FunctionType,
        function: FunctionName,
    },
}

#[derive(Serialize, ToSchema)]
pub struct FunctionName {
    name: ToolName,
}
