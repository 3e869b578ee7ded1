//! One step while its dispatches are recorded.

use jitllm_model::ops::Residual;

use crate::plan::Plan;
use crate::recorder::Recorder;

pub struct Pass<'a> {
    pub recorder: Recorder<'a>,
    pub plan: &'a Plan,
    /// An addition to the residual stream that the next norm's kernel will carry out.
    pub pending: Option<Residual>,
    /// A kernel for every product to use, whatever its size. It is for warming up.
    pub forced_kernel: Option<usize>,
}
