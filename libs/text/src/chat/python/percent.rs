//! Python's `%`, which formats a string or takes the remainder of a number.

use minijinja::formatting::{FormatStyle, format};
use minijinja::value::ValueKind;
use minijinja::{Error, Value};

use super::invalid;
use super::print::printable;

pub fn filter(left: &Value, right: &Value) -> Result<Value, Error> {
    match left.as_str() {
        Some(pattern) => fill(pattern, right).map(Value::from),
        None => remainder(left, right),
    }
}

/// It has the sign of the divisor.
fn remainder(left: &Value, right: &Value) -> Result<Value, Error> {
    let divisor = f64::try_from(right.clone())?;
    if divisor == 0.0 {
        return Err(invalid("the divisor of % is zero"));
    }
    if let (true, Some(a), Some(b)) = (
        left.is_integer() && right.is_integer(),
        left.as_i64(),
        right.as_i64(),
    ) {
        let (a, b) = (i128::from(a), i128::from(b));
        return Ok(Value::from(((a % b + b) % b) as i64));
    }
    let rest = f64::try_from(left.clone())? % divisor;
    Ok(Value::from(if rest * divisor < 0.0 {
        rest + divisor
    } else {
        rest
    }))
}

fn fill(pattern: &str, operand: &Value) -> Result<String, Error> {
    let positional: Vec<_> = match operand.is_tuple() {
        true => operand.try_iter()?.collect(),
        false => vec![operand.clone()],
    };
    let mut positional = positional.into_iter();
    let mut filled = String::new();
    let mut rest = pattern;
    while let Some((text, field)) = rest.split_once('%') {
        filled += text;
        let (key, field) = match field
            .strip_prefix('(')
            .and_then(|named| named.split_once(')'))
        {
            Some((key, field)) => (Some(key), field),
            None => (None, field),
        };
        let end = field.find(|c: char| c.is_ascii_alphabetic() || c == '%');
        let (flags, field) =
            field.split_at(end.ok_or_else(|| invalid("a format ends within a % field"))?);
        let (conversion, after) = field.split_at(1);
        rest = after;
        if conversion == "%" {
            filled.push('%');
            continue;
        }
        let argument = match key {
            Some(key) => Some(operand.get_attr(key)?).filter(|value| !value.is_undefined()),
            None => positional.next(),
        };
        let argument = argument.ok_or_else(|| invalid("a % field has no argument"))?;
        filled += &convert(flags, conversion, argument)?;
    }
    if positional.next().is_some() && operand.kind() != ValueKind::Map {
        return Err(invalid("% has more arguments than its format has fields"));
    }
    Ok(filled + rest)
}

fn convert(flags: &str, conversion: &str, argument: Value) -> Result<String, Error> {
    let (conversion, argument) = match conversion {
        "s" => ("s", printable(&argument).to_string().into()),
        "r" => ("s", format!("{:?}", printable(&argument)).into()),
        "d" | "i" if argument.is_number() && !argument.is_integer() => {
            ("d", (f64::try_from(argument)? as i64).into())
        }
        other => (other, argument),
    };
    format(
        FormatStyle::Printf,
        &format!("%{flags}{conversion}"),
        &[argument],
    )
}
