//! How a conversion tells its caller how far it has come.

/// Told of each stage in turn: a file's download, its checksum, the conversion.
pub trait Progress: Sync {
    /// Begins a stage and ends the one before. `total_bytes` is 0 if it is not known.
    fn start(&self, what: &str, total_bytes: u64);
    /// Adds to the bytes done in this stage.
    fn advance(&self, bytes: u64);
}

impl Progress for () {
    fn start(&self, _: &str, _: u64) {}
    fn advance(&self, _: u64) {}
}
