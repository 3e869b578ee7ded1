//! Fits a JSON schema, as libraries write it, to what llguidance enforces.
//!
//! A keyword is kept, rewritten as others that allow no more than it does, or taken out and
//! reported as a gap. Parts keep their places in lists, since references name them by their paths.

mod keywords;
mod numbers;
mod objects;
mod one_of;
mod strings;

use std::collections::HashSet;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use serde_json::{Map, Value, json};

use super::error::Gap;
use super::schema::{child_path, referred};

pub struct Fitted {
    pub schema: Value,
    /// A value that follows `schema` may still break these.
    pub gaps: Vec<Gap>,
    /// These are no reason to refuse a schema.
    pub notes: Vec<Gap>,
}

/// One schema's keywords.
type Keywords = Map<String, Value>;

struct Fitter<'a> {
    original: &'a Value,
    original_text: String,
    is_strict: bool,
    gaps: Vec<Gap>,
    notes: Vec<Gap>,
    seen: HashSet<String>,
    /// The paths that references name. A definition that none names has no effect.
    referred: Vec<String>,
    /// The path of an object, and the property that tells it from the others of its `oneOf`.
    tags: Vec<(String, String)>,
}

pub fn fit(original: &Value, is_strict: bool) -> Fitted {
    let mut schema = original.clone();
    let mut fitter = Fitter {
        original,
        original_text: original.to_string(),
        is_strict,
        gaps: Vec::new(),
        notes: Vec::new(),
        seen: HashSet::new(),
        referred: vec!["#".into()],
        tags: Vec::new(),
    };
    while let Some(path) = fitter.referred.pop() {
        if let Some(part) = schema.pointer_mut(&path[1..]) {
            fitter.visit(part, &path);
        }
    }
    for (path, tag) in &fitter.tags {
        if let Some(Value::Object(keywords)) = schema.pointer_mut(&path[1..]) {
            push_once(keywords, "required", tag.as_str().into());
        }
    }
    Fitted {
        schema,
        gaps: fitter.gaps,
        notes: fitter.notes,
    }
}

fn push_once(keywords: &mut Keywords, keyword: &str, item: Value) {
    if let Value::Array(items) = keywords.entry(keyword).or_insert(json!([]))
        && !items.contains(&item)
    {
        items.push(item);
    }
}

/// Asks llguidance about a small schema. One that nothing satisfies is no fault of a keyword.
fn compiles(schema: Value) -> bool {
    let grammar = GrammarInit::Serialized(TopLevelGrammar::from_json_schema(schema));
    let error = grammar.validate(None, ParserLimits::default()).into_error();
    error.is_none_or(|error| error.contains("Unsatisfiable"))
}

fn gap(path: &str, keyword: &str, why: &str) -> Gap {
    Gap {
        keyword: keyword.into(),
        path: path.into(),
        why: why.into(),
    }
}

impl Fitter<'_> {
    fn leave_out(&mut self, keywords: &mut Keywords, path: &str, keyword: &str, why: &str) {
        keywords.shift_remove(keyword);
        self.gaps.push(gap(path, keyword, why));
    }

    fn visit(&mut self, schema: &mut Value, path: &str) {
        if schema["not"] == json!({}) || schema["not"] == true {
            *schema = false.into();
        }
        let Value::Object(keywords) = schema else {
            return;
        };
        if !self.seen.insert(path.into()) {
            return;
        }
        self.sort_keywords(keywords, path);
        self.follow_reference(keywords, path);
        self.prefer_number(keywords, path);
        self.merge_closed_objects(keywords, path);
        self.visit_parts(keywords, path);
        self.fit_string(keywords, path);
        self.fit_number(keywords, path);
        self.fit_object(keywords, path);
        self.fit_one_of(keywords, path);
    }

    fn visit_parts(&mut self, keywords: &mut Keywords, path: &str) {
        for (keyword, value) in keywords {
            let path = child_path(path, keyword);
            match (keyword.as_str(), value) {
                ("properties" | "patternProperties", Value::Object(parts)) => {
                    for (key, part) in parts {
                        self.visit(part, &child_path(&path, key));
                    }
                }
                ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(parts)) => {
                    for (index, part) in parts.iter_mut().enumerate() {
                        self.visit(part, &format!("{path}/{index}"));
                    }
                }
                ("items" | "additionalItems" | "additionalProperties", part) => {
                    self.visit(part, &path);
                }
                _ => {}
            }
        }
    }

    fn follow_reference(&mut self, keywords: &mut Keywords, path: &str) {
        let Some(target) = keywords.get("$ref").and_then(Value::as_str) else {
            return;
        };
        // llguidance resolves escapes, anchors and ids by itself.
        let is_plain = target.starts_with("#/") && !target.contains('%');
        let is_remote = target.contains("://") && self.original.get("$id").is_none();
        if referred(target, self.original).is_some() {
            let target = self.moved_path(target);
            keywords.insert("$ref".into(), target.as_str().into());
            self.referred.push(target);
        } else if is_plain || is_remote {
            let why = format!("names {target}, which is no part of this schema");
            self.leave_out(keywords, path, "$ref", &why);
        }
    }
}
