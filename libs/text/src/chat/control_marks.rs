//! Tells the control tokens that a template wrote from client text that spells the same.
//!
//! Before a template is compiled, each control token in its source is wrapped in marks, and only
//! marked tokens in the output become control tokens. The client's strings stay unmarked, so they
//! trim, split and compare as they do in transformers, and no way of cutting or joining them can
//! make a control token. The marks are Unicode noncharacters, and are escaped wherever else they
//! occur.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;

use serde_json::{Map, Value};

use crate::Tokenizer;
use crate::prompt::Chat;
use crate::reply::THINKING_MARKERS;

const OPEN: char = '\u{fdd0}';
const CLOSE: char = '\u{fdd1}';
/// Precedes the first piece of a token that the template assembles.
const ASSEMBLED: char = '\u{fdd2}';
/// Followed by a digit, stands for that entry of `MARKS`.
const ESCAPE: char = '\u{fdd3}';
/// Stands on both sides of an image's number.
pub const IMAGE: char = '\u{fdd6}';
pub const MARKS: [char; 5] = [OPEN, CLOSE, ASSEMBLED, ESCAPE, IMAGE];

pub fn has_marks(text: &str) -> bool {
    MARKS.iter().any(|&mark| text.contains(mark))
}

pub fn escape(text: &str) -> Cow<'_, str> {
    if !has_marks(text) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match MARKS
            .iter()
            .zip('0'..)
            .find(|(mark, _)| **mark == character)
        {
            Some((_, digit)) => escaped.extend([ESCAPE, digit]),
            None => escaped.push(character),
        }
    }
    escaped.into()
}

/// All client data passes through here before it reaches a template.
pub fn escape_chat(chat: &mut Chat) {
    chat.messages
        .iter_mut()
        .chain(&mut chat.tools)
        .for_each(escape_value);
    escape_fields(&mut chat.variables);
}

fn escape_value(value: &mut Value) {
    match value {
        Value::String(text) if has_marks(text) => *text = escape(text).into_owned(),
        Value::Array(items) => items.iter_mut().for_each(escape_value),
        Value::Object(fields) => escape_fields(fields),
        _ => {}
    }
}

fn escape_fields(fields: &mut Map<String, Value>) {
    fields.values_mut().for_each(escape_value);
    if fields.keys().any(|key| has_marks(key)) {
        let escape_key = |(key, value): (String, _)| (escape(&key).into_owned(), value);
        *fields = std::mem::take(fields).into_iter().map(escape_key).collect();
    }
}

/// Marks a token that the server writes into an escaped chat, in the template's stead.
pub fn marked(token: &str) -> String {
    format!("{OPEN}{token}{CLOSE}")
}

/// The plain text of a marked token that opens or closes reasoning. Templates search earlier
/// replies for those, to drop their reasoning, and a client's text has no marks.
pub fn reasoning_marker(marked: &str) -> Option<&str> {
    let token = marked.strip_prefix(OPEN)?.strip_suffix(CLOSE)?;
    let mut markers = THINKING_MARKERS.as_flattened().iter();
    markers
        .any(|marker| marker.starts_with(token))
        .then_some(token)
}

/// Marks each control token in a template's source, and each start of an `assembled` one.
pub fn mark(source: &str, tokenizer: &Tokenizer, assembled: &BTreeSet<String>) -> String {
    let mut marked = String::with_capacity(source.len());
    let mut copied = 0;
    for control in tokenizer.find_controls(source) {
        mark_beginnings(&source[copied..control.start], assembled, &mut marked);
        marked.push(OPEN);
        marked.push_str(&source[control.clone()]);
        marked.push(CLOSE);
        copied = control.end;
    }
    mark_beginnings(&source[copied..], assembled, &mut marked);
    marked
}

fn mark_beginnings(source: &str, assembled: &BTreeSet<String>, marked: &mut String) {
    for (offset, character) in source.char_indices() {
        let rest = &source[offset..];
        // In the source, the first piece of a token ends at a closing quote, a tag, a format field
        // or an escape.
        let begins = |token: &String| {
            let shared: usize = rest
                .chars()
                .zip(token.chars())
                .map_while(|(a, b)| (a == b).then_some(a.len_utf8()))
                .sum();
            shared > 0 && rest[shared..].starts_with(['\'', '"', '{', '%', '\\'])
        };
        marked.extend(assembled.iter().any(begins).then_some(ASSEMBLED));
        marked.push(character);
    }
}

/// The text without marks, and where the template wrote control tokens in it.
pub fn unmark(marked: &str, assembled: &BTreeSet<String>) -> (String, Vec<Range<usize>>) {
    let mut text = String::with_capacity(marked.len());
    let mut controls = Vec::new();
    let mut opened = None;
    let mut characters = marked.chars();
    while let Some(character) = characters.next() {
        match character {
            OPEN => opened = Some(text.len()),
            CLOSE => controls.extend(opened.take().map(|start| start..text.len())),
            ASSEMBLED => {
                let tokens = assembled
                    .iter()
                    .filter(|token| characters.as_str().starts_with(*token));
                controls.extend(
                    tokens
                        .map(String::len)
                        .max()
                        .map(|length| text.len()..text.len() + length),
                );
            }
            ESCAPE => {
                let digit = characters.next().and_then(|digit| digit.to_digit(10));
                text.extend(digit.and_then(|digit| MARKS.get(digit as usize)));
            }
            _ => text.push(character),
        }
    }
    (text, controls)
}
