//! Describes Anthropic's request bodies for `/openapi.json`.

#![expect(dead_code, reason = "these types only describe bodies")]

use jitllm_api::ModelName;
use serde::Serialize;
use utoipa::ToSchema;

use crate::http::common::schema::{
    Content, ImageSource, SamplingFields, Stop, TemplateFields, TextContent, ToolName,
};

#[derive(Serialize, ToSchema)]
pub struct MessageRequest {
    #[serde(flatten)]
    sampling: SamplingFields,
    #[serde(flatten)]
    prompt: CountRequest,
    /// 0 only fills the cache, and -1 is no limit.
    #[schema(minimum = -1)]
    max_tokens: isize,
    stop_sequences: Option<Stop>,
    output_config: Option<OutputConfig>,
    /// The older spelling of `output_config.format`.
    output_format: Option<OutputFormat>,
}

#[derive(Serialize, ToSchema)]
pub struct CountRequest {
    #[serde(flatten)]
    template: TemplateFields,
    model: ModelName,
    system: Option<TextContent>,
    #[schema(min_items = 1)]
    messages: Vec<InputMessage>,
    tools: Option<Vec<MessageTool>>,
    tool_choice: Option<MessageToolChoice>,
    thinking: Option<ThinkingOptions>,
}

#[derive(Serialize, ToSchema)]
struct InputMessage {
    role: MessageRole,
    content: MessageContent,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum MessageRole {
    User,
    Assistant,
    System,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum MessageContent {
    Text(String),
    Blocks(Vec<MessageBlock>),
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schema(as = Block)]
pub enum MessageBlock {
    Text {
        text: String,
    },
    Image {
        source: ImageSource,
    },
    Thinking {
        thinking: Option<String>,
    },
    ToolUse {
        id: Option<String>,
        name: String,
        #[schema(value_type = Option<Object>)]
        input: Option<()>,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<Content>,
        is_error: Option<bool>,
    },
}

#[derive(Serialize, ToSchema)]
struct MessageTool {
    name: ToolName,
    description: Option<String>,
    #[schema(value_type = Option<Object>)]
    input_schema: Option<()>,
    strict: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct MessageToolChoice {
    r#type: MessageToolMode,
    name: Option<ToolName>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum MessageToolMode {
    Auto,
    Any,
    Tool,
    None,
}

#[derive(Serialize, ToSchema)]
struct ThinkingOptions {
    r#type: ThinkingType,
    /// The reasoning is closed after this many tokens.
    budget_tokens: Option<usize>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum ThinkingType {
    Enabled,
    Adaptive,
    Disabled,
}

#[derive(Serialize, ToSchema)]
struct OutputConfig {
    format: Option<OutputFormat>,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum OutputFormat {
    JsonSchema {
        #[schema(value_type = Object)]
        schema: (),
    },
}
