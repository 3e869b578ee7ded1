//! The `tojson` filter. It matches Python's `json.dumps` byte for byte, because models were trained
//! on that output.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};

use super::python;

/// A Jinja namespace can contain itself, so the recursion needs a limit.
const MAX_DEPTH: usize = 200;
const MAX_INDENT: i64 = 64;

/// As in transformers, the first positional argument is `ensure_ascii`, not `indent`.
pub fn filter(
    value: &Value,
    ensure_ascii: Option<Value>,
    indent: Option<Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let option = |name| {
        options
            .get::<Option<Value>>(name)
            .map(|value| value.filter(|value| !value.is_none()))
    };
    let indent = option("indent")?
        .or(indent)
        .map(|indent| match indent.as_i64() {
            Some(width) => " ".repeat(width.clamp(0, MAX_INDENT) as usize),
            None => indent.to_string(),
        });
    let mut item_separator = if indent.is_some() { "," } else { ", " }.to_owned();
    let mut key_separator = ": ".to_owned();
    if let Some(pair) = option("separators")? {
        item_separator = pair.get_item_by_index(0)?.to_string();
        key_separator = pair.get_item_by_index(1)?.to_string();
    }
    let mut writer = Writer {
        json: String::new(),
        ensure_ascii: option("ensure_ascii")?
            .or(ensure_ascii)
            .is_some_and(|flag| flag.is_true()),
        sort_keys: option("sort_keys")?.is_some_and(|flag| flag.is_true()),
        indent,
        item_separator,
        key_separator,
    };
    options.assert_all_used()?;
    writer.value(value, 0)?;
    Ok(writer.json)
}

struct Writer {
    json: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

impl Writer {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => {
                self.collection(value, depth)?
            }
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            _ => self.json.push_str(&scalar(value)?),
        }
        Ok(())
    }

    fn collection(&mut self, collection: &Value, depth: usize) -> Result<(), Error> {
        if depth == MAX_DEPTH {
            return Err(Error::new(
                ErrorKind::InvalidOperation,
                "tojson: the value is nested too deeply",
            ));
        }
        let is_map = collection.kind() == ValueKind::Map;
        let mut items: Vec<Value> = collection.try_iter()?.collect();
        if is_map && self.sort_keys {
            items.sort();
        }
        self.json.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.json.push_str(&self.item_separator);
            }
            self.new_line(depth + 1);
            if is_map {
                match item.as_str() {
                    Some(key) => self.string(key),
                    None => self.string(&scalar(item)?),
                }
                self.json.push_str(&self.key_separator);
                self.value(&collection.get_item(item)?, depth + 1)?;
            } else {
                self.value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.new_line(depth);
        }
        self.json.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.json.push('\n');
            self.json.push_str(&indent.repeat(depth));
        }
    }

    fn string(&mut self, text: &str) {
        // serde_json escapes the same characters as Python, in the same way.
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && character > '~' {
                self.json.extend(
                    character
                        .encode_utf16(&mut [0; 2])
                        .iter()
                        .map(|unit| format!("\\u{unit:04x}")),
                );
            } else {
                self.json.push(character);
            }
        }
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        // Python would fail on a missing field, but clients often leave out optional ones, such as
        // a tool's description.
        ValueKind::None | ValueKind::Undefined => Ok("null".to_owned()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if value.is_integer() => Ok(value.to_string()),
        ValueKind::Number => {
            let text = python::float(f64::try_from(value.clone())?);
            Ok(text.replace("inf", "Infinity").replace("nan", "NaN"))
        }
        kind => Err(Error::new(
            ErrorKind::InvalidOperation,
            format!("tojson: JSON has no {kind}"),
        )),
    }
}
