//! Prints floats as Python does, such as `1e-07` where minijinja has `0.0000001`.

use std::fmt;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Object, ObjectRepr, Tuple, ValueKind};

/// A Jinja namespace can contain itself, so the recursion needs a limit.
const MAX_DEPTH: usize = 32;

/// Rust's `Debug` switches to exponents where Python's `repr` does, but neither signs nor pads
/// them.
pub fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text.to_lowercase(),
    }
}

/// Unlike a string, it has no quotes when a list that holds it is printed.
#[derive(Debug)]
struct PrintedFloat(f64);

impl Object for PrintedFloat {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&float(self.0))
    }
}

/// A value that prints as `value` does in Python, and that is good for nothing else.
pub fn printable(value: &Value) -> Value {
    if has_float(value, 0) {
        replace_floats(value, 0)
    } else {
        value.clone()
    }
}

fn as_float(value: &Value) -> Option<f64> {
    let is_float = value.kind() == ValueKind::Number && !value.is_integer();
    is_float.then(|| f64::try_from(value.clone()).ok())?
}

fn items(value: &Value) -> impl Iterator<Item = Value> {
    value.try_iter().into_iter().flatten()
}

fn field(map: &Value, key: &Value) -> Value {
    map.get_item(key).unwrap_or_default()
}

fn has_float(value: &Value, depth: usize) -> bool {
    match value.kind() {
        _ if depth == MAX_DEPTH => false,
        ValueKind::Seq => items(value).any(|item| has_float(&item, depth + 1)),
        ValueKind::Map => items(value).any(|key| has_float(&field(value, &key), depth + 1)),
        _ => as_float(value).is_some(),
    }
}

fn replace_floats(value: &Value, depth: usize) -> Value {
    let inner = |item: Value| replace_floats(&item, depth + 1);
    match value.kind() {
        _ if depth == MAX_DEPTH => value.clone(),
        ValueKind::Seq if value.is_tuple() => {
            Tuple::from(items(value).map(inner).collect::<Vec<_>>()).into()
        }
        ValueKind::Seq => items(value).map(inner).collect(),
        ValueKind::Map => {
            Value::from_pairs(items(value).map(|key| (key.clone(), inner(field(value, &key)))))
        }
        _ => as_float(value).map_or(value.clone(), |number| {
            Value::from_object(PrintedFloat(number))
        }),
    }
}
