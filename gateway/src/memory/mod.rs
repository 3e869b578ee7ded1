//! Keeps the gateway within `-gateway-mem`.
//!
//! Each connection has an [`account::Account`]. Whatever grows with a client's input holds a
//! [`charge::Charge`] on it, which is taken before the memory is allocated. `ledger` has the rules.

pub mod account;
pub mod charge;
pub mod ledger;
pub mod release;
