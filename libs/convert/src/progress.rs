//! How a conversion tells its caller how far it has come.

/// Told of each stage in turn: a file's download, its checksum, the conversion.
pub trait Progress: Sync {
    /// Begins a stage and ends the one before. `total_bytes` is 0 if it is not known.
    fn start(&self, what: &str, total_bytes: u64);
    /// Adds to the bytes done in this stage.
    fn advance(&self, bytes: u64);
    /// A line about a download that resumes or waits, or about weights whose size or values will
    /// change. Those of the last kind come before the weights are downloaded or converted.
    fn notice(&self, line: &str);
}

impl Progress for () {
    fn start(&self, _: &str, _: u64) {}
    fn advance(&self, _: u64) {}
    fn notice(&self, _: &str) {}
}

/// For a conversion whose notices were given before its download.
pub(crate) struct WithoutNotices<'a>(pub &'a dyn Progress);

impl Progress for WithoutNotices<'_> {
    fn start(&self, what: &str, total_bytes: u64) {
        self.0.start(what, total_bytes);
    }

    fn advance(&self, bytes: u64) {
        self.0.advance(bytes);
    }

    fn notice(&self, _: &str) {}
}
