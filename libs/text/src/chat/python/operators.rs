//! Rewrites the operators in a template's source that minijinja has no way to override.
//!
//! `a % b` becomes a filter, so that it can format strings. The operands of `~` get the filter
//! `string`, so that floats print as in Python. A reasoning marker before `in` loses its marks.

use std::collections::BTreeSet;
use std::ops::Range;

use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use crate::chat::control_marks;

pub const PERCENT_FILTER: &str = "python_percent";

type Tokens<'a> = [(Token<'a>, Span)];

/// A source that does not lex is left as it is, for the compiler to report.
pub fn rewrite_operators(source: &str, syntax: &SyntaxConfig) -> String {
    let tokens: Result<Vec<_>, _> = tokenize(source, false, syntax.clone()).collect();
    let mut edits = edits(&tokens.unwrap_or_default());
    edits.sort_by_key(|(bytes, _)| (bytes.start, bytes.end));
    let mut rewritten = String::new();
    let mut copied = 0;
    for (bytes, replacement) in edits {
        rewritten += &source[copied..bytes.start];
        rewritten += &replacement;
        copied = bytes.end;
    }
    rewritten + &source[copied..]
}

fn edits(tokens: &Tokens) -> Vec<(Range<usize>, String)> {
    let bytes = |index: usize| {
        let span = tokens[index].1;
        span.start_offset as usize..span.end_offset as usize
    };
    let after = |index: usize| bytes(index).end..bytes(index).end;
    let token = |index: usize| tokens.get(index).map(|(token, _)| token);
    let mut edits = Vec::new();
    // A filter before one of these tokens would apply only to the product's last factor.
    let mut after_products = BTreeSet::new();
    for index in 1..tokens.len() {
        let follows_product = after_products.contains(&index);
        let right_end = || operand_end(tokens, index + 1);
        match &tokens[index].0 {
            Token::Mul | Token::Div | Token::FloorDiv | Token::Pow => {
                after_products.extend(right_end())
            }
            Token::Mod => match right_end() {
                Some(end) if !follows_product && !matches!(token(end), Some(Token::Pow)) => {
                    edits.push((bytes(index), format!("|{PERCENT_FILTER}(")));
                    edits.push((after(end - 1), ")".into()));
                }
                end => after_products.extend(end),
            },
            Token::Tilde => {
                if !follows_product && string(&tokens[index - 1].0).is_none() {
                    edits.push((after(index - 1), "|string".into()));
                }
                // The operand before a further `~` gets its filter from that one.
                if let Some(end) = right_end()
                    && !token(end).is_some_and(binds_tightly)
                    && string(&tokens[end - 1].0).is_none()
                {
                    edits.push((after(end - 1), "|string".into()));
                }
            }
            Token::Ident("in" | "not") => {
                let marker = string(&tokens[index - 1].0).and_then(control_marks::reasoning_marker);
                edits.extend(marker.map(|marker| (bytes(index - 1), format!("'{marker}'"))));
            }
            _ => {}
        }
    }
    edits
}

fn binds_tightly(token: &Token) -> bool {
    use Token::{Div, FloorDiv, Mod, Mul, Pow, Tilde};
    matches!(token, Tilde | Mul | Div | FloorDiv | Mod | Pow)
}

fn string<'a>(token: &'a Token) -> Option<&'a str> {
    match token {
        Token::Str(text) => Some(text),
        Token::String(text) => Some(text),
        _ => None,
    }
}

/// The index after the operand at `start`, with its attributes, calls and filters. `None` if there
/// is none, or if a test follows it.
fn operand_end(tokens: &Tokens, start: usize) -> Option<usize> {
    let token = |index: usize| tokens.get(index).map(|(token, _)| token);
    let mut index = start;
    while matches!(token(index)?, Token::Minus) {
        index += 1;
    }
    index = match token(index)? {
        Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => group_end(tokens, index)?,
        Token::Ident(_) | Token::Int(_) | Token::Int128(_) | Token::Float(_) => index + 1,
        other => string(other).map(|_| index + 1)?,
    };
    loop {
        index = match token(index)? {
            Token::Dot | Token::Pipe => index + 2,
            Token::ParenOpen | Token::BracketOpen => group_end(tokens, index)?,
            Token::Str(_) | Token::String(_) => index + 1,
            Token::Ident("is") => return None,
            _ => return Some(index),
        };
    }
}

/// The index after the bracket that closes the one at `start`.
fn group_end(tokens: &Tokens, start: usize) -> Option<usize> {
    let mut depth = 0;
    for (index, (token, _)) in tokens.iter().enumerate().skip(start) {
        match token {
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => depth += 1,
            Token::ParenClose | Token::BracketClose | Token::BraceClose => depth -= 1,
            _ => {}
        }
        if depth == 0 {
            return Some(index + 1);
        }
    }
    None
}
