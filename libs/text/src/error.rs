//! What can go wrong with a vocabulary or a chat template. Each message ends with what to do.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the pre-tokenizer {0:?} is not supported; convert the model from its safetensors \
         release, whose tokenizer.json describes it"
    )]
    UnknownPreTokenizer(String),
    #[error("the vocabulary cannot be used: {0}; convert the model again from another copy")]
    Vocabulary(String),
    #[error(
        "the text cannot be tokenized: {0}; remove the characters that the model's vocabulary \
         lacks"
    )]
    Encode(String),
    #[error("the chat template does not compile: {0}; supply a corrected template")]
    TemplateSyntax(String),
    #[error(
        "the file {0}; give the model's chat_template.jinja, or a JSON file that holds a template"
    )]
    TemplateFile(String),
    /// The template called `raise_exception`, with this message.
    #[error("the chat template refused the request: {0}; change the messages to suit it")]
    TemplateRefused(String),
    #[error("{0}; leave the tools out, or serve the model with a -chat-template that has them")]
    NoTools(&'static str),
    #[error(
        "the chat template changes the last message, so it cannot be continued; end with a user's \
         message"
    )]
    CannotContinue,
    #[error(
        "the chat template does not write each image once; put them in the last turn, or serve the \
         model with another -chat-template"
    )]
    ImagesLost,
    #[error(
        "the chat template ran for too long; send fewer messages, or check the template's loops"
    )]
    TemplateTooSlow,
    #[error(
        "the chat template failed: {0}; check that the messages and tools have the fields that it \
         reads"
    )]
    TemplateFailed(String),
}

impl Error {
    pub(crate) fn vocabulary(cause: impl ToString) -> Self {
        Self::Vocabulary(cause.to_string())
    }

    pub(crate) fn encode(cause: impl ToString) -> Self {
        Self::Encode(cause.to_string())
    }
}
