//! The kernels that can be built in several ways, and which way a device uses.

use jitllm_container::WeightType;

use crate::adapter::Features;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelKind {
    /// Sums across threads, in norms and in other kernels.
    Reduce,
    Matvec,
    Matmul,
    /// That of prompts. Decoding has only the plain variant.
    Attention,
}

/// Each but the plain one needs the feature of its name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Variant {
    Plain,
    Subgroups,
    F16,
    /// Packed dot products, on activations rounded to bytes.
    Int8,
    /// Cooperative matrices.
    Coop,
}

impl KernelKind {
    /// Each is checked with the choices for those before it.
    pub const ALL: [Self; 4] = [Self::Reduce, Self::Matvec, Self::Matmul, Self::Attention];

    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// From the simplest to what is usually the fastest.
    pub fn variants(self, features: Features) -> impl Iterator<Item = Variant> {
        use Variant::*;
        let all: &[Variant] = match self {
            Self::Reduce => &[Plain, Subgroups],
            Self::Matvec => &[Plain, Int8],
            Self::Matmul => &[Plain, F16, Int8, Coop],
            Self::Attention => &[Plain, Coop],
        };
        let offered = all.iter().copied();
        offered.filter(move |variant| features.allow(*variant))
    }
}

impl Variant {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// One for each kind of kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Variants(pub [Variant; 4]);

impl Variants {
    pub const PLAIN: Self = Self([Variant::Plain; 4]);

    pub fn of(self, kind: KernelKind) -> Variant {
        self.0[kind as usize]
    }

    pub fn with(mut self, kind: KernelKind, variant: Variant) -> Self {
        self.0[kind as usize] = variant;
        self
    }

    /// A product's variant, or the plain one for weights that do not suit it.
    pub fn for_weights(self, kind: KernelKind, ty: WeightType) -> Variant {
        match (self.of(kind), ty) {
            (Variant::Int8, _) if !ty.is_quantised() => Variant::Plain,
            // f16 lacks the precision of F32 weights, and the range of BF16 ones.
            (_, WeightType::F32 | WeightType::BF16) => Variant::Plain,
            (variant, _) => variant,
        }
    }
}
