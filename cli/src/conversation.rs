//! A conversation in the terminal, for `jitllm run` and `jitllm-cli chat`.

use std::fmt;
use std::io::{IsTerminal, Write};

use jitllm_api::Timings;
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

/// The server's refusal of a chat that does not fit in the context.
#[derive(Debug)]
pub struct TooLong(pub String);

impl fmt::Display for TooLong {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for TooLong {}

/// Parses `-temp`.
pub fn temperature(text: &str) -> Result<f32, String> {
    let value = text
        .parse()
        .ok()
        .filter(|value| (0.0..=100.0).contains(value));
    value.ok_or_else(|| "use a number from 0 to 100".into())
}

pub fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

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

    pub fn end_line(&self) {
        self.shows.then(|| output::line(""));
    }
}

pub fn sum_up(tokens: usize, timings: &Timings) {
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

/// `reply` answers the messages through the printer. Without a terminal, each line of stdin is a
/// message, and a failure ends the conversation.
pub async fn converse(
    model: &str,
    system: Option<&str>,
    reply: impl AsyncFn(Vec<Value>, &mut Printer) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let is_interactive = std::io::stdin().is_terminal();
    let mut editor = DefaultEditor::new()?;
    let mut opening = Vec::from_iter(system.map(|text| message("system", text)));
    let mut turns = Vec::new();
    if is_interactive {
        write_faintly(&format!(
            "This is {model}. /help lists the commands, and Ctrl-D leaves.\n"
        ));
    }
    while let Some(typed) = read_message(&mut editor)? {
        match typed.trim().split_once(' ').unwrap_or((typed.trim(), "")) {
            ("/exit" | "/quit" | "/bye", _) => break,
            ("/clear", _) => turns.clear(),
            ("/undo", _) => turns.truncate(turns.len().saturating_sub(2)),
            ("/system", text) => {
                opening = Vec::from_iter((!text.is_empty()).then(|| message("system", text)));
                turns.clear();
            }
            (word, "") if word.starts_with('/') && !word[1..].contains('/') => output::note(HELP),
            _ => {
                turns.push(message("user", &typed));
                let mut printer = Printer::new(true);
                let answer = reply_within_context(&opening, &mut turns, &reply, &mut printer);
                if is_interactive {
                    tokio::select! {
                        result = answer => result.unwrap_or_else(output::note),
                        _ = tokio::signal::ctrl_c() => output::line(""),
                    }
                    output::line("");
                } else {
                    answer.await?;
                }
                match printer.content.is_empty() {
                    true => _ = turns.pop(),
                    false => turns.push(message("assistant", &printer.content)),
                }
            }
        }
    }
    Ok(())
}

/// Forgets the oldest exchanges if the context is full.
async fn reply_within_context(
    opening: &[Value],
    turns: &mut Vec<Value>,
    reply: &impl AsyncFn(Vec<Value>, &mut Printer) -> anyhow::Result<()>,
    printer: &mut Printer,
) -> anyhow::Result<()> {
    let mut forgotten = 0;
    while let Err(error) = reply([opening, &turns[forgotten..]].concat(), printer).await {
        if !error.is::<TooLong>() || forgotten + 2 >= turns.len() {
            return Err(error);
        }
        forgotten += (turns.len() - forgotten - 1).div_ceil(4) * 2;
    }
    if turns.drain(..forgotten).count() > 0 {
        write_faintly(&format!(
            "The context is full, so {} early exchange(s) are forgotten.\n",
            forgotten / 2
        ));
    }
    Ok(())
}
