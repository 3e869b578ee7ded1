//! What no reply shows, on the CPU and on a GPU: a model whose layers all differ, which no family
//! has yet, and the logits of prediction heads.

use std::fs;

use jitllm_container::{Extent, ModelFile, WeightType, seeded};
use jitllm_cpu::{Cpu, PageLease};
use jitllm_gpu::FEATURES_VARIABLE;
use jitllm_model::*;
use jitllm_planner::Stage;

use super::*;

const TOKENS: usize = 300;
const LIMITS: BatchLimits = BatchLimits {
    tokens: 100,
    chunk_tokens: 100,
};

/// All pages of a file, in memory.
pub struct Pages(Vec<Vec<u8>>);

pub struct Lease<'a>(&'a Pages);

impl PagedWeights for Pages {
    type Lease<'a> = Lease<'a>;

    fn request(&self, _: usize) -> Lease<'_> {
        Lease(self)
    }

    fn request_expert(&self, _: usize) -> Lease<'_> {
        Lease(self)
    }

    fn wait_until(&self, _: impl Fn() -> bool) -> Result<(), BackendError> {
        Ok(())
    }

    fn lend_cores<T>(&self, wait: impl FnOnce() -> T) -> T {
        wait()
    }

    fn is_paging_experts(&self) -> bool {
        false
    }

    fn expect_experts(&self, _: &[usize]) {}
    fn advance_to(&self, _: usize) {}
    fn wake_pager(&self) {}
    fn take_turn(&self) {}
}

impl PageLease for Lease<'_> {
    fn is_ready(&self) -> bool {
        true
    }

    fn should_end_before(&self, _: usize) -> bool {
        false
    }

    fn offset(&self, extent: Extent) -> usize {
        extent.offset
    }

    fn bytes(&self, extent: Extent, len: usize) -> &[u8] {
        &self.0.0[extent.page][extent.offset..][..len]
    }
}

pub fn mixed_model() -> ModelSpec {
    let shape = LlamaShape {
        layers: 4,
        width: 40,
        ffn_width: 50,
        heads: 4,
        kv_heads: 2,
        head_size: 12,
        vocab_size: 211,
        context: 512,
        norm_epsilon: 1e-5,
        rope: Rope::plain(1e4, 12, RopePairing::Halves),
    };
    let mut spec = ModelSpec::llama("mixed".into(), shape);
    spec.ropes
        .push(Rope::plain(500.0, 6, RopePairing::Adjacent));
    let [first, second, third, fourth] = &mut spec.attentions_mut().collect::<Vec<_>>()[..] else {
        unreachable!()
    };
    first.mask = Mask::Window(37);
    first.qk_norm = Some(QkNorm::AllHeads);
    second.heads = 3;
    second.kv_heads = 3;
    second.head_size = 40;
    second.rope = Some(1);
    third.mask = Mask::Window(37);
    third.rope = None;
    fourth.kv_heads = 1;
    fourth.qk_norm = Some(QkNorm::PerHead);
    fourth.biases.key = true;
    spec.layers[0].norms.placement = NormPlacement::Output;
    spec.layers[1].norms.kind = NormKind::Layer;
    spec.layers[1].ffn.mlp_mut().gated = false;
    spec.layers[2].norms.placement = NormPlacement::Stream;
    // With all in use, no rounding can change which are chosen.
    let experts = Experts { count: 3, used: 3 };
    let expert = MlpSpec {
        width: 70,
        ..*spec.layers[3].ffn.mlp()
    };
    spec.layers[3].ffn = FeedForward::Moe(MoeSpec::new(experts, Routing::SoftmaxOverUsed, expert));
    spec
}

pub fn runner(file: &ModelFile) -> ModelRunner<Pages> {
    let bytes = fs::read(file.path()).unwrap();
    let data = &bytes[file.data_start() as usize..];
    let pages = file
        .pages()
        .iter()
        .map(|page| data[page.offset as usize..][..page.len].to_vec());
    let program = Arc::new(Program::new(file.spec(), 512));
    let settings = CpuSettings {
        cpu: Cpu::select().unwrap(),
        threads: 2,
        tokens: LIMITS.tokens,
        kv_blocks: 64,
    };
    ModelRunner::new(
        program,
        file.tensors(),
        Pages(pages.collect()),
        LIMITS,
        settings,
    )
    .unwrap()
}

fn on_gpu(layers: std::ops::Range<usize>) -> Placement {
    Placement {
        stages: vec![Stage {
            adapter: 0,
            layers,
            host_experts: 0,
        }],
        kv_blocks: 64,
    }
}

fn with_host_experts(mut placement: Placement) -> Placement {
    placement.stages[0].host_experts = placement.gpu_layers();
    placement
}

/// The log-probabilities of some tokens, `step` at a time. `halfway` may move the layers.
fn scores(runner: &mut ModelRunner<Pages>, step: usize, halfway: Option<Placement>) -> Vec<f32> {
    let tokens: Vec<_> = (0..=TOKENS as u32).map(|i| i * i % 211).collect();
    let groups = runner.program.kv.groups().to_vec();
    let table = |group: usize| {
        (0..10)
            .map(|index| (index * groups.len() + group) as u32)
            .collect()
    };
    let mut tables: Vec<BlockTable> = (0..groups.len()).map(table).collect();
    let mut scores = Vec::new();
    for start in (0..TOKENS).step_by(step) {
        if let Some(placement) = halfway.as_ref().filter(|_| start == TOKENS / 2) {
            move_layers(runner, &tables, placement.clone());
        }
        for (group, table) in groups.iter().zip(&mut tables) {
            table[..group.state.first_block(start)].fill(NO_BLOCK);
        }
        let mut batch = Batch::default();
        for row in batch.push(&tokens[start..start + step], start, &tables) {
            let params = SamplingParams {
                logprobs: Some(0),
                ..SamplingParams::GREEDY
            };
            let given = Some(tokens[start + row + 1]);
            batch.request(
                row,
                SampleRequest {
                    params,
                    given,
                    ..SampleRequest::GREEDY
                },
            );
        }
        for output in runner.forward(&batch).unwrap() {
            let Output::Token(token) = output else {
                panic!("{output:?} after {start}")
            };
            scores.push(token.logprob);
        }
    }
    scores
}

fn move_layers(runner: &mut ModelRunner<Pages>, tables: &[BlockTable], placement: Placement) {
    let mut saved = Vec::new();
    for (group, table) in tables.iter().enumerate() {
        for &block in table.iter().filter(|block| **block != NO_BLOCK) {
            let place = [GroupBlock { group, block }];
            let mut contents = vec![0; runner.program.kv.whole_block().block_bytes()];
            runner.read_blocks(&place, &mut contents).unwrap();
            saved.push((place, contents));
        }
    }
    runner.set_placement(placement).unwrap();
    for (place, contents) in saved {
        runner.write_blocks(&place, &contents).unwrap();
    }
}

#[test]
fn layers_that_all_differ_give_one_result_wherever_they_run() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("mixed.jlm");
    seeded::write(&path, &mixed_model(), WeightType::F32, |_, _| {}).unwrap();
    let file = ModelFile::open(&path).unwrap();
    assert_eq!(*file.spec(), mixed_model());

    let mut runner = runner(&file);
    let expected = scores(&mut runner, 100, None);
    assert_eq!(scores(&mut runner, 1, None), expected);
    assert_eq!(
        scores(&mut runner, 25, Some(Placement::default())),
        expected
    );
    // To the GPU, then partly back, and then all the way.
    for (step, placement) in [
        (50, on_gpu(0..4)),
        (1, on_gpu(1..4)),
        (30, with_host_experts(on_gpu(1..4))),
        (75, Placement::default()),
    ] {
        let found = scores(&mut runner, step, Some(placement));
        let errors = found.iter().zip(&expected).map(|(a, b)| (a - b).abs());
        let largest = errors.fold(0.0, f32::max);
        assert!(
            largest < 0.02 && found != expected,
            "{step} at a time: off by {largest}"
        );
    }
}

/// The head's log-probability of each token from the third on. The last is a second guess.
fn draft_scores(runner: &mut ModelRunner<Pages>, tokens: &[u32]) -> Vec<f32> {
    let mut blocks = 0..;
    let mut table = |group: &KvGroup| match group.state.state_blocks() {
        0 => blocks.by_ref().take(10).collect(),
        each => blocks.by_ref().take(2 * each).collect(),
    };
    let mut tables: Vec<BlockTable> = runner.program.kv.groups().iter().map(&mut table).collect();
    let mut scores = Vec::new();
    let mut predict =
        |runner: &mut ModelRunner<Pages>, tables: &[BlockTable], start: usize, len: usize| {
            let mut batch = Batch {
                part: Part::Prediction,
                ..Batch::default()
            };
            batch.push(&tokens[start + 1..][..len], start, tables);
            // Not all rows, so that the CPU drops some.
            for row in (0..len).filter(|row| len == 1 || (start + row).is_multiple_of(2)) {
                let mut request = SampleRequest::GREEDY;
                request.params.logprobs = Some(0);
                request.given = Some(tokens[start + row + 2]);
                batch.request(row, request);
            }

            scores.extend(
                runner
                    .forward(&batch)
                    .unwrap()
                    .into_iter()
                    .map(|output| match output {
                        Output::Token(token) => token.logprob,
                        other => panic!("{other:?}"),
                    }),
            );
        };
    let known = tokens.len() - 3;
    for start in (0..known).step_by(99) {
        let mut batch = Batch::default();
        batch.push(&tokens[start..][..99], start, &tables);
        runner.forward(&batch).unwrap();
        predict(runner, &tables, start, 99);
        for table in &mut tables[runner.program.kv.paged_groups().len()..] {
            let half = table.len() / 2;
            table.rotate_left(half);
        }
    }
    runner.states().copy_row(98, 0);
    predict(runner, &tables, known, 1);
    scores
}

/// Runs the current test again in a process whose GPU has no f16 products, unless this is one.
fn passed_without_f16() -> bool {
    if std::env::var_os(FEATURES_VARIABLE).is_some() {
        return false;
    }
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(FEATURES_VARIABLE, "-f16")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}");
    true
}

#[test]
fn prediction_heads_give_the_logits_of_transformers() {
    // Their rounding can decide a router's near tie.
    if passed_without_f16() {
        return;
    }
    for family in ["qwen35-mtp", "glm4-moe-mtp", "deepseek-v3-mtp"] {
        let folder = tempfile::tempdir().unwrap();
        jitllm_testkit::copy_family(family, folder.path());
        let expected = fs::read(folder.path().join("expected.json")).unwrap();
        let mut expected: serde_json::Value = serde_json::from_slice(&expected).unwrap();
        let tokens: Vec<u32> = serde_json::from_value(expected["tokens"].take()).unwrap();
        let all: Vec<f32> = serde_json::from_value(expected["draft_logprobs"].take()).unwrap();
        let expected: Vec<_> = all.iter().step_by(2).chain(all.last()).collect();

        // llama.cpp's converter leaves DeepSeek's head out.
        let gguf = (family != "deepseek-v3-mtp").then(|| folder.path().join("model.gguf"));
        for source in gguf.into_iter().chain([folder.path().to_owned()]) {
            let path = folder.path().join("tiny.jlm");
            jitllm_convert::convert(source.to_str().unwrap(), &path, None, &()).unwrap();
            let file = ModelFile::open(&path).unwrap();
            let layers = file.spec().layers.len();
            let mut runner = runner(&file);
            for placement in [
                Placement::default(),
                on_gpu(0..layers),
                on_gpu(layers - 1..layers),
                with_host_experts(on_gpu(0..layers)),
            ] {
                runner.set_placement(placement).unwrap();
                let found = draft_scores(&mut runner, &tokens);
                assert_eq!(found.len(), expected.len());
                let errors = found.iter().zip(&expected).map(|(a, b)| (a - *b).abs());
                let largest = errors.fold(0.0, f32::max);
                assert!(largest < 0.01, "{source:?} of {family}: off by {largest}");
            }
        }
    }
}
