//! The `doctor` verb, which checks this machine and a model for problems.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};
use clap::Args;
use jitllm_api::LayerSplit;
use jitllm_container::ModelFile;
use jitllm_cpu::{Cpu, TIER_VARIABLE};
use jitllm_devices::{KernelChecks, Survey};
use jitllm_gateway::{ModelSettings, to_api};
use jitllm_paging::WeightLayout;
use jitllm_planner::{DeviceMemory, DeviceSelection, predict_placement};
use jitllm_proto::pager::DeviceView;
use jitllm_sys::host::{self, Memory};
use jitllm_sys::units::{parse_size, size, size_at_least};
use jitllm_text::{ChatTemplate, Tokenizer};

use serde::Serialize;
use serde_json::json;

use super::hardware::describe_host;
use crate::model_flags::{DeviceFlags, KvTypeFlag, ModelFlags};
use crate::models_folder::ModelsFlag;
use crate::{args, flags, output};

#[derive(Args)]
pub struct Doctor {
    /// A name or a .jlm file
    #[arg(value_name = "MODEL")]
    model: Option<PathBuf>,
    #[command(flatten)]
    models: ModelsFlag,
    /// Judge the model against this budget [default: 80% of what is available]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    host_mem: Option<u64>,
    #[command(flatten)]
    devices: DeviceFlags,
    #[command(flatten)]
    kv: KvTypeFlag,
    /// The output is always JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Problem {
    code: &'static str,
    /// An `error` prevents serving, and a `warning` does not.
    severity: &'static str,
    message: String,
    next: String,
}

impl Problem {
    /// Every message of ours has the form "cause; fix".
    fn new(severity: &'static str, code: &'static str, text: impl ToString) -> Self {
        let text = text.to_string();
        let (message, next) = text
            .rsplit_once("; ")
            .unwrap_or((&text, "correct that, and run `jitllm doctor` again"));
        Self {
            code,
            severity,
            message: message.to_owned(),
            next: next.to_owned(),
        }
    }
}

/// How a model would run alone in a budget, with default flags.
#[derive(Serialize)]
struct Fit {
    fits: bool,
    weight_bytes: u64,
    scratch_bytes: u64,
    /// What is left for the weights, and the least with which they work.
    budget_bytes: u64,
    least_bytes: u64,
    read_bytes_per_token: Option<u64>,
    #[serde(flatten)]
    layers: LayerSplit,
}

impl Doctor {
    pub fn run(self) -> anyhow::Result<()> {
        let cpu = Cpu::select();
        let memory = Memory::now();
        let mut problems = check_host(&cpu);
        let budget = args::budget_or_default(self.host_mem);
        let defaults = flags::parse(&flags::Flags::new())
            .and_then(|flags: ModelFlags| flags.settings(Path::new("")))
            .map_err(|why| anyhow!(why))?;
        let mut settings = ModelSettings {
            devices: self.devices.settings().map_err(args::UsageError)?,
            ..defaults
        };
        settings.worker.kv_type = self.kv.kv_type;
        let survey = Survey::take(false);
        problems.extend(check_devices(&settings, &survey));
        let kernels = check_kernels(&settings, &survey, &mut problems);
        let model = match self
            .model
            .as_ref()
            .map(|model| self.models.find(model))
            .transpose()
        {
            Ok(model) => model,
            Err(error) => {
                problems.push(Problem::new("error", "model_file", error));
                None
            }
        };
        let check = |path: &PathBuf| match check_file(path, &mut problems) {
            Ok(file) => Some(check_fit(&file, &settings, &survey, budget, &mut problems)),
            Err(problem) => {
                problems.push(problem);
                None
            }
        };
        let fit = model.as_ref().and_then(check).transpose()?;
        problems.sort_by_key(|problem| problem.severity);
        let next = match (problems.first(), &model) {
            (Some(problem), _) => problem.next.clone(),
            (None, Some(path)) => format!("jitllmd serve -load {}", path.display()),
            (None, None) if jitllm_gateway::model_files(&self.models.folder()).is_empty() => {
                "jitllmd serve -pull HuggingFaceTB/SmolLM2-360M-Instruct".into()
            }
            (None, None) => "jitllmd serve".into(),
        };
        let status = problems.first().map_or("ok", |problem| problem.severity);
        let runtime = host::container();
        let mut report = json!({
            "status": status, "host": describe_host(cpu.ok()), "memory": memory,
            "devices": to_api::device_list(budget, survey, &[]).devices, "gpu_kernels": kernels,
            "container": {"detected": runtime.is_some(), "runtime": runtime, "memory_limit_bytes": memory.cgroup_limit_bytes},
            "model": fit, "problems": problems, "next": next,
        });
        report["memory"]["default_budget_bytes"] = memory.default_budget().into();
        output::report(true, &report, |_| {})?;
        if status == "error" {
            bail!("{}; {next}", problems[0].message);
        }
        Ok(())
    }
}

fn check_host(cpu: &Result<Cpu, String>) -> Vec<Problem> {
    let mut problems = Vec::new();
    match cpu {
        Err(why) => problems.push(Problem::new("error", "cpu_tier", why)),
        Ok(cpu) if cpu.name() == Cpu::PORTABLE.name() => {
            let text = format!(
                "the portable kernels are in use, and they are many times slower than AVX2; unset {TIER_VARIABLE}, \
                 or give this machine a CPU model with AVX2"
            );
            problems.push(Problem::new("warning", "slow_kernels", text));
        }
        Ok(_) => {}
    }
    if let Err(error) = jitllm_sys::shared_atomics::SharedAtomics::create(1) {
        let text = format!("shared memory cannot be created: {error}; mount a writable /dev/shm");
        problems.push(Problem::new("error", "shared_memory", text));
    }
    problems
}

fn check_file(path: &Path, problems: &mut Vec<Problem>) -> Result<ModelFile, Problem> {
    let unusable = |error: jitllm_container::Error| Problem::new("error", "model_file", error);
    let file = ModelFile::open(path).map_err(unusable)?;
    let text = file.read_text().map_err(unusable)?;
    let tokenizer =
        Tokenizer::new(&text).map_err(|error| Problem::new("error", "tokenizer", error))?;
    let bar = output::bar("checking", file.pages().len() as u64, "{pos}/{len} pages");
    bar.wrap_iter(0..file.pages().len())
        .try_for_each(|page| file.read_page(page).map(drop))
        .map_err(unusable)?;
    let broken = text
        .chat_template
        .as_ref()
        .and_then(|source| ChatTemplate::new(source, &text, &tokenizer).err());
    problems.extend(broken.map(|error| Problem::new("warning", "chat_template", error)));
    Ok(file)
}

fn gpu_severity(settings: &ModelSettings) -> &'static str {
    if settings.devices.require_gpu {
        "error"
    } else {
        "warning"
    }
}

/// A machine that simply has no GPU is no problem, unless one was asked for.
fn check_devices(settings: &ModelSettings, survey: &Survey) -> Option<Problem> {
    let wanted = &settings.devices;
    let selection = settings.devices.devices.select(survey);
    let is_missed = survey.obstacle.is_some()
        || wanted.require_gpu
        || wanted.devices != jitllm_devices::Choice::Auto;
    let none = || {
        (wanted.require_gpu && selection.candidates.is_empty())
            .then(|| jitllm_devices::NO_GPU.into())
    };
    let why = selection.note.clone().or_else(none).filter(|_| is_missed)?;
    Some(Problem::new(gpu_severity(settings), "gpu_unusable", why))
}

/// Of each GPU that a model would use, by its name.
fn check_kernels(
    settings: &ModelSettings,
    survey: &Survey,
    problems: &mut Vec<Problem>,
) -> BTreeMap<String, KernelChecks> {
    let selection = DeviceSelection::new(settings.devices.clone(), || survey.clone());
    let mut all = BTreeMap::new();
    for candidate in selection.candidates() {
        let device = candidate.adapter.id();
        let _spinner = output::spinner("checking GPU kernels");
        let checks = KernelChecks::of(candidate.adapter.index);
        match checks
            .as_ref()
            .map_or_else(|why| Some(why.clone()), KernelChecks::failure)
        {
            Some(why) => {
                let text = format!(
                    "{device} cannot be used: {why}; update its driver, or use -devices cpu"
                );
                problems.push(Problem::new(gpu_severity(settings), "gpu_unusable", text));
            }
            None => {
                let warnings = checks.iter().flat_map(|checks| checks.warnings(&device));
                problems.extend(
                    warnings.map(|text| Problem::new("warning", "gpu_kernel_dropped", text)),
                );
            }
        }
        all.extend(checks.map(|checks| (device, checks)));
    }
    all
}

fn check_placement(
    file: &ModelFile,
    settings: &ModelSettings,
    survey: &Survey,
    budget: u64,
    problems: &mut Vec<Problem>,
) -> anyhow::Result<LayerSplit> {
    let selection = DeviceSelection::new(settings.devices.clone(), || survey.clone());
    let mut memory = Vec::new();
    for candidate in selection.candidates() {
        let bytes = DeviceView::from(candidate).within(budget);
        memory.push(DeviceMemory {
            free_bytes: bytes,
            attainable_bytes: bytes,
        });
    }
    let limits = settings.worker_limits(file.spec());
    let placement = predict_placement(file, limits, budget, selection, &memory);
    if placement.is_short && !memory.is_empty() {
        let part = match (placement.host_layers, placement.host_expert_layers) {
            (layers, 0) => format!("{layers} block(s)"),
            (0, experts) => format!("the experts of {experts} block(s)"),
            (layers, experts) => format!("{layers} block(s) and the experts of {experts} more"),
        };
        let why = placement.note.as_deref().unwrap_or_default();
        let text = format!("{part} would run on the host, as {why}");
        problems.push(Problem::new(gpu_severity(settings), "blocks_on_host", text));
    }
    Ok(to_api::layer_split(&placement.into()))
}

fn check_fit(
    file: &ModelFile,
    settings: &ModelSettings,
    survey: &Survey,
    budget: u64,
    problems: &mut Vec<Problem>,
) -> anyhow::Result<Fit> {
    let layers = check_placement(file, settings, survey, budget, problems)?;
    let weight_layout = WeightLayout::of(file)
        .with_host_layers(layers.host_layers as u32, layers.host_expert_layers as u32);
    let scratch_bytes = settings.scratch_bytes(file.spec(), budget);
    let weight_bytes = weight_layout.host_bytes;
    let least_bytes = weight_layout.least_bytes();
    let budget_bytes = budget.saturating_sub(scratch_bytes);
    let read_bytes_per_token = (least_bytes <= budget_bytes)
        .then(|| weight_layout.read_per_token(&weight_layout.plan(budget_bytes)));
    // Scratch grows with the budget, up to a point.
    let enough_for = |bytes: u64| {
        let needs = |budget: &u64| {
            Some(bytes + settings.scratch_bytes(file.spec(), *budget)).filter(|more| more > budget)
        };
        size_at_least(
            std::iter::successors(Some(bytes), needs)
                .last()
                .unwrap_or(bytes),
        )
    };
    let kv_bytes = jitllm_planner::kv_bytes_per_token(file.spec(), settings.worker.kv_type);
    let context = file.spec().context as u64;
    let kv_bytes = (kv_bytes / file.spec().layers.len() as u64 * layers.host_layers as u64).max(1);
    let weights = size(weight_bytes);
    let left = size(budget_bytes);
    let problem = match (
        read_bytes_per_token,
        budget_bytes.checked_sub(weight_bytes).map(|spare| spare / kv_bytes),
    ) {
        (None, _) => {
            let least = size(least_bytes);
            let enough = enough_for(least_bytes);
            let text = format!(
                "the weights need {least} even when paged, and the budget leaves {left}; free memory for a -host-mem \
                 of at least {enough}"
            );
            Some(Problem::new("error", "model_too_large", text))
        }
        (Some(read), None) => {
            let read = size(read);
            let enough = enough_for(weight_bytes + kv_bytes * context.min(1024));
            let text = format!(
                "the weights take {weights}, and the budget leaves {left}, so each token reads {read} from the disk; \
                 serve it as it is, use a smaller quantisation, or free memory for -host-mem {enough}"
            );
            Some(Problem::new("warning", "model_pages", text))
        }
        (_, Some(room)) => (room < context).then(|| {
            let text = format!(
                "beside all the weights, memory is left for about {room} of the model's {context} positions; \
                 free memory for longer prompts"
            );
            Problem::new("warning", "short_context", text)
        }),
    };
    problems.extend(problem);
    let fits = weight_bytes <= budget_bytes;
    Ok(Fit {
        fits,
        weight_bytes: weight_layout.weight_bytes,
        scratch_bytes,
        budget_bytes,
        least_bytes,
        read_bytes_per_token,
        layers,
    })
}
