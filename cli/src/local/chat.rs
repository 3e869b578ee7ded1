//! A conversation in the terminal.

use std::io::{IsTerminal, Write};

use jitllm_api::Timings;
use jitllm_gateway::{ApiError, Arrival, Conversation, Generation, Prompt, Registry, Request};
use jitllm_text::Fragment;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;
use serde_json::{Value, json};

use crate::output;

const HELP: &str = "\
/clear        forget the conversation
/system TEXT  set the system message, and forget the rest
/undo         take back the last exchange
/exit         leave, as does Ctrl-D
Ctrl-C stops a reply. End a line with \\ to go on in the next.";

/// On stderr, so that a pipe gets only the answer.
fn write_faintly(text: &str) {
    let is_styled = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let (faint, plain) = if is_styled {
        ("\x1b[2m", "\x1b[0m")
    } else {
        ("", "")
    };
    let _ = write!(std::io::stderr(), "{faint}{text}{plain}");
}

/// Collects a reply, and shows it as it comes.
pub struct Printer {
    shows: bool,
    pub content: String,
    pub reasoning: String,
}

impl Printer {
    pub fn new(shows: bool) -> Self {
        Self {
            shows,
            content: String::new(),
            reasoning: String::new(),
        }
    }

    pub fn take(&mut self, fragment: Fragment) {
        match fragment {
            Fragment::Reasoning(text) => {
                self.shows.then(|| write_faintly(&text));
                self.reasoning += &text;
            }
            Fragment::Content(text) => {
                (self.shows && self.content.is_empty() && !self.reasoning.is_empty())
                    .then(|| write_faintly("\n\n"));
                self.shows.then(|| output::write(&text));
                self.content += &text;
            }
            Fragment::Call(_) | Fragment::Arguments(_) => {}
        }
    }
}

pub fn sum_up(tokens: usize, timings: &Timings) {
    output::line("");
    timings.warnings.iter().for_each(output::note);
    let first = timings.ttft_ms;
    let rate = timings.decode_tokens_per_second;
    write_faintly(&format!(
        "{tokens} tokens: the first after {first:.1} ms, then {rate:.1} a second\n"
    ));
}

/// `None` at the end of the input.
fn read_message(editor: &mut DefaultEditor) -> anyhow::Result<Option<String>> {
    let mut message = String::new();
    loop {
        match editor.readline(if message.is_empty() { "> " } else { ". " }) {
            Ok(line) if line.ends_with('\\') => message.extend([&line[..line.len() - 1], "\n"]),
            Ok(line) if message.is_empty() && line.trim().is_empty() => {}
            Ok(line) => {
                message += &line;
                editor.add_history_entry(&message)?;
                return Ok(Some(message));
            }
            Err(ReadlineError::Interrupted) => message.clear(),
            Err(ReadlineError::Eof) => return Ok(None),
            Err(error) => return Err(error.into()),
        }
    }
}

/// `opening` is the system message, if there is one.
pub async fn converse(
    registry: &Registry,
    mut opening: Vec<Value>,
    request: impl Fn(Prompt) -> Request,
) -> anyhow::Result<()> {
    let mut editor = DefaultEditor::new()?;
    let mut turns = Vec::new();
    write_faintly("/help lists the commands, and Ctrl-D leaves.\n");
    while let Some(message) = read_message(&mut editor)? {
        match message
            .trim()
            .split_once(' ')
            .unwrap_or((message.trim(), ""))
        {
            ("/exit" | "/quit" | "/bye", _) => break,
            ("/clear", _) => turns.clear(),
            ("/undo", _) => turns.truncate(turns.len().saturating_sub(2)),
            ("/system", text) => {
                (opening, turns) = (
                    Vec::from_iter(
                        (!text.is_empty()).then(|| json!({"role": "system", "content": text})),
                    ),
                    Vec::new(),
                )
            }
            (word, "") if word.starts_with('/') && !word[1..].contains('/') => output::note(HELP),
            _ => {
                turns.push(json!({"role": "user", "content": message}));
                let mut printer = Printer::new(true);
                tokio::select! {
                    result = reply(registry, &opening, &mut turns, &request, &mut printer) => result.unwrap_or_else(output::note),
                    _ = tokio::signal::ctrl_c() => output::line(""),
                }
                match printer.content.is_empty() {
                    true => _ = turns.pop(),
                    false => turns.push(json!({"role": "assistant", "content": printer.content})),
                }
                output::line("");
            }
        }
    }
    Ok(())
}

/// Forgets the oldest exchanges if the context is full.
async fn reply(
    registry: &Registry,
    opening: &[Value],
    turns: &mut Vec<Value>,
    request: &impl Fn(Prompt) -> Request,
    printer: &mut Printer,
) -> Result<(), ApiError> {
    let mut forgotten = 0;
    let mut tokens = 0;
    let mut generation = loop {
        let prompt = Prompt::Chat(Conversation::of([opening, &turns[forgotten..]].concat()));
        match Generation::start(registry, Arrival::now(None), request(prompt)).await {
            Err(error) if error.is_too_long() && forgotten + 2 < turns.len() => {
                forgotten += (turns.len() - forgotten - 1).div_ceil(4) * 2
            }
            started => break started?,
        }
    };
    if turns.drain(..forgotten).count() > 0 {
        write_faintly(&format!(
            "The context is full, so {} early exchange(s) are forgotten.\n",
            forgotten / 2
        ));
    }
    while let Some(delta) = generation.next().await? {
        delta
            .fragments
            .into_iter()
            .for_each(|fragment| printer.take(fragment));
        tokens += 1;
    }
    sum_up(tokens, &generation.timings());
    Ok(())
}
