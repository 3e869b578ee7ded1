//! Fits `pattern` and `format`.

use serde_json::{Value, json};

use super::{Fitter, Keywords, compiles, gap, push_once};
use crate::reply::grammar::formats::format_pattern;
use crate::reply::grammar::pattern::plain_patterns;

const NOT_REGULAR: &str =
    "has a look-ahead, a word boundary or something else that a grammar cannot follow";

fn is_enforceable(pattern: &str) -> bool {
    compiles(json!({"type": "string", "pattern": pattern}))
}

/// Patterns that llguidance takes, and that together say what `pattern` says.
pub(super) fn enforceable_patterns(pattern: &str) -> Vec<Option<String>> {
    if is_enforceable(pattern) {
        return vec![Some(pattern.into())];
    }
    let checked = |plain: Option<String>| plain.filter(|plain| is_enforceable(plain));
    plain_patterns(pattern).into_iter().map(checked).collect()
}

fn add_pattern(keywords: &mut Keywords, pattern: String) {
    if keywords.contains_key("pattern") {
        push_once(keywords, "allOf", json!({"pattern": pattern}));
    } else {
        keywords.insert("pattern".into(), pattern.into());
    }
}

impl Fitter<'_> {
    pub(super) fn fit_string(&mut self, keywords: &mut Keywords, path: &str) {
        let has_pattern = keywords.contains_key("pattern");
        if let Some(Value::String(pattern)) = keywords.shift_remove("pattern") {
            let mut patterns = enforceable_patterns(&pattern);
            let rest = patterns.pop().flatten();
            // Look-aheads make each mask slower, which only a strict schema has asked for.
            let looks_ahead = !patterns.is_empty();
            if rest.is_none() || patterns.contains(&None) || looks_ahead && !self.is_strict {
                // Zod's pattern for a duration only spells out the format, which is enforced.
                match keywords
                    .get("format")
                    .is_some_and(|name| name == "duration")
                {
                    true => self.notes.push(gap(path, "pattern", NOT_REGULAR)),
                    false => self.gaps.push(gap(path, "pattern", NOT_REGULAR)),
                }
                patterns.clear();
            }
            for pattern in rest.into_iter().chain(patterns.into_iter().flatten()) {
                add_pattern(keywords, pattern);
            }
        }
        let Some(format) = keywords.get("format").and_then(Value::as_str) else {
            return;
        };
        let is_time = matches!(format, "date" | "time" | "date-time");
        let is_ours = is_time || format == "uuid4";
        match format_pattern(format) {
            // llguidance allows 29 February in any year and a leap second in any minute.
            Some(pattern) if is_ours => add_pattern(keywords, pattern),
            Some(_) => return,
            // Zod spells out each of its own formats as a pattern.
            None if has_pattern => {}
            None => {
                let why = format!("is `{format}`, which has no grammar");
                self.notes.push(gap(path, "format", &why));
            }
        }
        keywords.shift_remove("format");
    }

    /// Pydantic's `Decimal` is a number, or a string whose pattern may be beyond a grammar.
    pub(super) fn prefer_number(&mut self, keywords: &mut Keywords, path: &str) {
        let Some(Value::Array(branches)) = keywords.get_mut("anyOf") else {
            return;
        };
        if !self.is_strict || branches.iter().all(|one| one["type"] != "number") {
            return;
        }
        for branch in branches {
            let pattern = branch["pattern"].as_str();
            if pattern.is_some_and(|pattern| enforceable_patterns(pattern).contains(&None)) {
                *branch = false.into();
                let why = "has a `pattern` that cannot be followed, so the value is a number";
                self.notes.push(gap(path, "anyOf", why));
            }
        }
    }
}
