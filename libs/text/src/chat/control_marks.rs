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

use crate::Tokenizer;

const OPEN: char = '\u{fdd0}';
const CLOSE: char = '\u{fdd1}';
/// Precedes the first piece of a token that the template assembles.
const ASSEMBLED: char = '\u{fdd2}';
/// Followed by a digit, stands for that entry of `MARKS`.
const ESCAPE: char = '\u{fdd3}';
const MARKS: [char; 4] = [OPEN, CLOSE, ASSEMBLED, ESCAPE];

pub fn escape(text: &str) -> Cow<'_, str> {
    if !MARKS.iter().any(|&mark| text.contains(mark)) {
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
