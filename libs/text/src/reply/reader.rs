//! Splits a reply into its parts as it arrives. The parts do not depend on how the text was cut.

use std::sync::Arc;

use serde_json::Value;

use super::json_scan::{Scan, Turn};
use super::{CALL_MARKS, CallFormat, THOUGHT_MARKS, Thinking, Tool, xml};

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];
const LONGEST_NAME: usize = 256;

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
    /// Until this mark.
    Thought(&'static str),
    /// Where Llama's calls begin, which have no marker.
    Lead,
    Text,
    /// After a marker or a call, where another may begin.
    Between,
    /// In a call's object, while its name or its arguments are not known.
    Head(Scan),
    /// In arguments that end at this depth.
    Arguments(Scan, usize),
    /// In a call's object, after its arguments.
    Tail(Scan),
    /// In the XML call of a tool, after so many parameters.
    Parameters(Option<usize>, usize),
    Value {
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
    /// What seemed to lead to a call. It is content if none follows.
    lead: String,
    /// White space is dropped here, at the edge of a part.
    is_at_edge: bool,
    follows_call: bool,
    calls_begun: usize,
    calls_ended: usize,
    out: Vec<Fragment>,
}

/// Where the first of `marks` is, or else where one of them may be about to be.
fn find(text: &str, marks: &[&'static str]) -> (usize, Option<&'static str>) {
    let whole = marks
        .iter()
        .filter_map(|mark| Some((text.find(mark)?, Some(*mark))))
        .min();
    let begun = |mark: &&str| {
        (1..mark.len())
            .rfind(|len| text.ends_with(&mark[..*len]))
            .map(|len| text.len() - len)
    };
    whole.unwrap_or_else(|| {
        (
            marks.iter().filter_map(begun).min().unwrap_or(text.len()),
            None,
        )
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
        let (state, is_at_edge) = match thinking {
            Thinking::Open([_, close]) => (State::Thought(close), true),
            _ => (State::Start, false),
        };
        let (unread, lead, follows_call, calls_begun, calls_ended, out) = Default::default();
        Self {
            format,
            tools,
            one_call,
            is_json: false,
            state,
            unread,
            lead,
            is_at_edge,
            follows_call,
            calls_begun,
            calls_ended,
            out,
        }
    }

    /// If content is held to a schema, a marker within it is part of a string and no call.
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

    /// Releases what was held back. The start of a call is no content if the reply `is_cut` off in it.
    pub fn finish(&mut self, is_cut: bool) -> Vec<Fragment> {
        let is_marked = self
            .format
            .into_iter()
            .flat_map(CallFormat::openers)
            .any(|opener| self.lead.contains(opener));
        let rest = std::mem::take(&mut self.lead) + &std::mem::take(&mut self.unread);
        match self.state {
            State::Thought(_) => self.emit(Fragment::Reasoning, rest.trim_end()),
            State::Between | State::Head(_) if is_cut && is_marked => self.calls_begun += 1,
            State::Between | State::Head(_) if self.follows_call => {}
            State::Start | State::Lead | State::Text | State::Between | State::Head(_) => {
                self.emit(Fragment::Content, &rest)
            }
            _ => {}
        }
        std::mem::take(&mut self.out)
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.state, State::Thought(_))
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
        let text = if self.is_at_edge {
            text.trim_start()
        } else {
            text
        };
        if !text.is_empty() {
            self.is_at_edge = false;
            self.out.push(kind(text.into()));
        }
    }

    fn take(&mut self, len: usize) -> String {
        self.unread.drain(..len).collect()
    }

    fn begin_call(&mut self, name: &str) {
        self.calls_begun = self.calls_begun + 1;
        self.follows_call = true;
        self.is_at_edge = false;
        self.lead.clear();
        self.out.push(Fragment::Call(name.trim().into()));
    }

    fn end_call(&mut self, next: State) -> State {
        self.calls_ended += 1;
        if self.one_call { State::Done } else { next }
    }

    /// What looked like a call is none.
    fn back_to_text(&mut self, len: usize) -> State {
        let lead = std::mem::take(&mut self.lead);
        let text = self.take(len);
        let follows_call = std::mem::take(&mut self.follows_call);
        self.is_at_edge |= follows_call;
        self.emit(
            Fragment::Content,
            &if follows_call { text } else { lead + &text },
        );
        State::Text
    }

    /// Passes on text up to the first of `marks`, which it returns. The space before a mark is left unread.
    fn read_until(
        &mut self,
        marks: &[&'static str],
        kind: fn(String) -> Fragment,
    ) -> Option<&'static str> {
        let (end, mark) = find(&self.unread, marks);
        let text = self.take(if marks.is_empty() {
            end
        } else {
            self.unread[..end].trim_end().len()
        });
        self.emit(kind, &text);
        mark
    }

    /// Returns the next state, or `None` to wait for more text.
    fn advance(&mut self) -> Option<State> {
        let space = self.unread.len() - self.unread.trim_start().len();
        let next = &self.unread[space..];
        match self.state.clone() {
            State::Start => match THOUGHT_MARKS
                .into_iter()
                .find(|[open, _]| next.starts_with(open) || open.starts_with(next))
            {
                Some([open, close]) => next.starts_with(open).then(|| {
                    self.unread.drain(..space + open.len());
                    self.is_at_edge = true;
                    State::Thought(close)
                }),
                None => Some(State::Lead),
            },
            State::Thought(close) => {
                self.read_until(&[close], Fragment::Reasoning)?;
                self.unread.drain(..self.unread.find(close)? + close.len());
                self.is_at_edge = true;
                Some(State::Lead)
            }
            State::Lead if next.is_empty() && self.format.is_some() => None,
            State::Lead if self.format == Some(CallFormat::Llama) && next.starts_with('{') => {
                Some(State::Between)
            }
            State::Lead => {
                let opens_call = next.starts_with('<') || next.starts_with("[T");
                if self.is_json && !opens_call {
                    (next != "[").then_some(())?;
                    self.format = None;
                }
                Some(State::Text)
            }
            State::Text => self
                .read_until(
                    self.format.map_or(&[], CallFormat::openers),
                    Fragment::Content,
                )
                .map(|_| State::Between),
            State::Between => self.between(space),
            State::Head(scan) => self.head(scan),
            State::Arguments(mut scan, depth) => {
                let end = std::iter::from_fn(|| scan.next(&self.unread))
                    .find(|turn| [Turn::Closed(depth), Turn::Broken].contains(turn));
                let text = self.take(std::mem::take(&mut scan.seen));
                self.emit(Fragment::Arguments, &text);
                self.state = State::Arguments(scan, depth);
                Some(match end? {
                    Turn::Broken => State::Between,
                    _ => self.end_call(if depth == 0 {
                        State::Between
                    } else {
                        State::Tail(scan)
                    }),
                })
            }
            State::Tail(mut scan) => {
                let end = std::iter::from_fn(|| scan.next(&self.unread))
                    .find(|turn| [Turn::Closed(0), Turn::Broken].contains(turn));
                self.take(std::mem::take(&mut scan.seen));
                self.state = State::Tail(scan);
                end.map(|_| State::Between)
            }
            State::Parameters(tool, count) => self.parameters(tool, count),
            State::Value {
                tool,
                count,
                key,
                has_begun,
            } => self.value(tool, count, key, has_begun),
            State::Done => None,
        }
    }

    fn between(&mut self, space: usize) -> Option<State> {
        let next = &self.unread[space..];
        let format = self.format?;
        let marks = || CALL_MARKS[..6].iter().chain(format.openers());
        let is_named = matches!(format, CallFormat::Mistral | CallFormat::MistralList)
            && self.lead.trim_end().ends_with(CALL_MARKS[4]);
        let skipped = if let Some(rest) = next.strip_prefix("<function=") {
            let Some((name, _)) = rest
                .split_once('>')
                .map(|(name, rest)| (name.to_owned(), rest))
            else {
                return (rest.len() > LONGEST_NAME).then(|| self.back_to_text(self.unread.len()));
            };
            self.unread
                .drain(..space + "<function=>".len() + name.len());
            self.begin_call(&name);
            self.emit(Fragment::Arguments, "{");
            return Some(State::Parameters(
                self.tools.iter().position(|tool| tool.name == name.trim()),
                0,
            ));
        } else if let Some(mark) = marks().find(|mark| next.starts_with(**mark)) {
            mark.len()
        } else if marks().any(|mark| mark.starts_with(next)) {
            return None;
        } else if next.starts_with([',', ';', '[', ']']) {
            1
        } else if next.starts_with('{') {
            self.lead.extend(self.unread.drain(..space));
            return Some(State::Head(Scan::default()));
        } else if is_named
            && let Some(brace) = next.find('{').filter(|brace| *brace <= LONGEST_NAME)
        {
            let name = next[..brace]
                .split('[')
                .next()
                .unwrap_or_default()
                .to_owned();
            self.unread.drain(..space + brace);
            self.begin_call(&name);
            return Some(State::Arguments(Scan::default(), 0));
        } else {
            return (!is_named || next.len() > LONGEST_NAME).then(|| self.back_to_text(0));
        };
        self.lead.extend(self.unread.drain(..space + skipped));
        Some(if self.follows_call && self.lead.ends_with(CALL_MARKS[1]) {
            self.back_to_text(0)
        } else {
            State::Between
        })
    }

    /// Without a marker, only a known tool's name tells a call from other JSON.
    fn name_in<'a>(&self, call: &'a Value) -> Option<&'a str> {
        let is_marked = self.format != Some(CallFormat::Llama) || self.lead.contains('<');
        call["name"]
            .as_str()
            .filter(|name| is_marked || self.tools.iter().any(|tool| tool.name == *name))
    }

    fn head(&mut self, mut scan: Scan) -> Option<State> {
        let turn = scan.next(&self.unread);
        self.state = State::Head(scan);
        let seen = &self.unread[..scan.seen];
        match turn? {
            // As a rule the name comes first, and then the arguments can be passed on as they come.
            Turn::Opened(2) if seen.ends_with('{') && seen.len() < 2 * LONGEST_NAME => {
                let call: Value = serde_json::from_str(&format!("{seen}}}}}")).unwrap_or_default();
                let last_key = call
                    .as_object()
                    .and_then(|fields| fields.keys().next_back());
                let Some(name) = self
                    .name_in(&call)
                    .filter(|_| last_key.is_some_and(|key| ARGUMENT_KEYS.contains(&key.as_str())))
                else {
                    return Some(State::Head(scan));
                };
                self.take(std::mem::take(&mut scan.seen));
                self.begin_call(name);
                self.emit(Fragment::Arguments, "{");
                Some(State::Arguments(scan, 1))
            }
            Turn::Closed(0) => {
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
                Some(self.end_call(State::Between))
            }
            Turn::Broken => Some(self.back_to_text(scan.seen)),
            _ => Some(State::Head(scan)),
        }
    }

    fn parameters(&mut self, tool: Option<usize>, count: usize) -> Option<State> {
        let (at, mark) = find(
            &self.unread,
            &["<parameter=", "</function>", "</tool_call>"],
        );
        let start = at + mark?.len();
        if mark != Some("<parameter=") {
            self.take(start);
            self.emit(Fragment::Arguments, "}");
            return Some(self.end_call(State::Between));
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
        Some(State::Value {
            tool,
            count,
            key,
            has_begun: false,
        })
    }

    fn value(
        &mut self,
        tool: Option<usize>,
        count: usize,
        key: String,
        has_begun: bool,
    ) -> Option<State> {
        let tools = self.tools.clone();
        let root = tool.map_or(&Value::Null, |tool| &tools[tool].parameters);
        let types = xml::types(&root["properties"][&key], root);
        let (end, mark) = find(&self.unread, &["\n</parameter>", "</parameter>"]);
        // Only what can be nothing but a string is passed on before its end.
        let json = if !types.is_empty() && types.iter().all(|name| *name == "string") {
            let escaped = quoted(&self.take(end));
            escaped[usize::from(has_begun)..escaped.len() - usize::from(mark.is_none())].to_owned()
        } else {
            mark.map(|_| {
                xml::to_json(
                    &self.take(end),
                    &types,
                    &xml::members(&root["properties"][&key], root),
                )
                .to_string()
            })?
        };
        self.emit(Fragment::Arguments, &json);
        self.state = State::Value {
            tool,
            count,
            key,
            has_begun: true,
        };
        self.take(mark?.len());
        Some(State::Parameters(tool, count + 1))
    }
}
