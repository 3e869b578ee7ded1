//! Groups a model's pages into units, and says when a forward pass reads each of them.

use std::ops::Range;

use jitllm_container::{Experts, Group, ModelFile, Page};
use jitllm_sys::mapping::HUGE_PAGE;

/// When a unit is read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReadPattern {
    /// Every step reads it, at this position in [`WeightLayout::cycle`].
    Cycle(usize),
    /// It holds rows of the embedding, and is read only when a token needs one of them.
    Lookup,
    /// Read when a router picks it. Experts of one class have one size, so they can take each
    /// other's frames.
    Expert { class: usize },
}

/// What is read and leased as one: a page, or all pages of an expert.
#[derive(Clone, Debug)]
pub struct Unit {
    pub pages: Range<usize>,
    /// Its offset from the model's first page.
    pub offset: u64,
    pub len: u64,
    pub layer: Option<u32>,
    pub role: ReadPattern,
    /// It runs on a GPU. It is read only to be uploaded, so no frame is kept for it.
    pub on_device: bool,
    /// It is the vision tower's, so even its home frame stays empty until an image needs it.
    pub is_deferred: bool,
}

/// A model's units, and the sizes that follow from them.
#[derive(Clone, Debug)]
pub struct WeightLayout {
    pub units: Vec<Unit>,
    /// The units that every step reads, in the order in which it does.
    pub cycle: Vec<usize>,
    /// The units that are experts, grouped by size.
    pub expert_classes: Vec<Vec<usize>>,
    pub weight_bytes: u64,
    /// The budget with which nothing is paged.
    pub host_bytes: u64,
    /// The size of a ring frame, which holds any unit but an expert.
    pub ring_frame_bytes: u64,
    pub(crate) experts: Experts,
    /// How many of the first units hold the embedding, which always stays on the host.
    embedding_units: usize,
}

impl WeightLayout {
    pub fn of(file: &ModelFile) -> Self {
        let spec = file.spec();
        let last = spec.layers.len() as u32 - 1;
        // A prediction head is read only if it is used, and goes wherever the last layer does.
        let mut pages = file.pages().to_vec();
        for page in &mut pages {
            match &mut page.group {
                Group::Layer(layer) if *layer > last => page.group = Group::LayerInputs,
                Group::Expert { layer, .. } => *layer = last.min(*layer),
                _ => {}
            }
        }
        Self::new(&pages, spec.has_tied_output(), spec.experts())
    }

    pub fn new(pages: &[Page], tied_output: bool, experts: Option<Experts>) -> Self {
        let mut units: Vec<Unit> = Vec::new();
        let mut expert_classes: Vec<Vec<usize>> = Vec::new();
        let mut cycle = Vec::new();
        let mut head = Vec::new();
        let same_expert =
            |a: &Page, b: &Page| matches!(a.group, Group::Expert { .. }) && a.group == b.group;
        for run in pages.chunk_by(same_expert) {
            let first = units.last().map_or(0, |unit| unit.pages.end);
            let group = run[0].group;
            let len = run.iter().map(|page| page.len as u64).sum();
            let mut role = ReadPattern::Lookup;
            match group {
                Group::Layer(_) => cycle.push(units.len()),
                Group::Embedding if tied_output => head.push(units.len()),
                Group::Head if !tied_output => head.push(units.len()),
                // A tied model's head page holds only a norm, which workers copy.
                Group::Embedding | Group::LayerInputs | Group::Head | Group::Vision => {}
                Group::Expert { .. } => {
                    let class = expert_classes
                        .iter()
                        .position(|class| units[class[0]].len == len);
                    let class = class.unwrap_or(expert_classes.len());
                    expert_classes.resize_with(expert_classes.len().max(class + 1), Vec::new);
                    expert_classes[class].push(units.len());
                    role = ReadPattern::Expert { class };
                }
            }
            let pages = first..first + run.len();
            let offset = run[0].offset;
            units.push(Unit {
                pages,
                offset,
                len,
                layer: group.layer(),
                role,
                on_device: false,
                is_deferred: group == Group::Vision,
            });
        }
        cycle.extend(head);
        for (position, unit) in cycle.iter().enumerate() {
            units[*unit].role = ReadPattern::Cycle(position);
        }

        let largest = units
            .iter()
            .filter(|unit| !unit.is_expert())
            .map(|unit| unit.len)
            .max()
            .unwrap_or(0);
        // Direct reads into huge pages cost far less CPU, which is worth a little padding.
        let padded = largest.next_multiple_of(HUGE_PAGE as u64);
        let weight_bytes = units.iter().map(|unit| unit.len).sum();
        Self {
            weight_bytes,
            host_bytes: weight_bytes,
            embedding_units: pages
                .iter()
                .take_while(|page| matches!(page.group, Group::Embedding | Group::LayerInputs))
                .count(),
            ring_frame_bytes: if padded - largest < largest / 8 {
                padded
            } else {
                largest
            },
            experts: experts.unwrap_or(Experts { count: 1, used: 1 }),
            units,
            cycle,
            expert_classes,
        }
    }

    /// The same model with only its first layers on the host, and the rest and the output head on
    /// GPUs. Of those on GPUs, the first `host_expert_layers` leave their experts on the host.
    pub fn with_host_layers(&self, host_layers: u32, host_expert_layers: u32) -> Self {
        if self
            .units
            .iter()
            .all(|unit| unit.layer.is_none_or(|layer| layer < host_layers))
        {
            return self.clone();
        }
        let mut split = self.clone();
        for (index, unit) in split.units.iter_mut().enumerate() {
            let end = host_layers + u32::from(unit.is_expert()) * host_expert_layers;
            let stays = unit.layer.is_some_and(|layer| layer < end);
            unit.on_device = !stays && index >= self.embedding_units && !unit.is_deferred;
            if !stays && !unit.is_expert() {
                unit.role = ReadPattern::Lookup;
            }
        }
        // The cycle starts with the first layers, so their positions do not change.
        split
            .cycle
            .retain(|unit| split.units[*unit].role != ReadPattern::Lookup);
        split.host_bytes = split.plan(u64::MAX).bytes;
        // Uploads need a ring, which may cost a small model more than it saves.
        if split.host_bytes < self.weight_bytes {
            split
        } else {
            self.clone()
        }
    }

    /// The share of an expert's bytes that an average token needs.
    pub fn routed_share(&self) -> f64 {
        self.experts.used as f64 / self.experts.count as f64
    }
}

impl Unit {
    /// Whether it is read only when a worker asks for it.
    pub fn is_on_demand(&self) -> bool {
        self.on_device || self.is_deferred
    }

    pub(crate) fn is_looked_up(&self) -> bool {
        self.role == ReadPattern::Lookup && !self.on_device
    }

    pub fn is_expert(&self) -> bool {
        matches!(self.role, ReadPattern::Expert { .. })
    }
}
