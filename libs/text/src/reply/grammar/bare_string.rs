//! Writes the grammar for a string that has neither quotes nor escapes, as XML calls and Gemma's
//! write it.

use serde_json::Value;

use super::formats::format_pattern;
use super::gaps::FormatGaps;
use super::lark::{length_range, literal};
use super::pattern::terminal;
use super::schema::has_length_limit;

pub const STRING_KEYWORDS: [&str; 5] = ["minLength", "maxLength", "pattern", "format", "allOf"];

/// The terminals that the string must all match.
fn conditions(schema: &Value, gaps: &mut FormatGaps) -> Vec<String> {
    let mut terminals = Vec::new();
    if has_length_limit(schema) {
        terminals.push(format!("/(?s:.{})/", length_range(schema)));
    }
    let patterns = [
        ("pattern", schema["pattern"].as_str().map(str::to_owned)),
        ("format", schema["format"].as_str().and_then(format_pattern)),
    ];
    for (keyword, pattern) in patterns {
        match pattern.as_deref().map(terminal) {
            Some(Some(terminal)) => terminals.push(terminal),
            Some(None) => gaps.add(schema, keyword),
            None => {}
        }
    }
    for part in schema["allOf"].as_array().into_iter().flatten() {
        gaps.add_others(part, &[&STRING_KEYWORDS[..], &["type"]].concat());
        terminals.extend(conditions(part, gaps));
    }
    terminals
}

/// A pattern for text that does not hold `marker`, whose first character must not recur in it.
/// llguidance's own complement runs out of fuel beside a length limit.
fn text_without(marker: &str) -> String {
    let letters = marker.chars().map(|c| format!(r"\x{{{:x}}}", u32::from(c)));
    let letters: Vec<_> = letters.collect();
    let first = &letters[0];
    let starts = || (1..letters.len()).map(|len| (letters[..len].concat(), &letters[len]));
    let begun: Vec<_> = starts().map(|(start, _)| start).collect();
    let broken_off = starts().map(|(start, next)| format!("{start}[^{first}{next}]"));
    let [begun, broken_off] = [begun, broken_off.collect()].map(|choices| choices.join("|"));
    format!("(?:[^{first}]|(?:{begun})*(?:{broken_off}))*(?:{begun})*")
}

/// Matches a string that `schema` allows, and then `padding` and `end`. The string cannot hold
/// `end`. `None` if any string will do.
pub fn bare_string(
    schema: &Value,
    [padding, end]: [&str; 2],
    rules: &mut String,
    gaps: &mut FormatGaps,
) -> Option<String> {
    let conditions = conditions(schema, gaps);
    if conditions.is_empty() {
        return None;
    }
    let name = format!("STRING_{}", rules.len());
    let text = format!("{} & /{}/", conditions.join(" & "), text_without(end));
    *rules += &format!("{name}: ({text}) {}\n", literal(&[padding, end].concat()));
    Some(name)
}
