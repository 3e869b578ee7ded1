//! Keeps a table with an entry for each key from growing with the keys that are not in use.

use std::collections::HashMap;

/// Call it before adding an entry. It looks only at a full table, which spreads its cost.
pub fn prune<T>(owners: &mut HashMap<u64, T>, is_in_use: impl Fn(&T) -> bool) {
    if owners.len() == owners.capacity() {
        owners.retain(|_, entry| is_in_use(entry));
        owners.reserve(owners.len());
    }
}
