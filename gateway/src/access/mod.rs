//! Who may use the server.

mod keys;
mod sites;
mod slots;

pub use keys::{Key, Keys};
pub use sites::Sites;
pub use slots::{Slot, Slots};

/// The default lets everybody in.
#[derive(Clone, Default)]
pub struct Access {
    pub keys: Keys,
    pub sites: Sites,
}
