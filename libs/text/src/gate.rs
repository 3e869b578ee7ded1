//! Renders fixed conversations at fixed times, to see whether a template's prompts stay the same.

use std::fmt;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::{Chat, ChatTemplate, Tokenizer};

/// Lock files hold the tokens of these conversations, so changing one needs a new version of the
/// lock.
fn conversations() -> [(&'static str, Vec<Value>, Vec<Value>); 4] {
    let turn = |role: &str, content: &str| json!({"role": role, "content": content});
    let system = turn("system", "You are a careful assistant.");
    let user = turn("user", "What is the weather in Lima?");
    let parameters = json!({
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Its name"}},
        "required": ["city"],
    });
    let tools = vec![json!({
        "type": "function",
        "function": {"name": "weather", "description": "Looks it up", "parameters": parameters},
    })];
    let call = json!({
        "id": "call00001",
        "type": "function",
        "function": {"name": "weather", "arguments": {"city": "Lima"}},
    });
    let calling = json!({"role": "assistant", "content": "", "tool_calls": [call]});
    let result = json!({"role": "tool", "content": "Fog", "tool_call_id": "call00001"});
    [
        ("one turn", vec![user.clone()], Vec::new()),
        (
            "system and history",
            vec![
                system.clone(),
                user.clone(),
                turn("assistant", "Mild."),
                turn("user", "And in Oslo?"),
            ],
            Vec::new(),
        ),
        ("tools", vec![user.clone()], tools.clone()),
        ("tool result", vec![system, user, calling, result], tools),
    ]
}

/// Each conversation's tokens, or why the template refuses it.
pub fn render_all(
    template: &ChatTemplate,
    tokenizer: &Tokenizer,
    later_by: SignedDuration,
) -> Vec<(&'static str, Result<Vec<u32>, String>)> {
    // Thursday 15 January 2026, 09:20:30.
    let now = (Timestamp::constant(1_768_468_830, 0) + later_by)
        .to_zoned_datetime(jiff::tz::TimeZone::UTC);
    let render = |(name, messages, tools)| {
        let chat = Chat {
            messages,
            tools,
            add_generation_prompt: true,
            variables: Default::default(),
            now: now.clone(),
        };
        let tokens = template
            .prompt(chat, false)
            .and_then(|(rendered, _)| tokenizer.encode_chat(&rendered));
        (
            name,
            tokens
                .map(|prompt| prompt.tokens)
                .map_err(|error| error.to_string()),
        )
    };
    conversations().into_iter().map(render).collect()
}

/// The first token at which two prompts differ.
pub struct Difference {
    pub token: usize,
    /// The text of each around that point.
    pub texts: [String; 2],
}

impl Difference {
    pub fn between(a: &[u32], b: &[u32], tokenizer: &Tokenizer) -> Option<Self> {
        let token = a.iter().zip(b).take_while(|(a, b)| a == b).count();
        let around = |ids: &[u32]| {
            tokenizer.detokenize(
                &ids[token.saturating_sub(12)..ids.len().min(token + 16)],
                true,
                |_| {},
            )
        };
        (a != b).then(|| Self {
            token,
            texts: [around(a), around(b)],
        })
    }
}

/// A prompt that changes with the clock.
pub struct Drift {
    pub period: &'static str,
    pub conversation: &'static str,
    pub difference: Difference,
}

impl Drift {
    /// A prompt that changes once a day or less often costs too few cache misses to matter.
    pub fn breaks_the_cache(&self) -> bool {
        ["second", "minute", "hour"].contains(&self.period)
    }
}

impl fmt::Display for Drift {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let period = self.period;
        let token = self.difference.token;
        let [now, later] = &self.difference.texts;
        write!(
            f,
            "the chat template's prompt changes every {period} at token {token} ({now:?}, then \
             {later:?}), and no later token is reused across that"
        )
    }
}

/// Finds the shortest period after which the template renders a different prompt, if there is one.
pub fn drift(template: &ChatTemplate, tokenizer: &Tokenizer) -> Option<Drift> {
    let first = render_all(template, tokenizer, SignedDuration::ZERO);
    let periods = [
        ("second", 1),
        ("minute", 60),
        ("hour", 3600),
        ("half day", 43_200),
        ("day", 86_400),
        ("month", 31 * 86_400),
        ("year", 365 * 86_400),
    ];
    for (period, seconds) in periods {
        let second = render_all(template, tokenizer, SignedDuration::from_secs(seconds));
        for ((conversation, now), (_, later)) in first.iter().zip(&second) {
            if let Ok(now) = now
                && let Ok(later) = later
                && let Some(difference) = Difference::between(now, later, tokenizer)
            {
                return Some(Drift {
                    period,
                    conversation,
                    difference,
                });
            }
        }
    }
    None
}
