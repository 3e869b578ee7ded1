//! Why a schema cannot be turned into a grammar.

/// Each message is a clause, which the gateway puts after the name of the field at fault.
#[derive(Debug, thiserror::Error)]
pub enum GrammarError {
    #[error("it has more than {limit} parts")]
    TooManyObjects { limit: usize },
    #[error("an object has more than {limit} `properties`")]
    TooManyProperties { limit: usize },
    #[error("`{0}` cannot be enforced on a string in this model's XML calls")]
    XmlStringKeyword(String),
    #[error("`{0}` cannot be enforced on the parameters of this model's XML calls")]
    XmlParametersKeyword(String),
    #[error("`{0}` cannot be enforced in this model's calls, which are not JSON")]
    LiteralKeyword(String),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

impl GrammarError {
    /// Whether the fault is known to be in a tool's schema, even if the request has another schema
    /// too.
    pub fn is_about_tools(&self) -> bool {
        matches!(
            self,
            Self::XmlStringKeyword(_) | Self::XmlParametersKeyword(_) | Self::LiteralKeyword(_)
        )
    }
}
