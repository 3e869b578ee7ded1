//! Tells from a prompt how its reply sets reasoning apart from the answer.

use super::format::CallFormat;
use super::markers::{THINKING_MARKERS, granite};

/// Whether a reply starts with reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thinking {
    /// The template knows no reasoning, or has closed it.
    Off,
    /// The model may open it, with these markers.
    May([&'static str; 2]),
    /// The prompt has opened it.
    Open([&'static str; 2]),
    /// Granite 3.3 may open it with `<think>`, and then puts its answer in `<response>`. If the
    /// prompt has not asked for that, a `<response>` without reasoning is part of the answer.
    ThenResponse { is_asked: bool },
    /// The reply is a series of Harmony's messages, each with a header that names its channel.
    Channels,
    /// The prompt ends within Harmony's final message.
    FinalChannel,
}

impl Thinking {
    /// `continues` says that the prompt ends within a message.
    pub(crate) fn after(
        prompt: &str,
        continues: bool,
        template_source: &str,
        format: Option<CallFormat>,
    ) -> Self {
        if format == Some(CallFormat::Harmony) {
            return if continues {
                Self::FinalChannel
            } else {
                Self::Channels
            };
        }
        let wrapper = [granite::RESPONSE, granite::RESPONSE_END].concat();
        if template_source.contains(&wrapper) && !continues {
            let is_asked = prompt.contains(&wrapper);
            return Self::ThenResponse { is_asked };
        }
        let prompt = prompt.trim_end();
        match THINKING_MARKERS
            .into_iter()
            .find(|[open, close]| template_source.contains(open) || template_source.contains(close))
        {
            Some(markers) if prompt.ends_with(markers[0]) => Self::Open(markers),
            Some(markers) if !prompt.ends_with(markers[1]) => Self::May(markers),
            _ => Self::Off,
        }
    }
}
