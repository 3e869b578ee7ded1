//! Sorts a schema's keywords into those that llguidance knows, those that it lacks, and those
//! that say nothing about values.

use serde_json::{Value, json};

use super::{Fitter, Keywords};

const TYPES: [&str; 7] = [
    "string", "number", "integer", "boolean", "null", "array", "object",
];

enum Verdict {
    Keep,
    Malformed,
    Lacking,
    SaysNothing,
}

fn is_schema(value: &Value) -> bool {
    value.is_object() || value.is_boolean()
}

fn all_items(value: &Value, test: impl Fn(&Value) -> bool) -> bool {
    value.as_array().is_some_and(|items| items.iter().all(test))
}

fn judge(keyword: &str, value: &Value, keywords: &Keywords) -> Verdict {
    let is_type = |name: &Value| name.as_str().is_some_and(|name| TYPES.contains(&name));
    let is_well_formed = match keyword {
        "const" | "$defs" | "definitions" | "$id" | "$anchor" => true,
        _ if value.is_null() => return Verdict::SaysNothing,
        "type" => is_type(value) || all_items(value, is_type),
        "enum" => value.is_array(),
        "required" => all_items(value, Value::is_string),
        "$ref" | "pattern" | "format" => value.is_string(),
        "anyOf" | "oneOf" | "allOf" | "prefixItems" => all_items(value, is_schema),
        "items" => is_schema(value) || all_items(value, is_schema),
        "additionalItems" | "additionalProperties" | "propertyNames" => is_schema(value),
        "properties" | "patternProperties" => value
            .as_object()
            .is_some_and(|parts| parts.values().all(is_schema)),
        "minLength" | "maxLength" | "minItems" | "maxItems" | "minProperties" | "maxProperties" => {
            value.is_u64()
        }
        "minimum" | "maximum" | "multipleOf" => value.is_number(),
        "exclusiveMinimum" | "exclusiveMaximum" => value.is_number() || value.is_boolean(),
        "uniqueItems" => {
            let most = keywords.get("maxItems").and_then(Value::as_u64);
            return match *value == false || most.is_some_and(|most| most < 2) {
                true => Verdict::SaysNothing,
                false => Verdict::Lacking,
            };
        }
        "unevaluatedProperties"
        | "unevaluatedItems"
        | "dependencies"
        | "dependentRequired"
        | "dependentSchemas"
            if *value == true || *value == json!({}) =>
        {
            return Verdict::SaysNothing;
        }
        "not"
        | "if"
        | "contains"
        | "dependencies"
        | "dependentRequired"
        | "dependentSchemas"
        | "unevaluatedProperties"
        | "unevaluatedItems"
        | "$dynamicRef"
        | "$recursiveRef" => {
            return Verdict::Lacking;
        }
        // That includes `then` and `minContains`, which mean nothing without the keywords above.
        _ => return Verdict::SaysNothing,
    };
    match is_well_formed {
        true => Verdict::Keep,
        false => Verdict::Malformed,
    }
}

impl Fitter<'_> {
    pub(super) fn sort_keywords(&mut self, keywords: &mut Keywords, path: &str) {
        // Some clients write every number as a float.
        for value in keywords.values_mut().filter(|value| value.is_f64()) {
            let whole = |number: &f64| number.fract() == 0.0 && (0.0..1e15).contains(number);
            if let Some(number) = value.as_f64().filter(whole) {
                *value = (number as u64).into();
            }
        }
        let given = std::mem::take(keywords);
        let verdicts = given.iter().map(|(name, value)| judge(name, value, &given));
        let verdicts: Vec<_> = verdicts.collect();
        for ((keyword, value), verdict) in given.into_iter().zip(verdicts) {
            match verdict {
                Verdict::Keep => _ = keywords.insert(keyword, value),
                // A reference may lead into any key, such as OpenAPI's `components`.
                Verdict::SaysNothing
                    if path == "#" && value.is_object() && self.is_referred_into(&keyword) =>
                {
                    keywords.insert(keyword, value);
                }
                Verdict::SaysNothing => {}
                Verdict::Lacking => self.leave_out(keywords, path, &keyword, "has no grammar"),
                Verdict::Malformed => {
                    self.leave_out(keywords, path, &keyword, "is not valid JSON Schema");
                }
            }
        }
    }

    fn is_referred_into(&self, key: &str) -> bool {
        self.original_text.contains(&format!(r##""#/{key}/"##))
    }
}
