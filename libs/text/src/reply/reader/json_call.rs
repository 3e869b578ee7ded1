//! Reads calls and arguments that are written in JSON.

use std::{iter, mem};

use serde_json::Value;

use super::json_scan::{JsonEvent, JsonScanner};
use super::{Fragment, MAX_NAME_BYTES, ReplyReader, State};
use crate::reply::format::CallFormat;

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

impl ReplyReader {
    /// Without a marker, only a known tool's name tells a call from other JSON.
    fn name_in<'a>(&self, call: &'a Value) -> Option<&'a str> {
        let may_be_bare = matches!(self.format, Some(CallFormat::Llama | CallFormat::Phi));
        let is_marked = !may_be_bare || self.call_prefix.contains('<');
        call["name"]
            .as_str()
            .filter(|name| is_marked || self.tools.iter().any(|tool| tool.name == *name))
    }

    pub(super) fn read_call_start(&mut self, mut scan: JsonScanner) -> Option<State> {
        let event = scan.next(&self.unread);
        self.state = State::CallStart(scan);
        let seen = &self.unread[..scan.seen];
        match event? {
            // As a rule the name comes first, and then the arguments can be passed on as they come.
            JsonEvent::Opened(2) if seen.ends_with('{') && seen.len() < 2 * MAX_NAME_BYTES => {
                let call: Value = serde_json::from_str(&format!("{seen}}}}}")).unwrap_or_default();
                let last_key = call
                    .as_object()
                    .and_then(|fields| fields.keys().next_back());
                let Some(name) = self
                    .name_in(&call)
                    .filter(|_| last_key.is_some_and(|key| ARGUMENT_KEYS.contains(&key.as_str())))
                else {
                    return Some(State::CallStart(scan));
                };
                self.take(mem::take(&mut scan.seen));
                self.begin_call(name);
                self.emit(Fragment::Arguments, "{");
                Some(State::Arguments(scan, 1))
            }
            JsonEvent::Closed(0) => {
                let whole: Value = serde_json::from_str(seen).unwrap_or_default();
                let call = whole
                    .get("function")
                    .filter(|inner| inner.is_object())
                    .unwrap_or(&whole);
                let Some(name) = self.name_in(call) else {
                    return Some(self.back_to_text(scan.seen));
                };
                self.take(scan.seen);
                self.begin_call(name);
                let arguments = match ARGUMENT_KEYS.iter().find_map(|key| call.get(key)) {
                    None | Some(Value::Null) => "{}".into(),
                    Some(Value::String(encoded)) => encoded.clone(),
                    Some(other) => other.to_string(),
                };
                self.emit(Fragment::Arguments, &arguments);
                Some(self.end_call(State::BetweenCalls))
            }
            JsonEvent::Unfinished => Some(self.back_to_text(scan.seen)),
            _ => Some(State::CallStart(scan)),
        }
    }

    pub(super) fn read_arguments(&mut self, mut scan: JsonScanner, depth: usize) -> Option<State> {
        let end = iter::from_fn(|| scan.next(&self.unread))
            .find(|event| [JsonEvent::Closed(depth), JsonEvent::Unfinished].contains(event));
        let text = self.take(mem::take(&mut scan.seen));
        self.emit(Fragment::Arguments, &text);
        self.state = State::Arguments(scan, depth);
        let after_call = match self.format {
            Some(CallFormat::Harmony) => State::Header,
            _ => State::BetweenCalls,
        };
        Some(match end? {
            JsonEvent::Unfinished => after_call,
            _ if depth == 0 => self.end_call(after_call),
            _ => self.end_call(State::CallEnd(scan)),
        })
    }

    pub(super) fn read_call_end(&mut self, mut scan: JsonScanner) -> Option<State> {
        let end = iter::from_fn(|| scan.next(&self.unread))
            .find(|event| [JsonEvent::Closed(0), JsonEvent::Unfinished].contains(event));
        self.take(mem::take(&mut scan.seen));
        self.state = State::CallEnd(scan);
        end.map(|_| State::BetweenCalls)
    }
}
