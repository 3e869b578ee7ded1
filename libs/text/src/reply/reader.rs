//! Splits a reply into reasoning, content and tool calls as it streams. The result does not depend
//! on where the text was cut into pieces.

use std::sync::Arc;

use serde_json::Value;

use super::format::{
    AROUND_CALL_MARKERS, CallFormat, HERMES_CALL_END, MISTRAL_CALLS, THINKING_MARKERS, Thinking,
    Tool,
};
use super::json_scan::{JsonEvent, JsonScanner};
use super::xml;

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];
const MAX_NAME_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fragment {
    Reasoning(String),
    Content(String),
    /// A call begins, of the tool with this name.
    Call(String),
    /// More of the last call's JSON.
    Arguments(String),
}

#[derive(Clone)]
enum State {
    Start,
    /// In reasoning, which this marker ends.
    Thinking(&'static str),
    /// At the start of the content. Llama's calls can begin here without a marker.
    ContentStart,
    Text,
    /// After a marker or a call, where another may begin.
    BetweenCalls,
    /// In a call's object, while its name or its arguments are not known.
    CallStart(JsonScanner),
    /// In arguments that end at this depth.
    Arguments(JsonScanner, usize),
    /// In a call's object, after its arguments.
    CallEnd(JsonScanner),
    /// In an XML call. It holds the tool's index if the tool is known, and the number of parameters
    /// so far.
    XmlParameters(Option<usize>, usize),
    /// In the value of the XML parameter `key`.
    XmlValue {
        tool: Option<usize>,
        count: usize,
        key: String,
        has_begun: bool,
    },
    /// After the only call that was allowed.
    Done,
}

#[derive(Clone)]
pub struct ReplyReader {
    format: Option<CallFormat>,
    tools: Arc<[Tool]>,
    one_call: bool,
    is_json: bool,
    state: State,
    unread: String,
    /// Text that looks like the start of a call. It becomes content if no call follows.
    call_prefix: String,
    /// Set at the start of a part, where white space is dropped.
    trims_next_text: bool,
    follows_call: bool,
    calls_begun: usize,
    calls_ended: usize,
    out: Vec<Fragment>,
}

/// Finds the first of `markers` and its offset. Without one, the offset is that of a marker that
/// may have begun at the end of the text, or else the text's length.
fn find(text: &str, markers: &[&'static str]) -> (usize, Option<&'static str>) {
    let whole = markers
        .iter()
        .filter_map(|marker| Some((text.find(marker)?, Some(*marker))))
        .min();
    let begun = |marker: &&str| {
        (1..marker.len())
            .rfind(|len| text.ends_with(&marker[..*len]))
            .map(|len| text.len() - len)
    };
    whole.unwrap_or_else(|| {
        let undecided_from = markers.iter().filter_map(begun).min();
        (undecided_from.unwrap_or(text.len()), None)
    })
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

impl ReplyReader {
    /// Without a `format`, calls are not looked for.
    pub fn new(
        thinking: Thinking,
        format: Option<CallFormat>,
        tools: Arc<[Tool]>,
        one_call: bool,
    ) -> Self {
        let state = match thinking {
            Thinking::Open([_, close]) => State::Thinking(close),
            _ => State::Start,
        };
        Self {
            format,
            tools,
            one_call,
            is_json: false,
            trims_next_text: matches!(state, State::Thinking(_)),
            state,
            unread: String::new(),
            call_prefix: String::new(),
            follows_call: false,
            calls_begun: 0,
            calls_ended: 0,
            out: Vec::new(),
        }
    }

    /// Says that the content is JSON, in which a marker is part of a string and does not begin a
    /// call.
    pub fn with_json(self, is_json: bool) -> Self {
        Self { is_json, ..self }
    }

    pub fn push(&mut self, text: &str) -> Vec<Fragment> {
        self.unread += text;
        while let Some(next) = self.advance() {
            self.state = next;
        }
        std::mem::take(&mut self.out)
    }

    /// Releases what was held back. If the reply `is_cut` off at the start of a call, that counts
    /// as an unfinished call and not as content.
    pub fn finish(&mut self, is_cut: bool) -> Vec<Fragment> {
        let is_marked = self
            .format
            .into_iter()
            .flat_map(CallFormat::openers)
            .any(|opener| self.call_prefix.contains(opener));
        let rest = std::mem::take(&mut self.call_prefix) + &std::mem::take(&mut self.unread);
        match self.state {
            State::Thinking(_) => self.emit(Fragment::Reasoning, rest.trim_end()),
            State::BetweenCalls | State::CallStart(_) if is_cut && is_marked => {
                self.calls_begun += 1
            }
            State::BetweenCalls | State::CallStart(_) if self.follows_call => {}
            State::Start
            | State::ContentStart
            | State::Text
            | State::BetweenCalls
            | State::CallStart(_) => self.emit(Fragment::Content, &rest),
            _ => {}
        }
        std::mem::take(&mut self.out)
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.state, State::Thinking(_))
    }

    /// Whether nothing more is wanted.
    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    /// How many calls have begun, and how many of those are whole.
    pub fn calls(&self) -> (usize, usize) {
        (self.calls_begun, self.calls_ended)
    }

    fn emit(&mut self, kind: fn(String) -> Fragment, text: &str) {
        let text = if self.trims_next_text {
            text.trim_start()
        } else {
            text
        };
        if !text.is_empty() {
            self.trims_next_text = false;
            self.out.push(kind(text.into()));
        }
    }

    fn take(&mut self, len: usize) -> String {
        self.unread.drain(..len).collect()
    }

    fn begin_call(&mut self, name: &str) {
        self.calls_begun += 1;
        self.follows_call = true;
        self.trims_next_text = false;
        self.call_prefix.clear();
        self.out.push(Fragment::Call(name.trim().into()));
    }

    fn end_call(&mut self, next: State) -> State {
        self.calls_ended += 1;
        if self.one_call { State::Done } else { next }
    }

    /// Gives up on what looked like a call, and emits it and the next `len` bytes as content.
    fn back_to_text(&mut self, len: usize) -> State {
        let call_prefix = std::mem::take(&mut self.call_prefix);
        let text = self.take(len);
        let follows_call = std::mem::take(&mut self.follows_call);
        self.trims_next_text |= follows_call;
        self.emit(
            Fragment::Content,
            &if follows_call {
                text
            } else {
                call_prefix + &text
            },
        );
        State::Text
    }

    /// Passes on text up to the first of `markers`, which it returns. The space before a mark is
    /// left unread.
    fn read_until(
        &mut self,
        markers: &[&'static str],
        kind: fn(String) -> Fragment,
    ) -> Option<&'static str> {
        let (end, marker) = find(&self.unread, markers);
        let text = self.take(if markers.is_empty() {
            end
        } else {
            self.unread[..end].trim_end().len()
        });
        self.emit(kind, &text);
        marker
    }

    /// Returns the next state, or `None` to wait for more text.
    fn advance(&mut self) -> Option<State> {
        let space = self.unread.len() - self.unread.trim_start().len();
        let next = &self.unread[space..];
        match self.state.clone() {
            State::Start => match THINKING_MARKERS
                .into_iter()
                .find(|[open, _]| next.starts_with(open) || open.starts_with(next))
            {
                Some([open, close]) => next.starts_with(open).then(|| {
                    self.unread.drain(..space + open.len());
                    self.trims_next_text = true;
                    State::Thinking(close)
                }),
                None => Some(State::ContentStart),
            },
            State::Thinking(close) => {
                self.read_until(&[close], Fragment::Reasoning)?;
                self.unread.drain(..self.unread.find(close)? + close.len());
                self.trims_next_text = true;
                Some(State::ContentStart)
            }
            State::ContentStart if next.is_empty() && self.format.is_some() => None,
            State::ContentStart
                if self.format == Some(CallFormat::Llama) && next.starts_with('{') =>
            {
                Some(State::BetweenCalls)
            }
            State::ContentStart => {
                let opens_call = next.starts_with('<') || next.starts_with("[T");
                if self.is_json && !opens_call {
                    // A lone bracket may still become `[TOOL_CALLS]`.
                    if next == "[" {
                        return None;
                    }
                    self.format = None;
                }
                Some(State::Text)
            }
            State::Text => self
                .read_until(
                    self.format.map_or(&[], CallFormat::openers),
                    Fragment::Content,
                )
                .map(|_| State::BetweenCalls),
            State::BetweenCalls => self.read_between_calls(space),
            State::CallStart(scan) => self.read_call_start(scan),
            State::Arguments(mut scan, depth) => {
                let end = std::iter::from_fn(|| scan.next(&self.unread)).find(|event| {
                    [JsonEvent::Closed(depth), JsonEvent::Unfinished].contains(event)
                });
                let text = self.take(std::mem::take(&mut scan.seen));
                self.emit(Fragment::Arguments, &text);
                self.state = State::Arguments(scan, depth);
                Some(match end? {
                    JsonEvent::Unfinished => State::BetweenCalls,
                    _ => self.end_call(if depth == 0 {
                        State::BetweenCalls
                    } else {
                        State::CallEnd(scan)
                    }),
                })
            }
            State::CallEnd(mut scan) => {
                let end = std::iter::from_fn(|| scan.next(&self.unread))
                    .find(|event| [JsonEvent::Closed(0), JsonEvent::Unfinished].contains(event));
                self.take(std::mem::take(&mut scan.seen));
                self.state = State::CallEnd(scan);
                end.map(|_| State::BetweenCalls)
            }
            State::XmlParameters(tool, count) => self.read_xml_parameter(tool, count),
            State::XmlValue {
                tool,
                count,
                key,
                has_begun,
            } => self.read_xml_value(tool, count, key, has_begun),
            State::Done => None,
        }
    }

    fn read_between_calls(&mut self, space: usize) -> Option<State> {
        let next = &self.unread[space..];
        let format = self.format?;
        let markers = || AROUND_CALL_MARKERS.iter().chain(format.openers());
        let is_named = matches!(format, CallFormat::Mistral | CallFormat::MistralList)
            && self.call_prefix.trim_end().ends_with(MISTRAL_CALLS);
        let skipped = if let Some(rest) = next.strip_prefix("<function=") {
            let Some(name) = rest.split_once('>').map(|(name, _)| name.to_owned()) else {
                return (rest.len() > MAX_NAME_BYTES).then(|| self.back_to_text(self.unread.len()));
            };
            self.unread
                .drain(..space + "<function=>".len() + name.len());
            self.begin_call(&name);
            self.emit(Fragment::Arguments, "{");
            return Some(State::XmlParameters(
                self.tools.iter().position(|tool| tool.name == name.trim()),
                0,
            ));
        } else if let Some(marker) = markers().find(|marker| next.starts_with(**marker)) {
            marker.len()
        } else if markers().any(|marker| marker.starts_with(next)) {
            return None;
        } else if next.starts_with([',', ';', '[', ']']) {
            1
        } else if next.starts_with('{') {
            self.call_prefix.extend(self.unread.drain(..space));
            return Some(State::CallStart(JsonScanner::default()));
        } else if is_named
            && let Some(brace) = next.find('{').filter(|brace| *brace <= MAX_NAME_BYTES)
        {
            let name = next[..brace]
                .split('[')
                .next()
                .unwrap_or_default()
                .to_owned();
            self.unread.drain(..space + brace);
            self.begin_call(&name);
            return Some(State::Arguments(JsonScanner::default(), 0));
        } else {
            return (!is_named || next.len() > MAX_NAME_BYTES).then(|| self.back_to_text(0));
        };
        self.call_prefix
            .extend(self.unread.drain(..space + skipped));
        Some(
            if self.follows_call && self.call_prefix.ends_with(HERMES_CALL_END) {
                self.back_to_text(0)
            } else {
                State::BetweenCalls
            },
        )
    }

    /// Without a marker, only a known tool's name tells a call from other JSON.
    fn name_in<'a>(&self, call: &'a Value) -> Option<&'a str> {
        let is_marked = self.format != Some(CallFormat::Llama) || self.call_prefix.contains('<');
        call["name"]
            .as_str()
            .filter(|name| is_marked || self.tools.iter().any(|tool| tool.name == *name))
    }

    fn read_call_start(&mut self, mut scan: JsonScanner) -> Option<State> {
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
                self.take(std::mem::take(&mut scan.seen));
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

    fn read_xml_parameter(&mut self, tool: Option<usize>, count: usize) -> Option<State> {
        let (at, marker) = find(
            &self.unread,
            &["<parameter=", "</function>", "</tool_call>"],
        );
        let start = at + marker?.len();
        if marker != Some("<parameter=") {
            self.take(start);
            self.emit(Fragment::Arguments, "}");
            return Some(self.end_call(State::BetweenCalls));
        }
        let (key, rest) = self.unread[start..]
            .split_once('>')
            .filter(|(_, rest)| !rest.is_empty())?;
        let key = key.trim().to_owned();
        let left = rest.strip_prefix('\n').unwrap_or(rest).len();
        self.take(self.unread.len() - left);
        self.emit(
            Fragment::Arguments,
            &format!("{}{}: ", if count > 0 { ", " } else { "" }, quoted(&key)),
        );
        Some(State::XmlValue {
            tool,
            count,
            key,
            has_begun: false,
        })
    }

    fn read_xml_value(
        &mut self,
        tool: Option<usize>,
        count: usize,
        key: String,
        has_begun: bool,
    ) -> Option<State> {
        let tools = self.tools.clone();
        let root = tool.map_or(&Value::Null, |tool| &tools[tool].parameters);
        let types = xml::types(&root["properties"][&key], root);
        let (end, marker) = find(&self.unread, &["\n</parameter>", "</parameter>"]);
        // A value that can only be a string is passed on as it arrives.
        let json = if !types.is_empty() && types.iter().all(|name| *name == "string") {
            let escaped = quoted(&self.take(end));
            escaped[usize::from(has_begun)..escaped.len() - usize::from(marker.is_none())]
                .to_owned()
        } else {
            // Any other value can be converted only once it is whole.
            marker?;
            let allowed = xml::enum_values(&root["properties"][&key], root);
            xml::to_json(&self.take(end), &types, &allowed).to_string()
        };
        self.emit(Fragment::Arguments, &json);
        self.state = State::XmlValue {
            tool,
            count,
            key,
            has_begun: true,
        };
        self.take(marker?.len());
        Some(State::XmlParameters(tool, count + 1))
    }
}
