//! Which instructions this CPU has.

use crate::simd::{self, Kernel, Portable};

/// Names a tier to use in place of the best one.
pub const TIER_VARIABLE: &str = "JITLLM_CPU_TIER";

#[derive(Clone, Copy)]
enum Tier {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(simd::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Amx(simd::Amx),
    #[cfg(target_arch = "aarch64")]
    Neon(simd::Neon),
    #[cfg(target_arch = "aarch64")]
    I8mm(simd::I8mm),
}

/// A set of kernels that this CPU can run. It exists only after detection, so its methods are safe.
#[derive(Clone, Copy)]
pub struct Cpu(Tier);

impl Cpu {
    pub const PORTABLE: Self = Self(Tier::Portable);

    /// Every tier that runs here, slowest first.
    pub fn available() -> Vec<Self> {
        let tiers = [
            Some(Tier::Portable),
            #[cfg(target_arch = "x86_64")]
            simd::Avx2::detect().map(Tier::Avx2),
            #[cfg(target_arch = "x86_64")]
            simd::Avx512::detect().map(Tier::Avx512),
            #[cfg(target_arch = "x86_64")]
            simd::Amx::detect().map(Tier::Amx),
            #[cfg(target_arch = "aarch64")]
            simd::Neon::detect().map(Tier::Neon),
            #[cfg(target_arch = "aarch64")]
            simd::I8mm::detect().map(Tier::I8mm),
        ];
        tiers.into_iter().flatten().map(Self).collect()
    }

    /// The fastest tier, or the one that [`TIER_VARIABLE`] names.
    pub fn select() -> Result<Self, String> {
        let tiers = Self::available();
        let wanted = std::env::var(TIER_VARIABLE)
            .unwrap_or_default()
            .to_ascii_lowercase();
        tiers
            .iter()
            .rfind(|cpu| wanted.is_empty() || cpu.name() == wanted)
            .copied()
            .ok_or_else(|| {
                let names: Vec<_> = tiers.iter().map(|cpu| cpu.name()).collect();
                format!(
                    "{TIER_VARIABLE} is {wanted}, which this CPU lacks; unset it or use one of {}",
                    names.join(", ")
                )
            })
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Tier::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Tier::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Tier::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Tier::Amx(_) => "amx",
            #[cfg(target_arch = "aarch64")]
            Tier::Neon(_) => "neon",
            #[cfg(target_arch = "aarch64")]
            Tier::I8mm(_) => "i8mm",
        }
    }

    pub(crate) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        use simd::Simd;
        match self.0 {
            Tier::Portable => Portable.enter(kernel),
            #[cfg(target_arch = "x86_64")]
            Tier::Avx2(simd) => simd.enter(kernel),
            #[cfg(target_arch = "x86_64")]
            Tier::Avx512(simd) => simd.enter(kernel),
            #[cfg(target_arch = "x86_64")]
            Tier::Amx(amx) => amx.0.enter(kernel),
            #[cfg(target_arch = "aarch64")]
            Tier::Neon(simd) => simd.enter(kernel),
            #[cfg(target_arch = "aarch64")]
            Tier::I8mm(i8mm) => i8mm.0.enter(kernel),
        }
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn amx(self) -> Option<simd::Amx> {
        if let Tier::Amx(amx) = self.0 {
            Some(amx)
        } else {
            None
        }
    }

    #[cfg(target_arch = "aarch64")]
    pub(crate) fn i8mm(self) -> Option<simd::I8mm> {
        if let Tier::I8mm(i8mm) = self.0 {
            Some(i8mm)
        } else {
            None
        }
    }
}
