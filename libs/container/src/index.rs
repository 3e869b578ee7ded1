//! The tensor table and the page table: how tensors are cut into pages.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::layout::{PANEL_ROWS, panel_bytes};
use crate::{ModelSpec, WeightType};

pub const MAX_PAGE_BYTES: usize = 8 << 20;
/// Pages start and end on this boundary, as direct reads require.
pub const PAGE_ALIGN: usize = 4096;
const SEGMENT_ALIGN: usize = 64;
/// A tensor is cut only between whole pairs of panels.
const CUT_ROWS: usize = 2 * PANEL_ROWS;

/// The part of the model that a page belongs to. A page never mixes groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Group {
    Embedding,
    Layer(u32),
    Expert { layer: u32, expert: u32 },
    Head,
}

impl Group {
    pub fn layer(self) -> Option<u32> {
        match self {
            Self::Layer(layer) | Self::Expert { layer, .. } => Some(layer),
            Self::Embedding | Self::Head => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    /// One row of little-endian f32.
    Vector,
    /// Rows interleaved sixteen at a time; see [`crate::layout`].
    Panel16,
}

/// A tensor to be written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorPlan {
    pub name: String,
    #[serde(rename = "type")]
    pub ty: WeightType,
    pub layout: Layout,
    pub rows: usize,
    pub cols: usize,
    pub group: Group,
}

impl TensorPlan {
    /// Bytes that `rows` consecutive rows take in a page.
    pub fn stored_bytes(&self, rows: usize) -> usize {
        match self.layout {
            Layout::Vector => rows * self.cols * 4,
            Layout::Panel16 => rows.div_ceil(PANEL_ROWS) * panel_bytes(self.ty, self.cols),
        }
    }

    fn check(&self) -> Result<(), String> {
        let Self {
            name,
            ty,
            rows,
            cols,
            ..
        } = self;
        if !(1..=1 << 24).contains(rows) || !(1..=1 << 24).contains(cols) {
            Err(format!(
                "tensor {name} has the impossible shape {rows} x {cols}"
            ))
        } else if cols % ty.block_len() != 0 {
            Err(format!(
                "tensor {name} is {cols} wide, which {ty} blocks of {} do not divide",
                ty.block_len()
            ))
        } else if self.layout == Layout::Vector && (*ty != WeightType::F32 || *rows != 1) {
            Err(format!("tensor {name} must be a single row of f32"))
        } else if self.stored_bytes(CUT_ROWS.min(*rows)) > MAX_PAGE_BYTES {
            Err(format!("tensor {name} is too wide for a page"))
        } else {
            Ok(())
        }
    }
}

/// Consecutive rows of a tensor within one page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Segment {
    pub page: usize,
    pub offset: usize,
    pub rows: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tensor {
    #[serde(flatten)]
    pub plan: TensorPlan,
    pub segments: Vec<Segment>,
}

impl Tensor {
    pub fn bytes(&self) -> u64 {
        self.plan.stored_bytes(self.plan.rows) as u64
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Page {
    pub group: Group,
    pub len: usize,
    /// From the first page. Pages follow each other, so this is derived and not stored.
    #[serde(skip)]
    pub offset: u64,
    #[serde(skip)]
    pub checksum: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Index {
    pub model: ModelSpec,
    pub pages: Vec<Page>,
    pub tensors: Vec<Tensor>,
}

impl Index {
    /// Fills pages with the tensors in the order given.
    pub fn paginate(model: &ModelSpec, plans: &[TensorPlan]) -> Result<Self, String> {
        let mut pages: Vec<Page> = Vec::new();
        let mut tensors = Vec::new();
        for plan in plans {
            plan.check()?;
            let mut segments = Vec::new();
            let mut rows_left = plan.rows;
            while rows_left > 0 {
                let open = pages.last().filter(|page| page.group == plan.group);
                let room = open.map_or(0, |page| MAX_PAGE_BYTES - page.len);
                let rows = if plan.stored_bytes(rows_left) <= room {
                    rows_left
                } else {
                    room / plan.stored_bytes(CUT_ROWS) * CUT_ROWS
                };
                if rows == 0 {
                    pages.push(Page {
                        group: plan.group,
                        len: 0,
                        offset: 0,
                        checksum: 0,
                    });
                    continue;
                }
                let page = pages.len() - 1;
                segments.push(Segment {
                    page,
                    offset: pages[page].len,
                    rows,
                });
                pages[page].len += plan.stored_bytes(rows).next_multiple_of(SEGMENT_ALIGN);
                rows_left -= rows;
            }
            tensors.push(Tensor {
                plan: plan.clone(),
                segments,
            });
        }
        for page in &mut pages {
            page.len = page.len.next_multiple_of(PAGE_ALIGN);
        }
        let index = Self {
            model: model.clone(),
            pages,
            tensors,
        };
        index.check()?;
        Ok(index)
    }

    /// Establishes what readers rely on: every segment lies within its page, and the model's
    /// tensors are all present with the shapes that its spec implies.
    pub fn check(&self) -> Result<(), String> {
        self.model.check()?;
        if self
            .pages
            .iter()
            .any(|page| page.len == 0 || page.len > MAX_PAGE_BYTES || page.len % PAGE_ALIGN != 0)
        {
            return Err("a page has an impossible length".into());
        }
        let mut by_name = HashMap::new();
        for tensor in &self.tensors {
            tensor.plan.check()?;
            if !self.segments_fit(tensor) {
                return Err(format!(
                    "tensor {} does not lie within its pages",
                    tensor.plan.name
                ));
            }
            if by_name
                .insert(tensor.plan.name.as_str(), &tensor.plan)
                .is_some()
            {
                return Err(format!("tensor {} appears twice", tensor.plan.name));
            }
        }
        for wanted in self.model.tensors() {
            let found = by_name
                .remove(wanted.name.as_str())
                .ok_or(format!("tensor {} is missing", wanted.name))?;
            if *found
                != (TensorPlan {
                    ty: found.ty,
                    ..wanted.clone()
                })
            {
                return Err(format!(
                    "tensor {} is {} x {} where the model needs {} x {}",
                    wanted.name, found.rows, found.cols, wanted.rows, wanted.cols
                ));
            }
        }
        by_name.keys().min().map_or(Ok(()), |name| {
            Err(format!("tensor {name} has no place in the model"))
        })
    }

    fn segments_fit(&self, Tensor { plan, segments }: &Tensor) -> bool {
        let mut rows_left = plan.rows;
        let each_fits = segments.iter().all(|segment| {
            let whole = segment.rows == rows_left
                || (segment.rows < rows_left && segment.rows % CUT_ROWS == 0);
            rows_left = rows_left.saturating_sub(segment.rows);
            whole
                && segment.rows > 0
                && segment.offset % SEGMENT_ALIGN == 0
                && self.pages.get(segment.page).is_some_and(|page| {
                    page.group == plan.group
                        && segment
                            .offset
                            .saturating_add(plan.stored_bytes(segment.rows))
                            <= page.len
                })
        });
        each_fits && rows_left == 0
    }
}
