//! What the pager and its workers agree on.
//!
//! A worker leases a unit on its [`LeaseTable`] and then reads the unit's place on the [`FrameMap`]. The pager clears
//! the place and then reads the leases. Both are sequentially consistent, so at least one sees the other.

mod claim;
mod frame_map;
mod geometry;
mod lease_table;
mod plan;
pub mod turns;

pub use claim::{Claim, IDLE_KV_SHARE, total};
pub use frame_map::{FrameMap, Place};
pub use geometry::{Geometry, Role, Unit};
pub use lease_table::{Activity, LeaseTable};
pub use plan::{MOST_RING_FRAMES, Plan};
