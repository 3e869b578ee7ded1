//! Reads gpt-oss's Harmony format, in which reasoning, content and calls are separate messages.
//!
//! A message is `<|start|>assistant<|channel|>CHANNEL<|message|>TEXT<|end|>`. A call has the
//! recipient `to=functions.NAME` before or after its channel.

use super::json_scan::JsonScanner;
use super::search::{Mismatch, after_any, find};
use super::{Fragment, MAX_NAME_BYTES, ReplyReader, State};
use crate::reply::markers::harmony::{CHANNEL, CONSTRAIN, END, MESSAGE, START};

const MAX_HEADER_BYTES: usize = 2 * MAX_NAME_BYTES;
const HEADER_STARTS: [&str; 6] = [START, CHANNEL, CONSTRAIN, MESSAGE, END, "to="];

#[derive(Clone, Copy, PartialEq)]
pub enum Channel {
    Analysis,
    /// Also the commentary that announces a call, since that is meant for the user too.
    Final,
}

impl Channel {
    pub fn fragment(self) -> fn(String) -> Fragment {
        match self {
            Self::Analysis => Fragment::Reasoning,
            Self::Final => Fragment::Content,
        }
    }
}

fn word_after<'a>(header: &'a str, lead: &str) -> Option<&'a str> {
    let (_, rest) = header.split_once(lead)?;
    rest.split(|c: char| c.is_whitespace() || c == '<').next()
}

impl ReplyReader {
    pub(super) fn read_header(&mut self) -> Option<State> {
        match after_any(self.unread.trim_start(), &HEADER_STARTS) {
            Ok(_) => {}
            Err(Mismatch::SoFar) => return None,
            Err(Mismatch::ForGood) => return Some(State::Message(Channel::Final)),
        }
        let (len, marker) = find(&self.unread, &[MESSAGE]);
        if len > MAX_HEADER_BYTES {
            return Some(State::Message(Channel::Final));
        }
        let header = self.take(len + marker?.len());
        let recipient = word_after(&header, "to=");
        if let Some(name) = recipient.and_then(|recipient| self.tool_addressed_as(recipient)) {
            self.begin_call(name);
            return Some(State::Arguments(JsonScanner::default(), 0));
        }
        // A message to a tool that was not offered, such as `python`, is no answer to the user.
        let is_analysis = word_after(&header, CHANNEL) == Some("analysis") || recipient.is_some();
        let channel = if is_analysis {
            Channel::Analysis
        } else {
            Channel::Final
        };
        if self.used_channels.contains(&channel) {
            self.emit(channel.fragment(), "\n\n");
        } else {
            self.used_channels.push(channel);
        }
        Some(State::Message(channel))
    }

    fn tool_addressed_as<'a>(&self, recipient: &'a str) -> Option<&'a str> {
        self.format?;
        let is_offered = self.tools.iter().any(|tool| tool.name == recipient);
        let name = recipient.strip_prefix("functions.");
        name.or(is_offered.then_some(recipient))
            .filter(|name| !name.is_empty())
    }

    pub(super) fn read_message(&mut self, channel: Channel) -> Option<State> {
        let is_json = self.is_json && channel == Channel::Final;
        let (len, marker) = find(&self.unread, if is_json { &[] } else { &[END] });
        let text = self.take(len);
        self.emit(channel.fragment(), &text);
        self.take(marker?.len());
        Some(State::Header)
    }

    /// `rest` is the header in which the reply ended.
    pub(super) fn finish_header(&mut self, rest: &str, is_cut: bool) {
        if rest.contains("to=functions.") {
            self.calls_begun += usize::from(self.format.is_some());
        } else if !is_cut && !rest.trim().is_empty() && !rest.contains("<|") {
            self.emit(Fragment::Content, rest);
        }
    }
}
