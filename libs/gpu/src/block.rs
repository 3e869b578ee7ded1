//! A transformer block and the output head, as weights and kernels on a device.

use jitllm_container::layout::RUN_LEN;
use jitllm_container::{Experts, ModelSpec, WeightType, names};
use wgpu::Buffer;

use crate::Error;
use crate::cache::{Cache, head_variables};
use crate::device::Device;
use crate::kernel::{Bound, Variables, float, variables};
use crate::plan::{MOST_ALTERNATIVES, Plan, SETTINGS_WORDS};
use crate::product::{Product, Source, WIDTHS, Wiring, Work, is_packed};
use crate::recorder::Recorder;
use crate::scratch::{LOGIT_ROWS, Scratch, panels, qkv_columns, stream_width};

/// What a block has left in `delta` for the next norm to add.
#[derive(Clone, Copy)]
pub enum Pending {
    Nothing,
    Attention,
    FeedForward,
}

/// Makes the parts of a model on a device.
pub struct Loader<'a> {
    pub device: &'a Device,
    pub scratch: &'a Scratch,
    pub spec: &'a ModelSpec,
}

/// One step, as every block sees it.
pub struct Pass<'a> {
    pub recorder: Recorder<'a>,
    pub spec: &'a ModelSpec,
    pub plan: &'a Plan,
    /// A kernel for every product to use, whatever its size.
    pub forced: Option<usize>,
}

pub struct Norm {
    kernel: Bound,
    weights: Option<Buffer>,
}

struct Router {
    scores: Product,
    route: Bound,
    group: Bound,
    experts: Experts,
}

pub struct Block {
    attention_norm: Norm,
    qkv: Product,
    merge: Bound,
    output: Product,
    ffn_norm: Norm,
    router: Option<Router>,
    gate_up: Product,
    gate: Bound,
    down: Product,
}

pub struct Head {
    norm: Norm,
    logits: Product,
    sample: Bound,
}

impl Loader<'_> {
    fn bind(&self, name: &str, variables: Variables) -> Result<Bound, Error> {
        self.device.bind(name, variables, &self.scratch.with(&[]))
    }

    /// The forms in which to write `cols` activations for weights of these types.
    fn emitting(&self, cols: usize, types: impl Iterator<Item = WeightType>) -> Variables {
        let forms: Vec<_> = types.map(|ty| is_packed(self.device, ty)).collect();
        variables![
            cols = cols,
            packed = forms.contains(&true),
            floats = forms.contains(&false)
        ]
    }

    fn bind_norm(
        &self,
        weights: Option<Buffer>,
        types: impl Iterator<Item = WeightType>,
    ) -> Result<Norm, Error> {
        let own = variables![
            residual_scale = float(self.spec.scales.residual),
            norm_epsilon = float(self.spec.norm_epsilon),
            encoder = self.spec.traits.encoder,
        ];
        let buffers = self.scratch.with(
            &weights
                .iter()
                .map(|buffer| ("weights", buffer))
                .collect::<Vec<_>>(),
        );
        let kernel = self.device.bind(
            "norm",
            [self.emitting(self.spec.width, types), own].concat(),
            &buffers,
        )?;
        Ok(Norm { kernel, weights })
    }

    /// Only adds what is pending, for a stream that goes on elsewhere.
    pub fn settle(&self) -> Result<Norm, Error> {
        self.bind_norm(None, std::iter::empty())
    }

    pub fn norm(
        &self,
        source: &dyn Source,
        name: &str,
        types: impl Iterator<Item = WeightType>,
    ) -> Result<Norm, Error> {
        let bias = self.spec.norm_bias(name);
        let buffer = self.vectors(
            source,
            &Vec::from_iter([name].into_iter().chain(bias.as_deref())),
            stream_width(self.spec),
        )?;
        self.bind_norm(Some(buffer), types)
    }

    pub fn block(&self, source: &dyn Source, layer: usize) -> Result<Block, Error> {
        let spec = self.spec;
        let name = |part: &str| names::in_layer(layer, part);
        let product = |title, parts: &[&str], out, stride, routed: Option<usize>| {
            let experts: Vec<Vec<_>> = match spec.experts.filter(|_| routed.is_some()) {
                None => vec![
                    parts
                        .iter()
                        .map(|part| source.tensor(&name(part)))
                        .collect(),
                ],
                Some(experts) => (0..experts.count)
                    .map(|expert| {
                        parts
                            .iter()
                            .map(|part| source.tensor(&names::in_expert(layer, expert, part)))
                            .collect()
                    })
                    .collect(),
            };
            let wiring = Wiring {
                out,
                stride,
                routed,
            };
            let adjusts = self.adjusts(source, layer, parts, &wiring)?;
            let mut product =
                Product::load((self.device, self.scratch), source, title, &experts, wiring)?;
            product.adjusts = adjusts;
            Ok::<_, Error>(product)
        };
        let router = |experts: Experts| {
            let shape = || {
                variables![
                    experts = experts.count,
                    uses = experts.used,
                    over_all = spec.traits.softmax_over_all_experts
                ]
            };
            let scores = product(
                "route",
                &[names::FFN_ROUTER],
                "wide",
                panels(experts.count),
                None,
            )?;
            Ok(Router {
                scores,
                route: self.bind("route", shape())?,
                group: self.bind("group", shape())?,
                experts,
            })
        };
        let width = stream_width(spec);
        let used = spec.experts.map(|experts| experts.used);
        let qkv = product(
            "qkv",
            &[names::ATTN_Q, names::ATTN_K, names::ATTN_V],
            "wide",
            qkv_columns(spec)[2],
            None,
        )?;
        let output = product("attention_out", &[names::ATTN_OUTPUT], "delta", width, None)?;
        let router = spec.experts.map(router).transpose()?;
        let gate_up = product(
            "gate_up",
            spec.ffn_inputs(),
            "wide",
            2 * panels(spec.ffn_width),
            used,
        )?;
        let down = product("down", &[names::FFN_DOWN], "delta", width, used.map(|_| 1))?;
        let ffn_types = gate_up
            .types()
            .chain(router.iter().flat_map(|router| router.scores.types()));
        let merged = self.emitting(spec.heads * spec.head_size, output.types());
        let activation = variables![
            activation = format!("{:?}", spec.traits.activation),
            gated = spec.ffn_inputs().len() > 1
        ];
        Ok(Block {
            attention_norm: self.norm(source, &name(names::ATTN_NORM), qkv.types())?,
            merge: self.bind("merge", [head_variables(spec), merged].concat())?,
            ffn_norm: self.norm(source, &name(names::FFN_NORM), ffn_types)?,
            gate: self.bind(
                "gate",
                [self.emitting(spec.ffn_width, down.types()), activation].concat(),
            )?,
            qkv,
            output,
            router,
            gate_up,
            down,
        })
    }

    pub fn head(&self, source: &dyn Source) -> Result<Head, Error> {
        let spec = self.spec;
        let matrix = source.tensor(if spec.tied_output {
            names::EMBEDDING
        } else {
            names::OUTPUT
        });
        let wiring = Wiring {
            out: "logits",
            stride: panels(spec.vocab_size),
            routed: None,
        };
        let logits = Product::load(
            (self.device, self.scratch),
            source,
            "logits",
            &[vec![matrix]],
            wiring,
        )?;
        Ok(Head {
            norm: self.norm(source, names::OUTPUT_NORM, logits.types())?,
            sample: self.sample()?,
            logits,
        })
    }

    pub fn sample(&self) -> Result<Bound, Error> {
        let vocabulary = self.spec.vocab_size;
        let scale = float(self.spec.scales.logits);
        self.bind(
            "sample",
            variables![
                vocabulary = vocabulary,
                logit_scale = scale,
                result_pairs = 1 + MOST_ALTERNATIVES
            ],
        )
    }
}

impl Norm {
    /// `list` is where the plan lists the rows' tokens, or zero for the first tokens.
    pub fn record(&self, pass: &mut Pass, pending: Pending, list: usize, rows: usize) {
        let arguments = match (pending, pass.spec.experts) {
            (Pending::Nothing, _) => [list, 0, 0],
            (Pending::FeedForward, Some(experts)) => [list, experts.used, 1],
            _ => [list, 1, 0],
        };
        pass.recorder
            .run("norm", &self.kernel, &arguments, [rows, 1]);
    }
}

/// Workgroups of `threads` that emit a row of `cols`, four to a thread.
fn emitters(cols: usize, threads: usize) -> usize {
    cols.next_multiple_of(RUN_LEN).div_ceil(4 * threads)
}

impl Block {
    pub fn record(&self, pass: &mut Pass, cache: &Cache, pending: Pending) {
        let spec = pass.spec;
        let tokens = pass.plan.tokens;
        let mut work = Work::new(tokens, 1, pass.forced);
        self.attention_norm.record(pass, pending, 0, tokens);
        self.qkv.record(&mut pass.recorder, work);
        cache.record(&mut pass.recorder, spec, pass.plan);
        pass.recorder.run(
            "attention_merge",
            &self.merge,
            &[],
            [emitters(spec.heads * spec.head_size, 64), tokens],
        );
        self.output.record(&mut pass.recorder, work);

        self.ffn_norm.record(pass, Pending::Attention, 0, tokens);
        let recorder = &mut pass.recorder;
        if let Some(Router {
            scores,
            route,
            group,
            experts,
        }) = &self.router
        {
            scores.record(recorder, work);
            work = Work::new(tokens * experts.used, experts.count, pass.forced);
            recorder.run("route", route, &[], [tokens, 1]);
            recorder.run(
                "route",
                group,
                &[work.rows, WIDTHS[work.kernel], work.jobs],
                [1, 1],
            );
        }
        self.gate_up.record(recorder, work);
        recorder.run(
            "activate",
            &self.gate,
            &[],
            [emitters(spec.ffn_width, 128), work.rows],
        );
        self.down.record(recorder, work);
    }

    pub fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        let products = [&self.qkv, &self.output, &self.gate_up, &self.down].into_iter();
        let products = products.chain(self.router.iter().map(|router| &router.scores));
        products
            .flat_map(Product::buffers)
            .chain(&self.attention_norm.weights)
            .chain(&self.ffn_norm.weights)
    }
}

impl Head {
    pub fn record_logits(&self, pass: &mut Pass, outputs: std::ops::Range<usize>) {
        self.norm.record(
            pass,
            Pending::FeedForward,
            pass.plan.outputs + outputs.start,
            outputs.len(),
        );
        self.logits
            .record(&mut pass.recorder, Work::new(outputs.len(), 1, pass.forced));
    }

    pub fn record(&self, pass: &mut Pass, outputs: usize) {
        for first in (0..outputs).step_by(LOGIT_ROWS) {
            let rows = LOGIT_ROWS.min(outputs - first);
            let plan = pass.plan;
            self.record_logits(pass, first..first + rows);
            pass.recorder.run(
                "sample",
                &self.sample,
                &[plan.settings + first * SETTINGS_WORDS, first],
                [rows, 1],
            );
        }
    }

    pub fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        self.logits.buffers().chain(&self.norm.weights)
    }
}
