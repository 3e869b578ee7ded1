//! The value of `-workers`.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Choice;

pub const MAX_WORKERS: usize = 64;
const USAGE: &str = "write a number, per-device, per-node, or 'prefill=DEVICES;decode=DEVICES'";

/// Which part of a request a worker is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Both,
    Prefill,
    Decode,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Both => "both",
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Workers {
    Count(usize),
    PerDevice,
    PerNode,
    /// Each is one worker. There is at least one for prefill and one for decode.
    Roles(Vec<(Role, Choice)>),
}

impl Default for Workers {
    fn default() -> Self {
        Self::Count(1)
    }
}

impl Workers {
    pub fn is_one(&self) -> bool {
        *self == Self::Count(1)
    }
}

fn parse_role(part: &str) -> Result<(Role, Choice), String> {
    let (name, devices) = part.split_once('=').unwrap_or((part, ""));
    let role = match name.trim() {
        "prefill" => Role::Prefill,
        "decode" => Role::Decode,
        other => return Err(format!("`{other}` is no role; {USAGE}")),
    };
    if devices.contains("prefill") || devices.contains("decode") {
        return Err(format!("a semicolon must part the workers; {USAGE}"));
    }
    let choice = devices
        .parse()
        .map_err(|why| format!("{}: {why}", role.name()))?;
    Ok((role, choice))
}

impl FromStr for Workers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        if !text.contains('=') {
            return match (text.as_str(), text.parse()) {
                ("per-device", _) => Ok(Self::PerDevice),
                ("per-node", _) => Ok(Self::PerNode),
                (_, Ok(count @ 1..=MAX_WORKERS)) => Ok(Self::Count(count)),
                (_, Ok(_)) => Err(format!("write a number from 1 to {MAX_WORKERS}")),
                (_, Err(_)) => Err(USAGE.into()),
            };
        }
        let parts = text.split(';').filter(|part| !part.trim().is_empty());
        let workers = parts.map(parse_role).collect::<Result<Vec<_>, _>>()?;
        for wanted in [Role::Prefill, Role::Decode] {
            if workers.iter().all(|(role, _)| *role != wanted) {
                return Err(format!(
                    "there is no {} worker; write 'prefill=DEVICES;decode=DEVICES', in quotes, \
                     since a shell ends a command at the semicolon",
                    wanted.name()
                ));
            }
        }
        if workers.len() > MAX_WORKERS {
            return Err(format!("name at most {MAX_WORKERS} workers"));
        }
        Ok(Self::Roles(workers))
    }
}

impl fmt::Display for Workers {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}"),
            Self::PerDevice => f.write_str("per-device"),
            Self::PerNode => f.write_str("per-node"),
            Self::Roles(workers) => {
                let part = |(role, devices): &(Role, Choice)| format!("{}={devices}", role.name());
                f.write_str(&Vec::from_iter(workers.iter().map(part)).join(";"))
            }
        }
    }
}

impl TryFrom<String> for Workers {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Workers> for String {
    fn from(workers: Workers) -> Self {
        workers.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_reads_back_as_it_prints_and_bad_ones_name_their_cause() {
        for text in [
            "3",
            "Per-Device",
            " per-node",
            "decode = cpu ; prefill=vulkan:0=1G,vulkan:1;",
            "prefill=cpu;decode=vulkan:0;decode=vulkan:1",
        ] {
            let workers: Workers = text.parse().unwrap();
            assert_eq!(workers.to_string().parse(), Ok(workers));
        }
        for (text, cause) in [
            ("0", "from 1 to"),
            ("many", "per-device"),
            ("prefill=cpu", "in quotes"),
            ("prefill=cpu,decode=cpu", "semicolon"),
            ("prefill=cuda:0;decode=cpu", "no device"),
            ("prefill=cpu;encode=cpu", "no role"),
        ] {
            let error = text.parse::<Workers>().unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
