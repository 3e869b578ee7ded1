//! Why a schema cannot be turned into a grammar.

/// Each message is a clause, which the gateway puts after the name of the field at fault.
#[derive(Debug, thiserror::Error)]
pub enum GrammarError {
    #[error("it has more than {limit} parts")]
    TooManyObjects { limit: usize },
    #[error("an object has more than {limit} `properties`")]
    TooManyProperties { limit: usize },
    #[error("{gap}")]
    InContent { gap: Gap },
    #[error("in the strict tool `{tool}`, {gap}")]
    InTool { tool: String, gap: Gap },
}

impl GrammarError {
    /// Whether the fault is known to be in a tool's schema, even if the request has another schema
    /// too.
    pub fn is_about_tools(&self) -> bool {
        matches!(self, Self::InTool { .. })
    }
}

/// A keyword that a grammar leaves out.
#[derive(Debug, thiserror::Error)]
#[error("`{keyword}` at {path:.200} {why:.200}")]
pub struct Gap {
    pub keyword: String,
    /// As a `$ref` would spell it.
    pub path: String,
    pub why: String,
}
