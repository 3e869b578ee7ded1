//! Decides who may use the server.

pub mod key_limits;
pub mod keys;
pub mod sites;

use keys::Keys;
use sites::AllowedSites;

/// The default lets everybody in.
#[derive(Clone, Default)]
pub struct Access {
    pub keys: Keys,
    pub sites: AllowedSites,
}
