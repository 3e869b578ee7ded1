//! Finds the messages and the tools in a rendered chat, by searching for their text in order.

use std::ops::Range;

use serde_json::Value;

use super::content::texts;
use super::control_marks::MARKS;
use crate::parts::Part;
use crate::prompt::{Chat, Rendered};

/// How much template text may separate two strings of one message or of the tools.
const MAX_GAP: usize = 512;
/// Searches that find nothing read the whole text, so only this many are made.
const MAX_MISSES: usize = 64;

/// The bytes of each message and of the tools. Messages are listed first, so that they win where a
/// template puts one among the tools.
pub fn parts(rendered: &Rendered, chat: &Chat) -> Vec<(Range<usize>, Part)> {
    let mut search = Search {
        rendered,
        skip: 0..0,
        misses: 0,
    };
    let mut tool_strings = Vec::new();
    for tool in &chat.tools {
        push_strings(tool.get("function").unwrap_or(tool), &mut tool_strings);
    }
    let tools = search.span(&tool_strings, 0);
    search.skip = tools.clone().unwrap_or_default();

    let mut parts = Vec::new();
    let mut from = 0;
    for (index, message) in chat.messages.iter().enumerate() {
        let mut strings = Vec::new();
        push_strings(&message["reasoning_content"], &mut strings);
        let content = &message["content"];
        let content = content.as_str().or(content[1]["text"].as_str());
        // Templates drop the reasoning of earlier turns, so the two halves are sought separately.
        for half in content.unwrap_or_default().splitn(2, "</think>") {
            strings.extend(texts(half).flat_map(|text| text.split(MARKS)));
        }
        for call in message["tool_calls"].as_array().into_iter().flatten() {
            push_strings(call.get("function").unwrap_or(call), &mut strings);
        }
        if let Some(span) = search.span(&strings, from) {
            from = span.end;
            parts.push((span, Part::Message(index)));
        }
    }
    parts.extend(tools.map(|span| (span, Part::Tools)));
    parts
}

fn push_strings<'a>(value: &'a Value, strings: &mut Vec<&'a str>) {
    match value {
        Value::String(text) => strings.push(text),
        Value::Array(items) => {
            for item in items {
                push_strings(item, strings);
            }
        }
        Value::Object(fields) => {
            for field in fields.values() {
                push_strings(field, strings);
            }
        }
        _ => {}
    }
}

struct Search<'a> {
    rendered: &'a Rendered,
    /// The tools' text, in which messages are not looked for.
    skip: Range<usize>,
    misses: usize,
}

impl Search<'_> {
    /// The bytes from the first of `strings` that is found to the last one that follows it closely.
    fn span(&mut self, strings: &[&str], from: usize) -> Option<Range<usize>> {
        let mut span: Option<Range<usize>> = None;
        for string in strings
            .iter()
            .map(|string| string.trim())
            .filter(|string| !string.is_empty())
        {
            if let Some(span) = &mut span {
                let limit = span.end + 2 * string.len() + MAX_GAP;
                span.end = self
                    .find(string, span.end..limit)
                    .map_or(span.end, |found| found.end);
            } else {
                let reach = if self.misses < MAX_MISSES {
                    usize::MAX
                } else {
                    from + string.len() + MAX_GAP
                };
                span = self.find(string, from..reach);
                self.misses += usize::from(span.is_none());
            }
        }
        span
    }

    /// Looks for the string as it is, then as JSON spells it.
    fn find(&self, string: &str, within: Range<usize>) -> Option<Range<usize>> {
        self.find_exact(string, within.clone()).or_else(|| {
            let quoted = Value::from(string).to_string();
            let escaped = &quoted[1..quoted.len() - 1];
            if escaped == string {
                None
            } else {
                self.find_exact(escaped, within)
            }
        })
    }

    fn find_exact(&self, string: &str, within: Range<usize>) -> Option<Range<usize>> {
        let text = &self.rendered.text;
        let cuts_word = |at: usize| {
            let is_letter = |c: char| c.is_ascii_alphabetic();
            text[..at].ends_with(is_letter) && text[at..].starts_with(is_letter)
        };
        let haystack = &text[within.start..text.floor_char_boundary(within.end)];
        let starts = haystack
            .match_indices(string)
            .map(|(offset, _)| within.start + offset);
        starts
            .map(|start| start..start + string.len())
            .find(|found| {
                !(cuts_word(found.start)
                    || cuts_word(found.end)
                    || self.skip.contains(&found.start)
                    || self.rendered.template_wrote(found.clone()))
            })
    }
}
