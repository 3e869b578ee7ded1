//! The buffers of a step, made once for the largest.

use jitllm_container::ModelSpec;
use jitllm_container::layout::{PANEL_ROWS, RUN_LEN};
use wgpu::Buffer;

use crate::device::Device;
use crate::plan::{self, RESULT_BYTES};
use crate::{Capacity, Error};

/// Rows of logits computed at once. A row is as wide as the vocabulary, so a whole batch would be large.
pub const LOGIT_ROWS: usize = 64;

/// Rows of logits that go back to the host at once.
pub const RAW_ROWS: usize = 16;

pub fn panels(rows: usize) -> usize {
    rows.next_multiple_of(PANEL_ROWS)
}

/// The floats in a row of the residual stream.
pub fn stream_width(spec: &ModelSpec) -> usize {
    spec.width.next_multiple_of(RUN_LEN)
}

/// Where keys and values start in a row of the QKV product, and where that ends.
pub fn qkv_columns(spec: &ModelSpec) -> [usize; 3] {
    let [queries, keys] = [spec.heads, spec.kv_heads].map(|heads| panels(heads * spec.head_size));
    [queries, queries + keys, queries + 2 * keys]
}

/// The bytes of each buffer, under the name that kernels know it by.
pub struct Sizes {
    buffers: [(&'static str, usize); 13],
    /// What goes to the device in a step, page tables aside, and the most that comes back.
    pub upload: usize,
    pub read_back: usize,
}

impl Sizes {
    pub fn of(spec: &ModelSpec, Capacity { tokens, .. }: Capacity) -> Self {
        let (pairs, experts) = spec.experts.map_or((tokens, 0), |experts| {
            (tokens * experts.used, experts.count)
        });
        let runs = |cols: usize| cols.div_ceil(RUN_LEN);
        let input_runs = (tokens * runs(spec.width.max(spec.heads * spec.head_size)))
            .max(pairs * runs(spec.ffn_width));
        let wide = (tokens * qkv_columns(spec)[2].max(panels(experts)))
            .max(pairs * 2 * panels(spec.ffn_width));
        let x = 4 * tokens * stream_width(spec);
        let plan = 4 * plan::most_words(spec, tokens);
        let results = tokens * RESULT_BYTES;
        let buffers = [
            ("x", x),
            ("input", input_runs * 4 * RUN_LEN),
            ("input_codes", input_runs * RUN_LEN),
            ("input_scales", input_runs * 8),
            // Queries, keys and values; router scores; or gate and up.
            ("wide", 4 * wide),
            // A block's output, before it joins `x`.
            ("delta", 4 * pairs * stream_width(spec)),
            (
                "partials",
                plan::most_parts(tokens) * spec.heads * 16 * (2 * spec.head_size.div_ceil(8) + 1),
            ),
            ("routes", 8 * pairs),
            ("order", 4 * pairs),
            ("jobs", 16 * pairs),
            ("plan", plan),
            (
                "logits",
                4 * tokens.min(LOGIT_ROWS) * panels(spec.vocab_size),
            ),
            ("results", results),
        ];
        let page = spec.layers * crate::cache::layer_bytes(spec);
        Self {
            buffers,
            upload: x + plan,
            read_back: x
                .max(results + 4 * tokens.min(RAW_ROWS) * panels(spec.vocab_size))
                .max(page),
        }
    }

    pub fn total(&self) -> usize {
        let all = self
            .buffers
            .iter()
            .map(|(_, bytes)| *bytes)
            .chain([self.upload, self.read_back]);
        all.map(|bytes| bytes.next_multiple_of(16)).sum()
    }

    pub fn largest(&self) -> usize {
        self.buffers
            .iter()
            .map(|(_, bytes)| *bytes)
            .max()
            .unwrap_or(0)
    }
}

pub struct Scratch(Vec<(&'static str, Buffer)>);

impl Scratch {
    pub fn new(device: &Device, sizes: &Sizes) -> Result<Self, Error> {
        let made = sizes
            .buffers
            .iter()
            .map(|(name, bytes)| Ok((*name, device.storage(*bytes)?)));
        made.collect::<Result<_, _>>().map(Self)
    }

    pub fn get(&self, name: &str) -> &Buffer {
        &self
            .0
            .iter()
            .find(|(known, _)| *known == name)
            .expect("one of the names above")
            .1
    }

    /// These buffers and a kernel's own.
    pub fn with<'a>(&'a self, own: &[(&'a str, &'a Buffer)]) -> Vec<(&'a str, &'a Buffer)> {
        self.0
            .iter()
            .map(|(name, buffer)| (*name, buffer))
            .chain(own.iter().copied())
            .collect()
    }
}
