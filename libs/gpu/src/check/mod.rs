//! On the first use of a device and driver: tries each variant of each kernel against plain
//! arithmetic, times the right ones, and chooses the fastest.

pub mod attention;
pub mod products;
mod saved;
pub mod seeded;

use std::time::Instant;

use attention::AttentionCase;
use jitllm_container::WeightType;
use jitllm_devices::{KernelChecks, Kind, Trial};
use jitllm_model::Mask;
use products::{ProductCase, runs_of};
use saved::SavedChecks;

use crate::Error;
use crate::adapter::{self, Features, is_asked};
use crate::device::Device;
use crate::faults::Faults;
use crate::recorder::Recorder;
use crate::variants::{KernelKind, Variant, Variants};

/// A variant is dropped when the driver has failed on it, or ended the process, so many times.
const ATTEMPTS: u32 = 2;
const DEVICE_FAILED: &str = "the device failed on it";
/// A race between a card's threads may not show at once.
const ROUNDS: usize = 3;
/// Between them they have each way of scaling and of packing that popular files use.
const TYPES: [WeightType; 3] = [WeightType::Q4_K, WeightType::Q6_K, WeightType::Q8_0];
/// The width of an 8B model and a bit, so that no split is even.
const COLS: usize = 4352;
/// A job that ends sooner says little about a device's speed, so a larger one is timed.
const TELLING_SECONDS: f64 = 0.005;
/// A variant with this share of the best rate ties with it, and the one that is usually faster wins.
const TIE: f64 = 0.95;
const MOST_REPEATS: usize = 30;

/// The saved checks of the adapter with this index, with those that are missing made now.
pub fn check_kernels(index: usize) -> Result<KernelChecks, Error> {
    match check_all(index) {
        // What little memory there is may still hold some layers.
        Err(Error::OutOfMemory) => Ok(KernelChecks {
            chosen: KernelKind::ALL
                .map(|kind| (kind.name(), Variant::Plain.name()))
                .into(),
            ..KernelChecks::default()
        }),
        result => result,
    }
}

fn check_all(index: usize) -> Result<KernelChecks, Error> {
    let found = adapter::find(index)?;
    let features = Features::of(&found);
    let adapter = adapter::describe(index, &found);
    let mut saved = SavedChecks::open(&adapter, features);
    let mut cases = None;
    let mut variants = Variants::PLAIN;
    let mut checks = KernelChecks::default();
    for kind in KernelKind::ALL {
        let mut right = Vec::new();
        for variant in kind.variants(features) {
            let trial = saved_or_new(&mut saved, kind, variant, |trial| {
                let cases = cases.get_or_insert_with(|| Cases::new(adapter.kind == Kind::Software));
                cases.try_variant(index, variants.with(kind, variant), kind, trial)
            })?;
            if trial.problem.is_none() {
                right.push((variant, trial.gflop_per_second.unwrap_or(0.0)));
            }
            checks.trials.push(trial);
        }
        let forced = right.iter().rfind(|(variant, _)| is_asked('+', *variant));
        let best = right.iter().map(|(_, rate)| *rate).fold(0.0, f64::max);
        let fastest = right.iter().rfind(|(_, rate)| *rate >= TIE * best);
        if let Some((variant, _)) = forced.or(fastest) {
            variants = variants.with(kind, *variant);
            checks.chosen.insert(kind.name(), variant.name());
        }
    }
    checks.seconds = saved.record.seconds;
    if checks.failure().is_some() {
        // A device that fails on what it cannot do without may only be in trouble for now.
        let may_pass = |trial: &Trial| {
            trial
                .problem
                .as_ref()
                .is_some_and(|why| why.starts_with(DEVICE_FAILED))
        };
        saved.record.trials.retain(|trial| !may_pass(trial));
        saved.write();
    }
    Ok(checks)
}

/// Where none is right, it is the variant that is usually the fastest.
pub fn variants_in_use(checks: &KernelChecks, features: Features) -> Variants {
    Variants(KernelKind::ALL.map(|kind| {
        let chosen = checks.chosen.get(&kind.name());
        let is_wanted = |variant: &Variant| chosen.is_none_or(|name| *name == variant.name());
        let wanted = kind.variants(features).filter(is_wanted);
        wanted.last().unwrap_or(Variant::Plain)
    }))
}

/// An attempt is saved before it starts, since a driver may take the process down with it.
fn saved_or_new(
    saved: &mut SavedChecks,
    kind: KernelKind,
    variant: Variant,
    mut attempt: impl FnMut(&mut Trial) -> Result<(), Error>,
) -> Result<Trial, Error> {
    let mut trial = Trial {
        kernel: kind.name(),
        variant: variant.name(),
        error: None,
        gflop_per_second: None,
        problem: Some("the process ended while it was tried".into()),
    };
    let mut known = saved.record.trials.iter();
    if let Some(old) =
        known.find(|old| (&old.kernel, &old.variant) == (&trial.kernel, &trial.variant))
    {
        return Ok(old.clone());
    }
    let began = Instant::now();
    while saved.record.attempts < ATTEMPTS {
        saved.record.attempts += 1;
        saved.write();
        match attempt(&mut trial) {
            Ok(()) => break,
            // Other programs may hold the memory, which says nothing about the variant.
            Err(Error::OutOfMemory) => {
                saved.record.attempts -= 1;
                saved.write();
                return Err(Error::OutOfMemory);
            }
            Err(error) => trial.problem = Some(format!("{DEVICE_FAILED} ({error})")),
        }
    }
    saved.record.attempts = 0;
    saved.record.seconds += began.elapsed().as_secs_f64();
    saved.record.trials.push(trial.clone());
    saved.write();
    Ok(trial)
}

/// The inputs of all trials, with the right results.
struct Cases {
    products: [ProductCase; 3],
    large_product: Option<ProductCase>,
    /// The first is the one that is timed.
    attention: Vec<AttentionCase>,
    rounds: usize,
}

impl Cases {
    /// A software driver gets fewer, since it compiles far more slowly than a card's.
    fn new(is_software: bool) -> Self {
        let causal = |shape| AttentionCase::new(shape, Mask::Causal);
        let mut attention = vec![causal([8, 2, 64])];
        if !is_software {
            attention.extend([[4, 1, 128], [2, 1, 256]].map(causal));
        }
        Self {
            products: TYPES.map(|ty| ProductCase::new(ty, 75, COLS)),
            large_product: None,
            attention,
            rounds: if is_software { 1 } else { ROUNDS },
        }
    }

    /// Each has a device of its own, which a failure leaves useless.
    fn try_variant(
        &mut self,
        index: usize,
        variants: Variants,
        kind: KernelKind,
        trial: &mut Trial,
    ) -> Result<(), Error> {
        let mut device = Device::open(index)?;
        device.variants = variants;
        device.label_prefix = "check_";
        device.faults = Faults {
            wrong: device.faults.wrong,
            ..Faults::default()
        };
        let error = largest((0..self.rounds).map(|_| self.error(&device, kind)))?;
        let tolerance = tolerance(kind, variants.of(kind));
        trial.error = error.is_finite().then_some(error);
        trial.problem = match trial.error {
            None => Some("its results are not finite".into()),
            Some(error) => (error > tolerance).then(|| {
                format!(
                    "its results are off by {error:.3} of their size, where {tolerance} is allowed"
                )
            }),
        };
        if trial.problem.is_none() {
            trial.gflop_per_second = Some(self.rate(&device, kind)? / 1e9);
        }
        Ok(())
    }

    fn error(&self, device: &Device, kind: KernelKind) -> Result<f32, Error> {
        let cases = match kind {
            KernelKind::Attention => {
                return largest(self.attention.iter().map(|case| case.error(device)));
            }
            KernelKind::Reduce => &self.products[..1],
            KernelKind::Matvec | KernelKind::Matmul => &self.products[..],
        };
        let runs = runs_of(kind);
        // All widths decode weights alike, and compiling takes most of the check's time.
        let each = [runs, &runs[..1], &runs[..1]];
        largest(
            cases
                .iter()
                .zip(each)
                .map(|(case, runs)| case.error(device, runs)),
        )
    }

    fn rate(&mut self, device: &Device, kind: KernelKind) -> Result<f64, Error> {
        let small = match kind {
            KernelKind::Attention => self.attention[0].timed_job(device, false)?,
            _ => self.products[0].timed_job(device, kind, false)?,
        };
        let (rate, seconds) = measure(device, &small)?;
        if seconds >= TELLING_SECONDS {
            return Ok(rate);
        }
        let large = match kind {
            KernelKind::Attention => self.attention[0].timed_job(device, true),
            _ => self
                .large_product
                .get_or_insert_with(|| ProductCase::unchecked(TYPES[0], 2048, COLS))
                .timed_job(device, kind, true),
        };
        match large {
            Err(Error::OutOfMemory) => Ok(rate),
            large => Ok(measure(device, &large?)?.0),
        }
    }
}

fn largest(mut errors: impl Iterator<Item = Result<f32, Error>>) -> Result<f32, Error> {
    errors.try_fold(0.0, |largest, error| Ok(error?.max(largest)))
}

/// The largest error of a right variant, several times over.
fn tolerance(kind: KernelKind, variant: Variant) -> f32 {
    match (kind, variant) {
        (_, Variant::Plain | Variant::Subgroups) => 1e-3,
        (_, Variant::Int8) | (KernelKind::Attention, _) => 0.06,
        (_, Variant::F16 | Variant::Coop) => 0.02,
    }
}

/// The best rate in FLOP a second, and the seconds that the job then takes.
fn measure(device: &Device, job: &Recorder) -> Result<(f64, f64), Error> {
    let flop: usize = job.dispatches.iter().map(|dispatch| dispatch.flop).sum();
    let mut best = job.time(device, 1)?;
    for _ in 0..3 {
        let repeats = ((4.0 * TELLING_SECONDS / best) as usize).clamp(1, MOST_REPEATS);
        best = best.min(job.time(device, repeats)?);
    }
    Ok((flop as f64 / best, best))
}
