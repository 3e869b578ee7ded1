//! The `-cpu-experts` flag.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Which layers leave their routed experts on the host, while the rest of them runs on a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum CpuExperts {
    /// As many as make the model fastest.
    #[default]
    Auto,
    All,
    /// So many of the model's first.
    First(u32),
}

impl CpuExperts {
    pub fn is_auto(&self) -> bool {
        *self == Self::Auto
    }
}

impl FromStr for CpuExperts {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "all" => Ok(Self::All),
            "none" => Ok(Self::First(0)),
            count => count
                .parse()
                .map(Self::First)
                .map_err(|_| "write auto, all, none or a number of blocks".into()),
        }
    }
}

impl fmt::Display for CpuExperts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::All => f.write_str("all"),
            Self::First(0) => f.write_str("none"),
            Self::First(count) => count.fmt(f),
        }
    }
}

impl From<CpuExperts> for String {
    fn from(experts: CpuExperts) -> Self {
        experts.to_string()
    }
}

impl TryFrom<String> for CpuExperts {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
