//! Which GPUs there are, and which of them to use. Nothing here loads a driver.

mod choice;
mod obstacle;
mod survey;

pub use choice::{Candidate, Choice, NO_GPU, Selection};
pub use obstacle::find_obstacle;
pub use survey::{Adapter, Kind, Survey};
