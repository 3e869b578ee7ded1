//! What the pager and its workers agree on.
//!
//! A worker leases a unit on its [`Seat`] and then reads the unit's place on the [`Board`]. The pager clears
//! the place and then reads the leases. Both are sequentially consistent, so at least one sees the other.

mod board;
mod claim;
mod geometry;
mod plan;
mod seat;
pub mod turns;

pub use board::{Board, Place};
pub use claim::{Claim, IDLE_KV_SHARE, total};
pub use geometry::{Geometry, Role, Unit};
pub use plan::{MOST_RING_FRAMES, Plan};
pub use seat::{Activity, Seat};
