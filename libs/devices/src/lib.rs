//! Which GPUs there are, and which of them to use. Nothing here loads a driver.

mod checks;
mod choice;
mod cpu_experts;
mod obstacle;
mod probe;
mod survey;
mod workers;

pub use checks::{KernelChecks, Trial};
pub use choice::{Candidate, Choice, NO_GPU, Selection};
pub use cpu_experts::CpuExperts;
pub use obstacle::find_obstacle;
pub use survey::{Adapter, Kind, Survey};
pub use workers::{Role, Workers};
