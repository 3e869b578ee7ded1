//! Reads calls that put each parameter in XML tags, and writes their arguments as JSON.

use serde_json::Value;

use super::search::find;
use super::{Fragment, ReplyReader, State, quoted};
use crate::reply::format::CallFormat;
use crate::reply::xml::{self, Tags};

#[derive(Clone)]
pub struct XmlCall {
    format: CallFormat,
    /// Its index, if the tool is known.
    tool: Option<usize>,
    parameters_read: usize,
    /// The key whose value is being read.
    key: Option<String>,
    has_sent_value: bool,
}

impl XmlCall {
    pub fn new(format: CallFormat, tool: Option<usize>) -> Self {
        Self {
            format,
            tool,
            parameters_read: 0,
            key: None,
            has_sent_value: false,
        }
    }
}

/// How much of the unread text is known to belong to a value.
struct ValueExtent {
    len: usize,
    /// The length of what closes the value, once it is known to end there.
    closing_len: Option<usize>,
}

impl ReplyReader {
    pub(super) fn read_xml(&mut self, call: XmlCall) -> Option<State> {
        match call.key.clone() {
            None => self.read_xml_key(call),
            Some(key) => self.read_xml_value(call, &key),
        }
    }

    fn read_xml_key(&mut self, call: XmlCall) -> Option<State> {
        let tags = Tags::of(call.format);
        let [call_end, closer] = tags.call_ends;
        let (at, marker) = find(&self.unread, &[tags.key_start, call_end, closer]);
        let marker = marker?;
        if marker != tags.key_start {
            // The closer is left for the reader of the text between calls.
            self.take(if marker == closer {
                at
            } else {
                at + marker.len()
            });
            self.emit(Fragment::Arguments, "}");
            return Some(self.end_call(State::BetweenCalls));
        }
        let (key, rest) = self.unread[at + marker.len()..].split_once(tags.key_end)?;
        let (_, rest) = rest.split_once(tags.value_start)?;
        if rest.is_empty() {
            return None;
        }
        let key = key.trim().trim_matches(['"', '\'']).to_owned();
        let left = rest.strip_prefix(tags.padding).unwrap_or(rest).len();
        self.take(self.unread.len() - left);
        let comma = if call.parameters_read > 0 { ", " } else { "" };
        self.emit(Fragment::Arguments, &format!("{comma}{}: ", quoted(&key)));
        Some(State::Xml(XmlCall {
            key: Some(key),
            has_sent_value: false,
            ..call
        }))
    }

    fn read_xml_value(&mut self, call: XmlCall, key: &str) -> Option<State> {
        let tools = self.tools.clone();
        let root = call
            .tool
            .map_or(&Value::Null, |tool| &tools[tool].parameters);
        let schema = &root["properties"][key];
        let types = xml::types(schema, root);
        let ValueExtent { len, closing_len } = self.value_extent(call.format, root, key);
        // A value that can only be a string is passed on as it arrives.
        let json = if !types.is_empty() && types.iter().all(|name| *name == "string") {
            let escaped = quoted(&self.take(len));
            let start = usize::from(call.has_sent_value);
            escaped[start..escaped.len() - usize::from(closing_len.is_none())].to_owned()
        } else {
            // Any other value can be converted only once it is whole.
            closing_len?;
            xml::to_json(&self.take(len), &types, &xml::enum_values(schema, root)).to_string()
        };
        self.emit(Fragment::Arguments, &json);
        let Some(closing_len) = closing_len else {
            self.state = State::Xml(XmlCall {
                has_sent_value: true,
                ..call
            });
            return None;
        };
        self.take(closing_len);
        let parameters_read = call.parameters_read + 1;
        Some(State::Xml(XmlCall {
            key: None,
            parameters_read,
            ..call
        }))
    }

    /// Models sometimes forget a value's closing tag. The value then ends where another of the
    /// tool's parameters begins on a new line, or where the call ends.
    fn value_extent(&self, format: CallFormat, root: &Value, key: &str) -> ValueExtent {
        let tags = Tags::of(format);
        let text = &self.unread;
        let next_key = ["\n", tags.key_start].concat();
        let markers = [
            tags.value_end,
            &next_key,
            tags.call_ends[0],
            tags.call_ends[1],
        ];
        let mut from = 0;
        loop {
            let (offset, marker) = find(&text[from..], &markers);
            let at = from + offset;
            let after = &text[at + marker.map_or(0, str::len)..];
            let ends_here = match marker {
                None => None,
                Some(marker) if marker == tags.value_end => Some(true),
                Some(marker) if marker == next_key => starts_other_key(after, &tags, root, key),
                Some(_) => self.ends_call(after, &tags),
            };
            // A line break before the next key is that key's own.
            let padding = if marker == Some(&next_key) {
                ""
            } else {
                tags.padding
            };
            let len = text[..at].strip_suffix(padding).map_or(at, str::len);
            let tag_len = marker
                .filter(|marker| *marker == tags.value_end)
                .map_or(0, str::len);
            match ends_here {
                Some(false) => from = at + 1,
                _ => {
                    let closing_len = ends_here.map(|_| at - len + tag_len);
                    return ValueExtent { len, closing_len };
                }
            }
        }
    }

    /// A call's end is only text if the value is closed later, before another parameter begins.
    /// `None` if that is not known yet.
    fn ends_call(&self, after: &str, tags: &Tags) -> Option<bool> {
        match find(after, &[tags.value_end, tags.key_start]) {
            (_, Some(marker)) => Some(marker != tags.value_end),
            (_, None) => self.has_ended.then_some(true),
        }
    }
}

/// Whether `text` starts with one of the tool's other keys. `None` if that is not known yet.
fn starts_other_key(text: &str, tags: &Tags, root: &Value, current: &str) -> Option<bool> {
    let keys = root["properties"].as_object().into_iter().flatten();
    let mut answer = Some(false);
    for (key, _) in keys.filter(|(key, _)| *key != current) {
        let written = [tags.key_quote, key, tags.key_quote, tags.key_end].concat();
        if text.starts_with(&written) {
            return Some(true);
        } else if written.starts_with(text) {
            answer = None;
        }
    }
    answer
}
