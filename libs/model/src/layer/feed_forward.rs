//! Feed-forward networks, dense or with experts.

use serde::{Deserialize, Serialize};

/// The part of a layer that treats each token by itself.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FeedForward {
    Dense(MlpSpec),
    /// A mixture of experts.
    Moe(MoeSpec),
}

impl FeedForward {
    /// The network, or the form that all its experts have.
    pub fn mlp(&self) -> &MlpSpec {
        match self {
            Self::Dense(mlp) => mlp,
            Self::Moe(moe) => &moe.expert,
        }
    }

    pub fn mlp_mut(&mut self) -> &mut MlpSpec {
        match self {
            Self::Dense(mlp) => mlp,
            Self::Moe(moe) => &mut moe.expert,
        }
    }

    pub fn moe_mut(&mut self) -> Option<&mut MoeSpec> {
        match self {
            Self::Dense(_) => None,
            Self::Moe(moe) => Some(moe),
        }
    }

    pub fn experts(&self) -> Option<Experts> {
        match self {
            Self::Dense(_) => None,
            Self::Moe(moe) => Some(moe.experts),
        }
    }
}

/// `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` if it is not gated.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MlpSpec {
    pub width: usize,
    pub activation: Activation,
    pub gated: bool,
    pub biases: MlpBiases,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MlpBiases {
    pub gate: bool,
    pub up: bool,
    pub down: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    #[default]
    Silu,
    Gelu,
    GeluTanh,
    Identity,
    /// gpt-oss's `gate * sigmoid(alpha * gate) * (up + 1)`, after `gate` has been cut off at
    /// `limit`, and `up` at plus and minus that.
    ClampedSwiglu {
        alpha: f32,
        limit: f32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MoeSpec {
    pub experts: Experts,
    pub routing: Routing,
    pub expert: MlpSpec,
    #[serde(default)]
    pub has_router_bias: bool,
    #[serde(default)]
    pub shared: Option<SharedExpert>,
    /// As in Gemma 4: the router, the experts and the shared expert each have their own norms, and
    /// each expert's weight has a learned factor.
    #[serde(default)]
    pub has_branch_norms: bool,
}

impl MoeSpec {
    pub fn new(experts: Experts, routing: Routing, expert: MlpSpec) -> Self {
        Self {
            experts,
            routing,
            expert,
            has_router_bias: false,
            shared: None,
            has_branch_norms: false,
        }
    }
}

/// A network that every token goes through, beside its routed experts. It has their activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SharedExpert {
    pub width: usize,
    /// Its result is weighed by the sigmoid of a score of its own.
    pub is_weighed: bool,
}

/// Each token goes to the `used` best of `count` experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Experts {
    pub count: usize,
    pub used: usize,
}

/// How the router's scores become the weights of a token's experts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Routing {
    /// The weights add up to one.
    SoftmaxOverUsed,
    /// The weights add up to less than one.
    SoftmaxOverAll,
    Sigmoid(SigmoidRouting),
}

/// An expert's weight is the sigmoid of its score, as in DeepSeek V3.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SigmoidRouting {
    /// A learned bias is added to the weights for choosing experts, but not for weighing them.
    pub has_correction: bool,
    /// Experts form `count` groups, and are chosen only from the `used` groups whose two best
    /// experts add up to the most.
    pub groups: Experts,
    /// Whether the weights are made to add up to one, before they are scaled.
    pub is_normalised: bool,
    pub scale: f32,
}

impl SigmoidRouting {
    pub const PLAIN: Self = Self {
        has_correction: true,
        groups: Experts { count: 1, used: 1 },
        is_normalised: true,
        scale: 1.0,
    };
}
