//! The methods of Python's strings and lists that minijinja's own `pycompat` lacks.

use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};
use minijinja_contrib::pycompat;

use super::invalid;
use crate::chat::control_marks;

const MAX_WIDTH: i64 = 1 << 16;

pub fn call(
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let Some(text) = value.as_str() else {
        return match method {
            "index" if value.kind() == ValueKind::Seq => index_of_item(value, args),
            _ => pycompat::unknown_method_callback(state, value, method, args),
        };
    };
    let unmarked = unmark_needle(text, method, args);
    let args = unmarked.as_deref().unwrap_or(args);
    match method {
        "split" => split(text, args, false),
        "rsplit" => split(text, args, true),
        "partition" => partition(text, args, false),
        "rpartition" => partition(text, args, true),
        "find" | "rfind" => Ok(find(text, args, method == "rfind")?.unwrap_or(-1).into()),
        "index" | "rindex" => {
            let found = find(text, args, method == "rindex")?;
            found
                .map(Value::from)
                .ok_or_else(|| invalid("index: the string has no such part"))
        }
        "removeprefix" => {
            let (prefix,): (&str,) = from_args(args)?;
            Ok(text.strip_prefix(prefix).unwrap_or(text).into())
        }
        "removesuffix" => {
            let (suffix,): (&str,) = from_args(args)?;
            Ok(text.strip_suffix(suffix).unwrap_or(text).into())
        }
        "ljust" | "rjust" | "center" | "zfill" => pad(text, method, args),
        _ => pycompat::unknown_method_callback(state, value, method, args),
    }
}

/// Lets a template find a reasoning marker in a client's text. No call that has another marked
/// argument qualifies, since it could put a control token where the client wrote the marker.
fn unmark_needle(text: &str, method: &str, args: &[Value]) -> Option<Vec<Value>> {
    let (needle, others) = args.split_first()?;
    let marker = control_marks::reasoning_marker(needle.as_str()?)?;
    let mut texts = others.iter().filter_map(Value::as_str).chain([text]);
    let is_search = method != "format" && !texts.any(control_marks::has_marks);
    is_search.then(|| [&[Value::from(marker)], others].concat())
}

fn split(text: &str, args: &[Value], from_right: bool) -> Result<Value, Error> {
    let (separator, limit, options): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
    let separator = separator.or(options.get("sep")?);
    let limit = limit
        .or(options.get("maxsplit")?)
        .and_then(|limit| usize::try_from(limit).ok());
    let pieces = limit.map_or(usize::MAX, |limit| limit.saturating_add(1));
    options.assert_all_used()?;
    let mut parts: Vec<_> = match separator {
        Some("") => return Err(invalid("split: the separator is empty")),
        Some(separator) if from_right => text.rsplitn(pieces, separator).collect(),
        Some(separator) => text.splitn(pieces, separator).collect(),
        None => split_words(text, pieces, from_right),
    };
    if from_right {
        parts.reverse();
    }
    Ok(parts.into_iter().collect())
}

/// The words in the order in which they are cut off. The last of `pieces` is all that is left.
fn split_words(mut text: &str, pieces: usize, from_right: bool) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        text = if from_right {
            text.trim_end()
        } else {
            text.trim_start()
        };
        let cut = match from_right {
            true => text
                .rsplit_once(char::is_whitespace)
                .map(|(rest, word)| (word, rest)),
            false => text.split_once(char::is_whitespace),
        };
        let Some((word, rest)) = cut.filter(|_| words.len() + 1 < pieces) else {
            words.extend(Some(text).filter(|last| !last.is_empty()));
            return words;
        };
        words.push(word);
        text = rest;
    }
}

fn partition(text: &str, args: &[Value], from_right: bool) -> Result<Value, Error> {
    let (separator,): (&str,) = from_args(args)?;
    if separator.is_empty() {
        return Err(invalid("partition: the separator is empty"));
    }
    let halves = if from_right {
        text.rsplit_once(separator)
    } else {
        text.split_once(separator)
    };
    let parts = match halves {
        Some((before, after)) => [before, separator, after],
        None if from_right => ["", "", text],
        None => [text, "", ""],
    };
    Ok(Tuple::from(parts.map(Value::from)).into())
}

/// The bounds of a search in `len` items, which count from the end if they are negative.
fn bounds(start: Option<i64>, end: Option<i64>, len: usize) -> (usize, usize) {
    let len = len as i64;
    let resolve = |index: i64| {
        if index < 0 {
            (index + len).max(0)
        } else {
            index
        }
    };
    (
        resolve(start.unwrap_or(0)) as usize,
        resolve(end.unwrap_or(len)).min(len) as usize,
    )
}

/// Positions count characters.
fn find(text: &str, args: &[Value], from_right: bool) -> Result<Option<i64>, Error> {
    let (needle, start, end): (&str, Option<i64>, Option<i64>) = from_args(args)?;
    let (start, end) = bounds(start, end, text.chars().count());
    if start > end {
        return Ok(None);
    }
    let offset = |position| {
        text.char_indices()
            .nth(position)
            .map_or(text.len(), |(at, _)| at)
    };
    let part = &text[offset(start)..offset(end)];
    let found = if from_right {
        part.rfind(needle)
    } else {
        part.find(needle)
    };
    Ok(found.map(|at| (start + part[..at].chars().count()) as i64))
}

fn index_of_item(list: &Value, args: &[Value]) -> Result<Value, Error> {
    let (wanted, start, end): (&Value, Option<i64>, Option<i64>) = from_args(args)?;
    let (start, end) = bounds(start, end, list.len().unwrap_or(0));
    let found = list
        .try_iter()?
        .take(end)
        .skip(start)
        .position(|item| item == *wanted);
    found
        .map(|index| Value::from(start + index))
        .ok_or_else(|| invalid("index: the list has no such item"))
}

fn pad(text: &str, method: &str, args: &[Value]) -> Result<Value, Error> {
    let (width, fill): (i64, Option<char>) = from_args(args)?;
    if width > MAX_WIDTH {
        return Err(invalid("a string is padded to an impossible width"));
    }
    let width = width.max(0) as usize;
    let missing = width.saturating_sub(text.chars().count());
    if method == "zfill" {
        let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
        return Ok([sign, &"0".repeat(missing), digits].concat().into());
    }
    let left = match method {
        "ljust" => 0,
        "rjust" => missing,
        // Python puts an odd character on the left only if the width is odd too.
        _ => (missing + width % 2) / 2,
    };
    let fill = fill.unwrap_or(' ').to_string();
    Ok([&fill.repeat(left), text, &fill.repeat(missing - left)]
        .concat()
        .into())
}
