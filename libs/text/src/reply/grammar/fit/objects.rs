//! Fits the keywords that limit an object's keys.

use serde_json::{Map, Value, json};

use super::strings::enforceable_patterns;
use super::{Fitter, Keywords, compiles, push_once};
use crate::reply::grammar::formats::format_pattern;
use crate::reply::grammar::lark::length_range;
use crate::reply::grammar::schema::{
    OBJECT_KEYWORDS, has_length_limit, has_only, listed_values, properties, resolved,
};

/// The keys that `propertyNames` allows.
enum Keys<'a> {
    Any,
    Listed(Vec<&'a str>),
    Matching(String),
}

fn allowed_keys(names: &Value) -> Option<Keys<'_>> {
    if let Some(values) = listed_values(names) {
        return Some(Keys::Listed(
            values.iter().filter_map(Value::as_str).collect(),
        ));
    }
    let others = ["anyOf", "oneOf", "allOf", "not", "if", "$ref"];
    if *names == false || others.iter().any(|keyword| names.get(keyword).is_some()) {
        return None;
    }
    // Zod's records with numbers as keys.
    if names["type"] == "number" || names["type"] == "integer" {
        return Some(Keys::Matching("^(?:0|-?[1-9][0-9]*)$".into()));
    }
    let mut patterns = names["pattern"]
        .as_str()
        .map_or(Vec::new(), enforceable_patterns);
    if patterns.is_empty() {
        patterns.extend(names["format"].as_str().and_then(format_pattern).map(Some));
    }
    if has_length_limit(names) {
        patterns.push(Some(format!("^(?s:.{})$", length_range(names))));
    }
    match &patterns[..] {
        [] => Some(Keys::Any),
        [only] => only.clone().map(Keys::Matching),
        _ => None,
    }
}

/// The keywords about keys, without the schemas of the values.
fn outline(keywords: &Keywords, limits: &[&str]) -> Value {
    let mut outline = json!({"type": "object"});
    for (keyword, value) in keywords {
        let any_value = |key: &String| (key.clone(), Value::Bool(true));
        outline[keyword] = match (keyword.as_str(), value) {
            ("properties" | "patternProperties", Value::Object(parts)) => {
                parts.keys().map(any_value).collect::<Map<_, _>>().into()
            }
            ("additionalProperties", _) => (*value != false).into(),
            (other, _) if other == "required" || limits.contains(&other) => value.clone(),
            _ => continue,
        };
    }
    outline
}

impl Fitter<'_> {
    /// Zod writes an intersection as `allOf` objects that each bar the others' keys. No value fits
    /// that, and it means one object with all the keys.
    pub(super) fn merge_closed_objects(&mut self, keywords: &mut Keywords, path: &str) {
        let Some(Value::Array(parts)) = keywords.get("allOf") else {
            return;
        };
        let is_closed = |part: &Value| part["additionalProperties"] == false;
        let is_plain = |part: &Value| has_only(part, &OBJECT_KEYWORDS);
        let is_alone = OBJECT_KEYWORDS[1..]
            .iter()
            .all(|own| !keywords.contains_key(*own));
        // Nothing may refer into the parts, since they move.
        let is_referred = self.original_text.contains(&format!("\"{path}/allOf/"));
        let are_closed = parts.iter().all(|part| is_closed(part) && is_plain(part));
        if parts.len() < 2 || !are_closed || !is_alone || is_referred {
            return;
        }
        let mut merged = Map::new();
        let mut required = Vec::new();
        for property in parts.iter().flat_map(properties) {
            let both = match merged.get(property.key) {
                Some(earlier) => json!({"allOf": [earlier, property.schema]}),
                None => property.schema.clone(),
            };
            merged.insert(property.key.into(), both);
            required.extend(property.is_required.then(|| Value::from(property.key)));
        }
        keywords.shift_remove("allOf");
        keywords.insert("type".into(), "object".into());
        keywords.insert("properties".into(), merged.into());
        keywords.insert("additionalProperties".into(), false.into());
        for key in required {
            push_once(keywords, "required", key);
        }
    }

    pub(super) fn fit_object(&mut self, keywords: &mut Keywords, path: &str) {
        self.fit_property_names(keywords, path);
        if keywords.contains_key("patternProperties") && !compiles(outline(keywords, &[])) {
            let why = "has patterns that overlap, or that a grammar cannot follow";
            self.leave_out(keywords, path, "patternProperties", why);
            // It was about the keys that no pattern matches.
            keywords.shift_remove("additionalProperties");
        }
        let limits = ["minProperties", "maxProperties"];
        for keyword in limits {
            if keywords.contains_key(keyword) && !compiles(outline(keywords, &limits)) {
                self.leave_out(
                    keywords,
                    path,
                    keyword,
                    "cannot go with optional properties",
                );
            }
        }
    }

    /// Libraries write a map as `propertyNames` for its keys, and `additionalProperties` for its
    /// values.
    fn fit_property_names(&mut self, keywords: &mut Keywords, path: &str) {
        let Some(names) = keywords.shift_remove("propertyNames") else {
            return;
        };
        let is_map = ["properties", "patternProperties"]
            .iter()
            .all(|keyword| keywords.get(*keyword).is_none_or(|all| *all == json!({})));
        let values = keywords.get("additionalProperties").cloned();
        let values = values.unwrap_or(true.into());
        let (keyword, keys) = match allowed_keys(resolved(&names, self.original)) {
            Some(Keys::Any) => return,
            // Each key gets a copy of the values' schema.
            Some(Keys::Listed(keys))
                if is_map && keys.len() * values.to_string().len() < 1 << 18 =>
            {
                ("properties", keys.into_iter().map(str::to_owned).collect())
            }
            Some(Keys::Matching(pattern)) if is_map => ("patternProperties", vec![pattern]),
            _ => {
                let why = "has no grammar, unless it is a map's one list, pattern or length";
                return self.leave_out(keywords, path, "propertyNames", why);
            }
        };
        let parts = keys.into_iter().map(|key| (key, values.clone()));
        keywords.insert(keyword.into(), parts.collect::<Map<_, _>>().into());
        keywords.insert("additionalProperties".into(), false.into());
    }
}
