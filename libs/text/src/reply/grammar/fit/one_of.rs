//! Fits `oneOf`, which says no more than `anyOf` where no value fits two of its branches.

use serde_json::{Value, json};

use super::{Fitter, Keywords, gap, push_once};
use crate::reply::grammar::schema::{listed_values, referred, resolved};

/// The pairs of parts that are compared for one `oneOf`, since references may form cycles.
const MAX_COMPARISONS: usize = 1 << 20;
const MAX_DEPTH: usize = 8;

struct Comparison<'a> {
    root: &'a Value,
    /// Every branch will be made to require this property.
    tag: Option<&'a str>,
    /// The `oneOf`'s own schema may require properties for its branches.
    holder: &'a Value,
    done: usize,
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// `None` if the schema allows any type.
fn types(schema: &Value) -> Option<Vec<&str>> {
    let names: Vec<_> = match (listed_values(schema), &schema["type"]) {
        (Some(values), _) => values.iter().map(type_of).collect(),
        (_, Value::String(name)) => vec![name],
        (_, Value::Array(names)) => names.iter().filter_map(Value::as_str).collect(),
        _ => return None,
    };
    let widen = |name| if name == "integer" { "number" } else { name };
    Some(names.into_iter().map(widen).collect())
}

fn required(schema: &Value) -> impl Iterator<Item = &str> {
    let keys = schema["required"].as_array().into_iter().flatten();
    keys.filter_map(Value::as_str)
}

fn property<'a>(schema: &'a Value, key: &str) -> &'a Value {
    match schema["properties"].get(key) {
        Some(declared) => declared,
        None if schema.get("patternProperties").is_some() => &Value::Null,
        None => &schema["additionalProperties"],
    }
}

impl Comparison<'_> {
    /// True only if no value fits both.
    fn are_disjoint(&mut self, first: &Value, second: &Value, depth: usize) -> bool {
        self.done += 1;
        let first = resolved(first, self.root);
        let second = resolved(second, self.root);
        if *first == false || *second == false {
            return true;
        } else if depth > MAX_DEPTH || self.done > MAX_COMPARISONS {
            return false;
        } else if let Some((some, others)) = listed_values(first).zip(listed_values(second)) {
            return some.iter().all(|value| !others.contains(value));
        }
        let mut shared = types(first).zip(types(second));
        if let Some((some, others)) = &mut shared {
            some.retain(|name| others.contains(name));
        }
        let are_objects = depth == 0 && self.holder["type"] == "object";
        match shared.as_ref().map(|(shared, _)| &shared[..]) {
            Some([]) => return true,
            Some(["object"]) if self.differ_in_a_property(first, second, depth) => return true,
            None if are_objects && self.differ_in_a_property(first, second, depth) => return true,
            _ => {}
        }
        self.parts_are_disjoint(first, second, depth)
            || self.parts_are_disjoint(second, first, depth)
    }

    fn differ_in_a_property(&mut self, first: &Value, second: &Value, depth: usize) -> bool {
        let inherited = required(self.holder).chain(self.tag).filter(|_| depth == 0);
        let mut keys = inherited.chain(required(first)).chain(required(second));
        keys.any(|key| self.are_disjoint(property(first, key), property(second, key), depth + 1))
    }

    fn parts_are_disjoint(&mut self, whole: &Value, other: &Value, depth: usize) -> bool {
        let mut is_disjoint = |part| self.are_disjoint(part, other, depth + 1);
        let branches = whole["anyOf"].as_array().or(whole["oneOf"].as_array());
        let conditions = whole["allOf"].as_array();
        branches.is_some_and(|branches| branches.iter().all(&mut is_disjoint))
            || conditions.is_some_and(|conditions| conditions.iter().any(is_disjoint))
    }
}

impl Fitter<'_> {
    /// The path that a part has once each `oneOf` on the way to it is an `anyOf`.
    pub(super) fn moved_path(&self, path: &str) -> String {
        let mut moved = path.to_owned();
        for (end, _) in path.match_indices("/oneOf/") {
            let holder = referred(&path[..end], self.original).unwrap_or_default();
            if holder["oneOf"].is_array() {
                moved.replace_range(end..end + "/oneOf".len(), "/anyOf");
            }
        }
        moved
    }

    pub(super) fn fit_one_of(&mut self, keywords: &mut Keywords, path: &str) {
        let root = self.original;
        let holder = referred(path, root).unwrap_or_default();
        let Some(branches) = holder["oneOf"].as_array() else {
            return;
        };
        let Some(mut fitted) = keywords.shift_remove("oneOf") else {
            return;
        };
        // Pydantic does not require a tag that has a default, but cannot read a value without it.
        let tag = holder["discriminator"]["propertyName"].as_str();
        let mut comparison = Comparison {
            root,
            tag,
            holder,
            done: 0,
        };
        let is_exact = branches.iter().enumerate().all(|(index, branch)| {
            let mut earlier = branches[..index].iter();
            earlier.all(|other| comparison.are_disjoint(branch, other, 0))
        });
        if !is_exact {
            let why = "has branches that may overlap, where `anyOf` would do";
            self.gaps.push(gap(path, "oneOf", why));
        }
        if let Some((tag, fitted)) = tag.zip(fitted.as_array_mut()) {
            for branch in fitted.iter_mut().filter_map(Value::as_object_mut) {
                match branch.get("$ref").and_then(Value::as_str) {
                    Some(target) if target.starts_with('#') => {
                        self.tags.push((target.into(), tag.into()));
                    }
                    _ => push_once(branch, "required", tag.into()),
                }
            }
        }
        if keywords.contains_key("anyOf") {
            push_once(keywords, "allOf", json!({"anyOf": fitted}));
        } else {
            keywords.insert("anyOf".into(), fitted);
        }
    }
}
