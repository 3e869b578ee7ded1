//! Parses command lines by the conventions that all three programs share, such as flags with one
//! dash, and supplies the defaults that depend on the machine.

use std::ffi::OsString;
use std::fmt;

use clap::builder::{BoolishValueParser, RangedU64ValueParser};
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, Command, Parser};
use jitllm_sys::host::Memory;
use jitllm_sys::units::size;

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:4242";
pub const MAX_THREADS: u64 = 1024;

/// A command line that cannot be right, whatever the state of the machine.
#[derive(Debug)]
pub struct UsageError(pub String);

impl fmt::Display for UsageError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

pub fn parse<P: Parser>(args: impl Iterator<Item = OsString>) -> anyhow::Result<P> {
    let mut command = P::command().mut_subcommands(|verb| match verb.get_name() {
        "serve" | "pager" => verb.mut_args(read_environment),
        _ => verb,
    });
    let (args, verb) = with_two_dashes(&command, args);
    let error = match command
        .try_get_matches_from_mut(args)
        .and_then(|matches| P::from_arg_matches(&matches))
    {
        Ok(program) => return Ok(program),
        Err(error) => error,
    };
    let reason = match error.kind() {
        ErrorKind::DisplayHelp | ErrorKind::DisplayVersion => error.exit(),
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            let _ = error.print();
            "a verb is needed".to_owned()
        }
        ErrorKind::InvalidSubcommand
            if verb.is_none()
                && let Some(typed) = error.get(ContextKind::InvalidSubcommand)
                && let Some(meant) = crate::other_verbs::meant_by(&typed.to_string()) =>
        {
            let why = format!("this program has no verb `{typed}`; run `{meant}`");
            return Err(UsageError(why).into());
        }
        _ => reason(&error),
    };
    let help = [command.get_name()]
        .into_iter()
        .chain(verb.as_deref())
        .collect::<Vec<_>>()
        .join(" ");
    Err(UsageError(format!("{reason}; see `{help} -help`")).into())
}

/// The parser's error on one line, with flags written with one dash as in the docs.
pub fn reason(error: &clap::Error) -> String {
    let text = error.to_string();
    let first = text
        .trim_start_matches("error: ")
        .split("\n\n")
        .next()
        .unwrap_or_default();
    let similar = error
        .get(ContextKind::SuggestedArg)
        .or(error.get(ContextKind::SuggestedSubcommand));
    let similar = similar
        .map(|name| format!(" (did you mean {name}?)"))
        .unwrap_or_default();
    (first.split_whitespace().collect::<Vec<_>>().join(" ") + &similar)
        .replace("'--", "'-")
        .replace(" --", " -")
}

/// The environment variable that stands for a flag.
pub fn variable(flag: &str) -> String {
    format!("JITLLM_{}", flag.to_uppercase().replace('-', "_"))
}

fn read_environment(arg: Arg) -> Arg {
    let Some(name) = arg.get_long().map(variable) else {
        return arg;
    };
    // Compose files and units often pass a variable on empty, meaning unset.
    if std::env::var_os(&name).is_some_and(|value| value.is_empty()) {
        return arg;
    }
    let arg = arg.env(name).hide_env_values(true);
    if matches!(arg.get_action(), ArgAction::SetTrue) {
        arg.value_parser(BoolishValueParser::new())
    } else {
        arg
    }
}

/// Rewrites `-flag` as `--flag`, but no flag's value and nothing after `--`. Also returns the verb.
fn with_two_dashes(
    command: &Command,
    mut args: impl Iterator<Item = OsString>,
) -> (Vec<OsString>, Option<String>) {
    let mut out: Vec<_> = args.next().into_iter().collect();
    let mut verb: Option<&Command> = None;
    let mut names = Vec::new();
    while let Some(arg) = args.next() {
        let text = arg.to_string_lossy();
        let name = text
            .trim_start_matches('-')
            .split('=')
            .next()
            .unwrap_or_default();
        let is_flag = text.starts_with('-')
            && name.starts_with(|c: char| c.is_ascii_alphabetic())
            && !name.contains(' ');
        if text == "--" {
            out.extend([arg].into_iter().chain(args.by_ref()));
        } else if !is_flag || text == "-h" || text == "-V" {
            verb = verb.unwrap_or(command).find_subcommand(&arg).or(verb);
            names.extend(
                verb.map(Command::get_name)
                    .filter(|name| names.last() != Some(name)),
            );
            out.push(arg);
        } else {
            let mut flag = OsString::from(if text.starts_with("--") { "" } else { "-" });
            flag.push(&arg);
            let known = verb.and_then(|verb| {
                verb.get_arguments()
                    .find(|known| known.get_long() == Some(name))
            });
            // The value is joined to its flag, so that it may begin with a dash.
            if known.is_some_and(|known| known.get_action().takes_values())
                && !text.contains('=')
                && let Some(value) = args.next()
            {
                flag.extend(["=".into(), value]);
            }
            out.push(flag);
        }
    }
    (out, verb.map(|_| names.join(" ")))
}

pub fn between<T: TryFrom<u64> + Clone + Send + Sync>(
    least: u64,
    most: u64,
) -> RangedU64ValueParser<T> {
    RangedU64ValueParser::new().range(least..=most)
}

/// A budget above the cgroup's limit would end in an OOM kill, so the limit wins.
pub fn budget_or_default(asked: Option<u64>) -> u64 {
    let memory = Memory::now();
    match (asked, memory.cgroup_limit_bytes) {
        (Some(asked), Some(limit)) if asked + Memory::PROGRAM_BYTES > limit => {
            let limit = size(limit);
            let budget = memory.default_budget();
            tracing::warn!(
                "the cgroup allows {limit}, so the budget is {} in spite of -host-mem",
                size(budget)
            );
            budget
        }
        _ => asked.unwrap_or_else(|| memory.default_budget()),
    }
}

pub fn threads_or_default(asked: Option<usize>) -> usize {
    asked.unwrap_or_else(|| jitllm_sys::cores::Cores::of_process().compute_threads())
}
