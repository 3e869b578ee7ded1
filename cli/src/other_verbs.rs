//! Finds the command that was meant by a verb that a program does not have.

use clap::CommandFactory;

use crate::{Client, Daemon, Local};

/// Ollama's verbs that have another name here.
const OLLAMA_VERBS: [(&str, &str); 4] = [
    ("ps", "jitllm-cli models"),
    ("stop", "jitllm-cli models -unload"),
    ("show", "jitllm info"),
    ("create", "jitllm convert"),
];

pub fn meant_by(verb: &str) -> Option<String> {
    let programs = [Local::command(), Client::command(), Daemon::command()];
    let own = programs.iter().find_map(|program| {
        let found = program
            .find_subcommand(verb)
            .filter(|found| !found.is_hide_set())?;
        Some(format!("{} {}", program.get_name(), found.get_name()))
    });
    let ollama = OLLAMA_VERBS.iter().find(|(name, _)| *name == verb);
    own.or(ollama.map(|(_, command)| (*command).to_owned()))
}
