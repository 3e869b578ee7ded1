use std::path::{Path, PathBuf};

use anyhow::bail;
use clap::Args;
use jitllm_container::ModelFile;
use jitllm_cpu::{Cpu, TIER_VARIABLE};
use jitllm_gateway::api::Devices;
use jitllm_sys::host::{self, Memory};
use jitllm_sys::units::size;
use jitllm_text::{ChatTemplate, Tokenizer};
use serde::Serialize;
use serde_json::json;

use super::hardware::describe_host;
use crate::output;

#[derive(Args)]
pub struct Doctor {
    #[arg(value_name = "MODEL.jlm")]
    model: Option<PathBuf>,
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
        let (message, next) =
            text.rsplit_once("; ").unwrap_or((&text, "correct that, and run `jitllm doctor` again"));
        Self { code, severity, message: message.to_owned(), next: next.to_owned() }
    }
}

impl Doctor {
    pub fn run(self) -> anyhow::Result<()> {
        let (cpu, memory) = (Cpu::select(), Memory::now());
        let mut problems = check_host(&cpu);
        if let Some(path) = &self.model {
            problems.extend(check_model(path, memory.default_budget()).err());
        }
        problems.sort_by_key(|problem| problem.severity);
        let next = match (problems.first(), &self.model) {
            (Some(problem), _) => problem.next.clone(),
            (None, Some(path)) => format!("jitllmd serve -load {}", path.display()),
            (None, None)
                if jitllm_gateway::model_files(&crate::daemon::default_models_folder()).is_empty() =>
            {
                "jitllmd serve -pull HuggingFaceTB/SmolLM2-360M-Instruct".into()
            }
            (None, None) => "jitllmd serve".into(),
        };
        let (status, runtime) =
            (problems.first().map_or("ok", |problem| problem.severity), host::container());
        let mut report = json!({
            "status": status, "host": describe_host(cpu.ok()), "memory": memory,
            "devices": Devices::of_this_host(memory.default_budget()).devices,
            "container": {"detected": runtime.is_some(), "runtime": runtime, "memory_limit_bytes": memory.cgroup_limit_bytes},
            "problems": problems, "next": next,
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
    if let Err(error) = jitllm_sys::control::Segment::create(1) {
        let text = format!("shared memory cannot be created: {error}; mount a writable /dev/shm");
        problems.push(Problem::new("error", "shared_memory", text));
    }
    problems
}

fn check_model(path: &Path, budget: u64) -> Result<(), Problem> {
    let unusable = |error: jitllm_container::Error| Problem::new("error", "model_file", error);
    let file = ModelFile::open(path).map_err(unusable)?;
    let text = file.read_text().map_err(unusable)?;
    let tokenizer = Tokenizer::new(&text).map_err(|error| Problem::new("error", "tokenizer", error))?;
    let (weights, context) = (file.weight_bytes(), file.spec().context);
    if weights >= budget {
        let (weights, budget) = (size(weights), size(budget));
        let text = format!(
            "the weights take {weights}, and the budget is {budget}; free memory, or use a smaller quantisation"
        );
        return Err(Problem::new("error", "model_too_large", text));
    }
    let bar = output::bar("checking", file.pages().len() as u64, "{pos}/{len} pages");
    bar.wrap_iter(0..file.pages().len())
        .try_for_each(|page| file.read_page(page).map(drop))
        .map_err(unusable)?;
    if let Some(source) = &text.chat_template {
        ChatTemplate::new(source, &text, &tokenizer)
            .map_err(|error| Problem::new("warning", "chat_template", error))?;
    }
    let room = (budget - weights) / jitllm_worker::kv_bytes_per_token(file.spec());
    if room < context as u64 {
        let text = format!(
            "memory is left for about {room} of the model's {context} positions; free memory for longer prompts"
        );
        return Err(Problem::new("warning", "short_context", text));
    }
    Ok(())
}
