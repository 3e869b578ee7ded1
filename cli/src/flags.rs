//! Keeps flags as unparsed text, so that a command line, a config file and a model's table can
//! override each other before they are parsed.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::marker::PhantomData;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

/// Values by the flag's name. A switch has `true` or `false`.
pub type Flags = BTreeMap<String, Vec<OsString>>;

/// Accepts and validates the flags of `T`, and keeps only those that the command line or the
/// environment gave.
pub struct GivenFlags<T>(pub Flags, PhantomData<T>);

fn command<T: Args>() -> Command {
    T::augment_args(
        Command::new("")
            .no_binary_name(true)
            .disable_help_flag(true),
    )
}

fn is_switch(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::SetTrue)
}

impl<T: Args> FromArgMatches for GivenFlags<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |arg: &Arg| {
            let id = arg.get_id().as_str();
            matches
                .value_source(id)
                .filter(|source| *source != ValueSource::DefaultValue)?;
            let values = match is_switch(arg) {
                true => vec![matches.get_flag(id).to_string().into()],
                false => matches.get_raw(id)?.map(OsString::from).collect(),
            };
            Some((arg.get_long()?.to_owned(), values))
        };
        Ok(Self(
            command::<T>().get_arguments().filter_map(given).collect(),
            PhantomData,
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| self.0.extend(given.0))
    }
}

impl<T: Args> Args for GivenFlags<T> {
    fn augment_args(command: Command) -> Command {
        T::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        T::augment_args_for_update(command)
    }
}

/// Leaves only the flags of `T`.
pub fn only<T: Args>(mut flags: Flags) -> Flags {
    let command = command::<T>();
    flags.retain(|name, _| {
        command
            .get_arguments()
            .any(|arg| arg.get_long() == Some(name))
    });
    flags
}

/// Parses flags as if they had been typed on a command line.
pub fn parse<T: Args>(flags: &Flags) -> Result<T, String> {
    let command = command::<T>();
    let mut words = Vec::new();
    for (name, value) in flags
        .iter()
        .flat_map(|(name, values)| values.iter().map(move |value| (name, value)))
    {
        let mut word = OsString::from(format!("--{name}"));
        if !command
            .get_arguments()
            .any(|arg| arg.get_long() == Some(name) && is_switch(arg))
        {
            word.extend(["=".as_ref(), value.as_os_str()]);
        } else if value == "false" {
            continue;
        } else if value != "true" {
            return Err(format!(
                "`{name}` is {}; write true or false",
                value.display()
            ));
        }
        words.push(word);
    }
    let parsed = command
        .try_get_matches_from(words)
        .and_then(|matches| T::from_arg_matches(&matches));
    parsed.map_err(|error| crate::args::reason(&error))
}
