//! Reads the markers around calls, up to the point where a call's arguments begin.

use super::json_scan::JsonScanner;
use super::literal_call::LiteralCall;
use super::search::{Mismatch, after_any};
use super::xml_call::XmlCall;
use super::{Fragment, MAX_NAME_BYTES, ReplyReader, State};
use crate::reply::format::{CallFormat, CallHead};
use crate::reply::markers::mistral;

/// Returns the tool's name, and the text from its arguments on.
fn split_head<'a>(text: &'a str, head: &CallHead) -> Result<(&'a str, &'a str), Mismatch> {
    let text = after_any(text, &[head.before_name])?.trim_start();
    let ends_name = |c: char| {
        let starts_arguments = head.arguments.iter().any(|start| start.starts_with(c));
        c.is_whitespace() || "<>[]{}".contains(c) || starts_arguments
    };
    let end = text.find(ends_name);
    if end.unwrap_or(text.len()) > MAX_NAME_BYTES {
        return Err(Mismatch::ForGood);
    }
    let (name, rest) = text.split_at(end.ok_or(Mismatch::SoFar)?);
    let name = name.trim_matches(['"', '\'']);
    if name.is_empty() {
        return Err(Mismatch::ForGood);
    }
    let rest = after_any(rest.trim_start(), &[head.after_name])?.trim_start();
    if !head.arguments.is_empty() {
        after_any(rest, head.arguments)?;
    }
    Ok((name, rest))
}

impl ReplyReader {
    pub(super) fn follows_opener(&self) -> bool {
        let mut openers = self.format.into_iter().flat_map(CallFormat::openers);
        openers.any(|opener| self.call_prefix.contains(opener))
    }

    /// The unread text starts with `space` bytes of white space.
    pub(super) fn read_between_calls(&mut self, space: usize) -> Option<State> {
        let format = self.format?;
        let next = &self.unread[space..];
        if next.starts_with([',', ';']) {
            return Some(self.skip_between_calls(format, space + 1));
        }
        let markers = [format.openers(), format.separators(), &[format.closer()]].concat();
        let marker = after_any(next, &markers).map(|rest| next.len() - rest.len());
        // The fence that closes DeepSeek's arguments is no name.
        if let Some(head) = format.head().filter(|_| !next.starts_with('`')) {
            match split_head(next, &head) {
                Ok((name, rest)) => {
                    let name = name.to_owned();
                    self.take(self.unread.len() - rest.len());
                    return Some(self.begin_named_call(format, &name));
                }
                Err(Mismatch::SoFar) => return None,
                Err(Mismatch::ForGood) => {}
            }
        }
        match marker {
            Ok(len) => Some(self.skip_between_calls(format, space + len)),
            Err(Mismatch::SoFar) => None,
            _ if next.starts_with(['[', ']']) => Some(self.skip_between_calls(format, space + 1)),
            _ if next.starts_with('{') => {
                self.call_prefix.extend(self.unread.drain(..space));
                Some(State::CallStart(JsonScanner::default()))
            }
            _ if self.call_prefix.trim_end().ends_with(mistral::CALLS) => {
                self.read_mistral_name(space)
            }
            _ => Some(self.back_to_text(0)),
        }
    }

    fn skip_between_calls(&mut self, format: CallFormat, len: usize) -> State {
        self.call_prefix.extend(self.unread.drain(..len));
        if self.follows_call && self.call_prefix.ends_with(format.closer()) {
            self.back_to_text(0)
        } else {
            State::BetweenCalls
        }
    }

    fn begin_named_call(&mut self, format: CallFormat, name: &str) -> State {
        self.begin_call(name);
        match format {
            CallFormat::DeepSeekV3 | CallFormat::DeepSeekV31 => {
                State::Arguments(JsonScanner::default(), 0)
            }
            CallFormat::Gemma | CallFormat::Pythonic => State::Literals(LiteralCall::new(format)),
            _ => {
                self.emit(Fragment::Arguments, "{");
                let tool = self.tools.iter().position(|tool| tool.name == name);
                State::Xml(XmlCall::new(format, tool))
            }
        }
    }

    /// An id may stand between the name and the arguments.
    fn read_mistral_name(&mut self, space: usize) -> Option<State> {
        let next = &self.unread[space..];
        let Some(brace) = next.find('{').filter(|brace| *brace <= MAX_NAME_BYTES) else {
            return (next.len() > MAX_NAME_BYTES).then(|| self.back_to_text(0));
        };
        let name = next[..brace].split('[').next()?.to_owned();
        self.take(space + brace);
        self.begin_call(&name);
        Some(State::Arguments(JsonScanner::default(), 0))
    }
}
