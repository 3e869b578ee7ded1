//! Decides who may use the server.

pub mod image_hosts;
pub mod key_limits;
pub mod keys;
mod owners;
pub mod sites;
pub mod token_rate;

use image_hosts::ImageHosts;
use keys::Keys;
use sites::AllowedSites;

/// The default lets everybody in, and fetches nothing.
#[derive(Clone, Default)]
pub struct Access {
    pub keys: Keys,
    pub sites: AllowedSites,
    pub image_hosts: ImageHosts,
}
