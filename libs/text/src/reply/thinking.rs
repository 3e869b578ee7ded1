//! Tells from a prompt how its reply sets reasoning apart from the answer.

use super::format::CallFormat;
use super::markers::harmony::{CHANNEL, END, MESSAGE, START};
use super::markers::{THINKING_MARKERS, gemma, granite};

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

/// How to tell that a reply is reasoning, and how to make it stop.
pub struct ReasoningEnd {
    /// A reply reasons if it starts with one of these, after any white space.
    pub openings: Vec<String>,
    pub marker: &'static str,
    /// The marker, with what the model writes around it.
    pub closing: String,
}

impl Thinking {
    /// `None` if the reply cannot reason.
    pub fn end(self, may_call: bool) -> Option<ReasoningEnd> {
        let [open, marker] = match self {
            Self::Off | Self::FinalChannel => return None,
            Self::Open([_, close]) => ["", close],
            Self::May(markers) => markers,
            Self::ThenResponse { .. } => THINKING_MARKERS[0],
            Self::Channels => {
                let answer = if may_call { "" } else { "final" };
                return Some(ReasoningEnd {
                    openings: vec![format!("{CHANNEL}analysis{MESSAGE}")],
                    marker: END,
                    closing: format!("{END}{START}assistant{CHANNEL}{answer}"),
                });
            }
        };
        let has_own_line = marker == THINKING_MARKERS[0][1];
        Some(ReasoningEnd {
            openings: vec![open.into(), [gemma::MODEL_TURN, open].concat()],
            marker,
            closing: match has_own_line {
                true => format!("\n{marker}"),
                false => marker.into(),
            },
        })
    }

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
