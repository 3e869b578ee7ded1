//! Reads arguments that are written as literals, and writes them as JSON while they arrive.
//!
//! Gemma writes `{city:<|"|>Oslo<|"|>,days:[1,2]}`, and LFM2 writes Python's
//! `(city='Oslo', days=[1, 2])`. Both nest as JSON does, so one reader serves them.

use serde_json::Value;

use super::search::{Mismatch, after_any, find};
use super::{Fragment, ReplyReader, State, quoted};
use crate::reply::format::CallFormat;
use crate::reply::markers::gemma;

/// Clients' parsers give up on deeper JSON.
const MAX_DEPTH: usize = 100;

#[derive(Clone)]
pub struct LiteralCall {
    format: CallFormat,
    /// The JSON bracket that closes each open object or array.
    open: Vec<char>,
    place: Place,
    has_items: bool,
}

#[derive(Clone, Copy)]
enum Place {
    /// Before a key, an array's item or a closing bracket.
    Item,
    Value,
    /// In a string that this quote ends.
    Text(&'static str),
}

/// The bytes that were read, and the JSON that they give.
type Step = Result<(usize, String), Mismatch>;

impl ReplyReader {
    pub(super) fn read_literals(&mut self, mut call: LiteralCall) -> Option<State> {
        match call.step(&self.unread) {
            Ok((len, json)) => {
                self.take(len);
                self.emit(Fragment::Arguments, &json);
                Some(if call.open.is_empty() {
                    self.end_call(State::BetweenCalls)
                } else {
                    State::Literals(call)
                })
            }
            Err(Mismatch::SoFar) => None,
            // The call stays unfinished, and the rest of it is no content either.
            Err(Mismatch::ForGood) => {
                let at = self.unread.find(call.format.closer())?;
                self.take(at);
                Some(State::BetweenCalls)
            }
        }
    }
}

impl LiteralCall {
    /// The text must be at the bracket that opens the arguments.
    pub fn new(format: CallFormat) -> Self {
        Self {
            format,
            open: Vec::new(),
            place: Place::Value,
            has_items: false,
        }
    }

    fn quotes(&self) -> &'static [&'static str] {
        match self.format {
            CallFormat::Gemma => &[gemma::QUOTE, "\"", "'"],
            _ => &["\"", "'"],
        }
    }

    fn step(&mut self, text: &str) -> Step {
        if let Place::Text(quote) = self.place {
            return self.read_string(text, quote);
        }
        let next = text.trim_start();
        let first = next.chars().next().ok_or(Mismatch::SoFar)?;
        let (len, json) = match self.place {
            Place::Item => self.read_item(next, first)?,
            _ => self.read_value(next, first)?,
        };
        Ok((text.len() - next.len() + len, json))
    }

    fn read_item(&mut self, text: &str, first: char) -> Step {
        let comma = if self.has_items { ", " } else { "" };
        let step = match first {
            ',' => return Ok((1, String::new())),
            '}' | ']' | ')' => {
                self.has_items = true;
                return Ok((1, self.open.pop().into_iter().collect()));
            }
            _ if self.open.last() == Some(&']') => (0, comma.into()),
            _ => {
                let (key, rest) = self.split_key(text)?;
                (
                    text.len() - rest.len(),
                    format!("{comma}{}: ", quoted(&key)),
                )
            }
        };
        self.place = Place::Value;
        Ok(step)
    }

    /// Returns the key, and the text after the sign that follows it.
    fn split_key<'a>(&self, text: &'a str) -> Result<(String, &'a str), Mismatch> {
        if let Some(quote) = self.opening_quote(text)? {
            let mut key = String::new();
            let mut rest = &text[quote.len()..];
            while !rest.starts_with(quote) {
                let (piece, len) = string_piece(rest, quote)?;
                key += &piece;
                rest = &rest[len..];
            }
            return Ok((
                key,
                after_any(rest[quote.len()..].trim_start(), &[":", "="])?,
            ));
        }
        let is_keyword = self.format == CallFormat::Pythonic && self.open.len() == 1;
        let sign = if is_keyword { '=' } else { ':' };
        let end = text
            .find([sign, ',', '<', '}', ')'])
            .ok_or(Mismatch::SoFar)?;
        let rest = text[end..].strip_prefix(sign).ok_or(Mismatch::ForGood)?;
        Ok((text[..end].trim_end().into(), rest))
    }

    fn opening_quote(&self, text: &str) -> Result<Option<&'static str>, Mismatch> {
        if after_any(text, self.quotes()) == Err(Mismatch::SoFar) {
            return Err(Mismatch::SoFar);
        }
        Ok(self
            .quotes()
            .iter()
            .copied()
            .find(|quote| text.starts_with(quote)))
    }

    fn read_value(&mut self, text: &str, first: char) -> Step {
        if let Some(quote) = self.opening_quote(text)? {
            self.place = Place::Text(quote);
            return Ok((quote.len(), "\"".into()));
        } else if matches!(first, '{' | '[' | '(') {
            if self.open.len() == MAX_DEPTH {
                return Err(Mismatch::ForGood);
            }
            let is_object = first == '{' || self.open.is_empty();
            self.open.push(if is_object { '}' } else { ']' });
            self.place = Place::Item;
            self.has_items = false;
            return Ok((1, if is_object { "{" } else { "[" }.into()));
        }
        let len = text
            .find([',', '}', ']', ')', '<'])
            .ok_or(Mismatch::SoFar)?;
        let json = match text[..len].trim_end() {
            "" => return Err(Mismatch::ForGood),
            "True" => "true".into(),
            "False" => "false".into(),
            "None" => "null".into(),
            word if word.parse::<Value>().is_ok() => word.into(),
            word => quoted(word),
        };
        self.end_value();
        Ok((len, json))
    }

    fn end_value(&mut self) {
        self.place = Place::Item;
        self.has_items = true;
    }

    fn read_string(&mut self, text: &str, quote: &'static str) -> Step {
        let (piece, len) = match text.strip_prefix(quote) {
            None => string_piece(text, quote)?,
            Some(rest) => {
                // LFM2's template does not escape quotes, so `'it's'` is one string.
                let next = rest.trim_start().chars().next();
                if quote == gemma::QUOTE || ",)]}".contains(next.ok_or(Mismatch::SoFar)?) {
                    self.end_value();
                    return Ok((quote.len(), "\"".into()));
                }
                (quote.into(), quote.len())
            }
        };
        let escaped = quoted(&piece);
        Ok((len, escaped[1..escaped.len() - 1].into()))
    }
}

/// The next part of a string's text, before its closing `quote`, and the bytes that spell it.
fn string_piece(text: &str, quote: &str) -> Result<(String, usize), Mismatch> {
    let has_escapes = quote != gemma::QUOTE;
    if has_escapes && text.starts_with('\\') {
        return unescape(text);
    }
    let stops = [quote, "\\"];
    match find(text, if has_escapes { &stops } else { &stops[..1] }) {
        (0, _) => Err(Mismatch::SoFar),
        (len, _) => Ok((text[..len].into(), len)),
    }
}

/// Reads an escape of Python's or of JSON's. As in Python, an unknown one keeps its backslash.
fn unescape(text: &str) -> Result<(String, usize), Mismatch> {
    let letter = text[1..].chars().next().ok_or(Mismatch::SoFar)?;
    let (character, len) = match letter {
        'n' => (Some('\n'), 2),
        'r' => (Some('\r'), 2),
        't' => (Some('\t'), 2),
        'b' => (Some('\x08'), 2),
        'f' => (Some('\x0c'), 2),
        '\\' | '\'' | '"' | '/' => (Some(letter), 2),
        'x' => (hex(&text[2..], 2)?.and_then(char::from_u32), 4),
        'U' => (hex(&text[2..], 8)?.and_then(char::from_u32), 10),
        'u' => match hex(&text[2..], 4)? {
            Some(high @ 0xd800..0xdc00) => (surrogate_pair(high, &text[6..])?, 12),
            code => (code.and_then(char::from_u32), 6),
        },
        _ => (None, 0),
    };
    Ok(character.map_or(("\\".into(), 1), |character| (character.into(), len)))
}

fn hex(text: &str, digits: usize) -> Result<Option<u32>, Mismatch> {
    let found = text
        .bytes()
        .take(digits)
        .take_while(u8::is_ascii_hexdigit)
        .count();
    if found == digits {
        Ok(u32::from_str_radix(&text[..digits], 16).ok())
    } else if found == text.len() {
        Err(Mismatch::SoFar)
    } else {
        Ok(None)
    }
}

fn surrogate_pair(high: u32, text: &str) -> Result<Option<char>, Mismatch> {
    let low = match after_any(text, &["\\u"]) {
        Err(Mismatch::ForGood) => None,
        digits => hex(digits?, 4)?,
    };
    Ok(low.and_then(|low| char::decode_utf16([high as u16, low as u16]).next()?.ok()))
}
