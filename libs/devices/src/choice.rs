//! The value of `-devices`.

use std::fmt;
use std::str::FromStr;

use jitllm_sys::units::parse_size;
use serde::{Deserialize, Serialize};

use crate::{Adapter, Kind, Survey};

pub const NO_GPU: &str = "no GPU was found; check the driver with `vulkaninfo`";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Choice {
    /// As few of the best GPUs as hold the model.
    Auto,
    Cpu,
    /// Every GPU, each with a share.
    All,
    /// Adapters by index, each with a share, and perhaps a budget.
    Named(Vec<(usize, Option<u64>)>),
}

#[derive(Clone, Debug)]
pub struct Candidate {
    pub adapter: Adapter,
    pub stated_bytes: Option<u64>,
}

#[derive(Default)]
pub struct Selection {
    pub candidates: Vec<Candidate>,
    /// Whether all candidates get layers, though fewer would do.
    pub spread: bool,
    /// Why an adapter that was asked for, or that exists, is no candidate, and what to do.
    pub note: Option<String>,
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().to_ascii_lowercase();
        let mut named = Vec::new();
        let usage = "write auto, cpu, all, or a list such as vulkan:0=3G,vulkan:1";
        match text.as_str() {
            "auto" => return Ok(Self::Auto),
            "cpu" => return Ok(Self::Cpu),
            "all" => return Ok(Self::All),
            _ => {}
        }
        // What does not fit runs on the host anyway.
        for part in text.split(',').map(str::trim).filter(|part| *part != "cpu") {
            let (id, budget) = part
                .split_once('=')
                .map_or((part, None), |(id, size)| (id.trim(), Some(size)));
            let index = id
                .strip_prefix("vulkan:")
                .and_then(|index| index.parse().ok());
            let index = index.ok_or_else(|| format!("`{id}` is no device; {usage}"))?;
            if named.iter().any(|(other, _)| *other == index) {
                return Err(format!("{id} is there twice; name it once"));
            }
            named.push((
                index,
                budget.map(|size| parse_size(size.trim())).transpose()?,
            ));
        }
        Ok(if named.is_empty() {
            Self::Cpu
        } else {
            Self::Named(named)
        })
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let part = |(index, budget): &(usize, Option<u64>)| match budget {
            Some(bytes) => format!("vulkan:{index}={bytes}"),
            None => format!("vulkan:{index}"),
        };
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::All => f.write_str("all"),
            Self::Named(named) => {
                f.write_str(&named.iter().map(part).collect::<Vec<_>>().join(","))
            }
        }
    }
}

impl TryFrom<String> for Choice {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Choice> for String {
    fn from(choice: Choice) -> Self {
        choice.to_string()
    }
}

impl Choice {
    pub fn select(&self, survey: &Survey) -> Selection {
        let Survey { adapters, obstacle } = survey;
        let candidate = |adapter: &Adapter, stated_bytes| Candidate {
            adapter: adapter.clone(),
            stated_bytes,
        };
        if let Self::Named(named) = self {
            let find = |(index, stated): &(usize, Option<u64>)| {
                Some(candidate(survey.named(*index)?, *stated))
            };
            return Selection {
                candidates: named.iter().filter_map(find).collect(),
                spread: true,
                note: self.missing(survey),
            };
        } else if *self == Self::Cpu {
            return Selection::default();
        }
        // An integrated GPU beside a card would only slow it down.
        let best = adapters
            .iter()
            .map(|adapter| adapter.kind)
            .min()
            .filter(|_| *self == Self::Auto);
        let wanted = |adapter: &&Adapter| {
            adapter.kind != Kind::Software && best.is_none_or(|best| adapter.kind == best)
        };
        let candidates: Vec<_> = adapters
            .iter()
            .filter(wanted)
            .map(|adapter| candidate(adapter, None))
            .collect();
        let software = || {
            let (id, name) = adapters
                .first()
                .map(|adapter| (adapter.id(), &adapter.name))?;
            Some(format!(
                "{id} ({name}) is a software driver, and slower than the CPU kernels; name it in -devices to use it"
            ))
        };
        let none = || (*self == Self::All).then(|| NO_GPU.into());
        let note = candidates
            .is_empty()
            .then(|| obstacle.clone().or_else(software).or_else(none))
            .flatten();
        Selection {
            candidates,
            spread: *self == Self::All,
            note,
        }
    }

    /// Says so if an adapter is named that does not exist.
    pub fn missing(&self, survey @ Survey { adapters, obstacle }: &Survey) -> Option<String> {
        let Self::Named(named) = self else {
            return None;
        };
        let (index, _) = named
            .iter()
            .find(|(index, _)| survey.named(*index).is_none())?;
        let there: Vec<_> = adapters
            .iter()
            .map(|adapter| format!("{} ({})", adapter.id(), adapter.name))
            .collect();
        Some(match obstacle {
            Some(why) => format!("there is no vulkan:{index}: {why}"),
            None if there.is_empty() => {
                format!("there is no vulkan:{index}, nor any other adapter; use -devices cpu")
            }
            None => format!("there is no vulkan:{index}; use {}", there.join(" or ")),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn survey(kinds: &[Kind]) -> Survey {
        let adapter = |(index, kind): (usize, &Kind)| Adapter {
            index,
            name: format!("{kind:?}"),
            kind: *kind,
            driver: String::new(),
            bus_id: String::new(),
            total_bytes: 1 << 30,
            free_bytes: None,
            binding_bytes: 1 << 30,
            features: Vec::new(),
            read_bytes_per_second: None,
        };
        Survey {
            adapters: kinds.iter().enumerate().map(adapter).collect(),
            obstacle: None,
        }
    }

    #[test]
    fn auto_takes_the_best_kind_and_only_a_name_takes_software() {
        let all = survey(&[
            Kind::Discrete,
            Kind::Discrete,
            Kind::Integrated,
            Kind::Software,
        ]);
        let chosen = |text: &str, survey: &Survey| {
            let selection = text.parse::<Choice>().unwrap().select(survey);
            (
                selection
                    .candidates
                    .iter()
                    .map(|one| one.adapter.index)
                    .collect::<Vec<_>>(),
                selection.note,
            )
        };
        assert_eq!(chosen("auto", &all), (vec![0, 1], None));
        assert_eq!(chosen("ALL", &all), (vec![0, 1, 2], None));
        assert_eq!(chosen("vulkan:3=1g, vulkan:0", &all), (vec![3, 0], None));
        assert!(
            chosen("vulkan:4", &all)
                .1
                .unwrap()
                .contains("there is no vulkan:4")
        );
        let (none, note) = chosen("auto", &survey(&[Kind::Software]));
        assert!(none.is_empty() && note.unwrap().contains("software driver"));
        assert_eq!(chosen("auto", &survey(&[])), (vec![], None));
        let broken = Survey {
            obstacle: Some("no ICD file".into()),
            ..survey(&[Kind::Software])
        };
        assert_eq!(
            chosen("vulkan:0", &broken),
            (vec![], Some("there is no vulkan:0: no ICD file".into()))
        );
    }

    #[test]
    fn a_choice_reads_back_as_it_prints_and_bad_ones_are_refused() {
        for text in ["auto", "cpu", "all", "vulkan:1=1.5G,vulkan:0"] {
            let choice: Choice = text.parse().unwrap();
            assert_eq!(choice.to_string().parse(), Ok(choice));
        }
        for text in [
            "",
            "cuda:0",
            "vulkan",
            "vulkan:0,vulkan:0",
            "vulkan:0=lots",
            "auto,vulkan:0",
        ] {
            assert!(text.parse::<Choice>().is_err(), "{text}");
        }
    }
}
