//! One step while its dispatches are recorded.

use jitllm_model::ops::Residual;

use crate::device::Device;
use crate::plan::Plan;
use crate::recorder::Recorder;
use crate::work::{Tiling, Work};

pub struct Pass {
    pub recorder: Recorder,
    pub plan: Plan,
    /// An addition to the residual stream that the next norm's kernel will carry out.
    pub pending: Option<Residual>,
    pub tiling: Tiling,
}

impl Pass {
    pub fn new(device: &Device, plan: Plan) -> Self {
        Self {
            recorder: Recorder::default(),
            plan,
            pending: None,
            tiling: Tiling::of(device),
        }
    }

    /// For an ordinary matrix.
    pub fn work(&self, rows: usize) -> Work {
        self.tiling.work(rows, 1)
    }
}
