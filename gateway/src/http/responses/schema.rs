//! Describes the Responses API's request body for `/openapi.json`.

#![expect(dead_code, reason = "these types only describe bodies")]

use serde::Serialize;
use utoipa::ToSchema;

use crate::http::common::schema::{
    Content, FormatType, FunctionDefinition, FunctionType, SamplingFields, Stop, TemplateFields,
    TextContent, ToolMode, ToolName,
};

#[derive(Serialize, ToSchema)]
pub struct ResponseRequest {
    #[serde(flatten)]
    sampling: SamplingFields,
    #[serde(flatten)]
    template: TemplateFields,
    input: ResponseInput,
    instructions: Option<String>,
    /// -1 is no limit.
    #[schema(minimum = -1)]
    max_output_tokens: Option<isize>,
    stop: Option<Stop>,
    tools: Option<Vec<ToolOrNamespace>>,
    tool_choice: Option<ResponseToolChoice>,
    text: Option<TextOptions>,
    /// Nothing is stored, so `true` only adds a warning.
    store: Option<bool>,
    /// Asking for `message.output_text.logprobs` is refused.
    include: Option<Vec<String>>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum ResponseInput {
    Text(String),
    Items(Vec<InputItem>),
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum InputItem {
    Message {
        r#type: Option<InputMessageType>,
        role: InputRole,
        content: Content,
    },
    Other(TypedInputItem),
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum TypedInputItem {
    FunctionCall {
        call_id: Option<String>,
        name: String,
        namespace: Option<String>,
        arguments: Option<String>,
    },
    FunctionCallOutput {
        call_id: String,
        output: Option<Content>,
    },
    Reasoning {
        content: Option<TextContent>,
        summary: Option<TextContent>,
    },
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum InputMessageType {
    Message,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum InputRole {
    User,
    Assistant,
    System,
    Developer,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum ToolOrNamespace {
    Tool(ResponseTool),
    Namespace {
        r#type: NamespaceType,
        name: ToolName,
        description: Option<String>,
        tools: Vec<ResponseTool>,
    },
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum NamespaceType {
    Namespace,
}

#[derive(Serialize, ToSchema)]
struct ResponseTool {
    r#type: FunctionType,
    #[serde(flatten)]
    function: FunctionDefinition,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum ResponseToolChoice {
    Mode(ToolMode),
    Function {
        r#type: FunctionType,
        name: ToolName,
    },
}

#[derive(Serialize, ToSchema)]
struct TextOptions {
    format: Option<TextFormat>,
}

#[derive(Serialize, ToSchema)]
struct TextFormat {
    r#type: FormatType,
    #[schema(value_type = Option<Object>)]
    schema: Option<()>,
}
