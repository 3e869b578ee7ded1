//! What the pager and its workers share: the plan of a model's frames, and the tables in shared
//! memory through which they cooperate.
//!
//! Weights are read in *units*, each of one page or one expert. A *frame* is the memory that holds
//! one unit, and a *lease* keeps a unit in its frame while a worker computes with it.
//!
//! A worker leases a unit in its [`LeaseTable`] and then reads the unit's place in the
//! [`FrameMap`]. To evict a unit, the pager clears the place and then reads the leases. Both use
//! sequentially consistent atomics, so at least one of them sees what the other did.

mod claim;
mod frame_map;
mod lease_table;
mod plan;
pub mod turns;
mod weight_layout;

pub use claim::{Claim, HEADROOM_DIVISOR, IDLE_KV_DIVISOR, claimed_bytes};
pub use frame_map::{FrameLocation, FrameMap};
pub use lease_table::{Activity, LeaseTable};
pub use plan::{FramePlan, MAX_RING_FRAMES};
pub use weight_layout::{ReadPattern, Unit, WeightLayout};
