//! Rewrites the patterns of JSON Schema, which search a string and may look ahead, as regular
//! expressions that match all of it.

use llguidance::regex_to_lark;
use regex_syntax::hir::{Dot, Hir, HirKind, Look, Repetition};

use super::complement::complement;

#[derive(Clone, Copy)]
enum Side {
    Start,
    End,
}

/// Removes the anchors on one side. With `may_skip`, a branch without one gets `.*` there.
fn unanchor(hir: &Hir, side: Side, may_skip: bool) -> Hir {
    match (hir.kind(), side) {
        (HirKind::Look(Look::Start), Side::Start) | (HirKind::Look(Look::End), Side::End) => {
            Hir::empty()
        }
        (HirKind::Capture(group), _) => unanchor(&group.sub, side, may_skip),
        (HirKind::Alternation(branches), _) => {
            let each = branches.iter().map(|one| unanchor(one, side, may_skip));
            Hir::alternation(each.collect())
        }
        (HirKind::Concat(parts), _) => {
            let mut parts = parts.clone();
            let outer = match side {
                Side::Start => 0,
                Side::End => parts.len() - 1,
            };
            parts[outer] = unanchor(&parts[outer], side, may_skip);
            Hir::concat(parts)
        }
        _ if !may_skip => hir.clone(),
        (_, Side::Start) => Hir::concat(vec![any_text(), hir.clone()]),
        (_, Side::End) => Hir::concat(vec![hir.clone(), any_text()]),
    }
}

fn any_text() -> Hir {
    Hir::repetition(Repetition {
        min: 0,
        max: None,
        greedy: true,
        sub: Box::new(Hir::dot(Dot::AnyChar)),
    })
}

/// Without `searches`, a match must begin at the start of the string.
fn whole_match(pattern: &str, searches: bool) -> Option<Hir> {
    // As in JavaScript, `\d` and `\w` are ASCII.
    let parsed = regex_syntax::parse(&regex_to_lark(pattern, "dw")).ok()?;
    let whole = unanchor(&unanchor(&parsed, Side::Start, searches), Side::End, true);
    whole.properties().look_set().is_empty().then_some(whole)
}

/// A Lark terminal for the strings in which `pattern` is found.
pub fn terminal(pattern: &str) -> Option<String> {
    let whole = whole_match(pattern, true)?.to_string();
    Some(format!("/(?:{})/", regex_to_lark(&whole, "")))
}

/// The offset of the parenthesis that closes a group, in the text after its opening.
fn group_end(text: &str) -> Option<usize> {
    let mut bytes = text.bytes().enumerate();
    let mut depth = 0;
    let mut in_class = false;
    while let Some((offset, byte)) = bytes.next() {
        match (in_class, byte) {
            (_, b'\\') => _ = bytes.next(),
            (_, b'[' | b']') => in_class = byte == b'[',
            (false, b'(') => depth += 1,
            (false, b')') if depth == 0 => return Some(offset),
            (false, b')') => depth -= 1,
            _ => {}
        }
    }
    None
}

/// Returns patterns with one anchor at each end and no look-ahead, which together say what
/// `pattern` says. The last is what follows the look-aheads at its start. One that cannot be
/// rewritten is `None`.
pub fn plain_patterns(pattern: &str) -> Vec<Option<String>> {
    let mut wholes = Vec::new();
    let mut rest = pattern;
    loop {
        let text = rest.strip_prefix('^').unwrap_or(rest);
        let Some((opening @ ("(?=" | "(?!"), group)) = text.split_at_checked(3) else {
            break;
        };
        let Some(end) = group_end(group) else {
            break;
        };
        let ahead = whole_match(&group[..end], false);
        wholes.push(match opening {
            "(?=" => ahead,
            _ => ahead.as_ref().and_then(complement),
        });
        rest = &group[end + 1..];
    }
    wholes.push(whole_match(rest, wholes.is_empty()));
    let anchored = |whole: Option<Hir>| Some(format!("^(?:{})$", whole?));
    wholes.into_iter().map(anchored).collect()
}
