//! Decides for how many tokens a reply may reason.

use jitllm_proto::worker::ReasoningBudget;
use jitllm_text::EncodeOptions;

use crate::model::info::ModelInfo;
use crate::model::tokenize::ChatLayout;
use crate::request::Conversation;

/// For each effort: the most tokens, and the most of the reply's tokens in per cent, which leaves
/// room for an answer. Any other effort has no budget.
const EFFORTS: [(&str, u32, u64); 5] = [
    ("none", 0, 0),
    ("minimal", 256, 10),
    ("low", 1024, 25),
    ("medium", 4096, 50),
    ("high", 16384, 80),
];

fn tokens_for(effort: &str, max_tokens: u32) -> Option<u32> {
    let (_, most, share) = EFFORTS.into_iter().find(|(name, ..)| *name == effort)?;
    Some(most.min((u64::from(max_tokens) * share / 100) as u32))
}

/// `None` if the reply cannot reason, or may do so without limit.
pub fn reasoning_budget(
    model: &ModelInfo,
    conversation: &Conversation,
    chat: &ChatLayout,
    max_tokens: u32,
) -> Option<ReasoningBudget> {
    let by_effort = || tokens_for(chat.unread_effort.as_deref()?, max_tokens);
    let tokens = conversation.reasoning_budget.or_else(by_effort)?;
    let end = chat.thinking.end(chat.call_format.is_some())?;
    let options = EncodeOptions {
        add_bos: false,
        parse_control: true,
    };
    Some(ReasoningBudget {
        tokens,
        openings: end.openings,
        end_marker: end.marker.into(),
        closing: model.tokenizer.encode(&end.closing, options).ok()?,
    })
}
