//! The released words that the gateway writes to its logs and that `diagnose` tells apart.
//!
//! The logs hold them as text, so that a log from a later release, with new words, still opens.

// Values of `Record::code`.
pub const CONTEXT_LENGTH_EXCEEDED: &str = "context_length_exceeded";
pub const DRAINING: &str = "draining";
pub const QUEUE_FULL: &str = "queue_full";
pub const QUEUE_TIMEOUT: &str = "queue_timeout";

// Values of `PrefixCache::ended`.
pub const CACHE_OFF: &str = "off";
pub const EVICTED: &str = "evicted";
pub const NO_CHECKPOINT: &str = "no_checkpoint";

// Values of `Change::kind`.
pub const ALIAS_CHANGE: &str = "alias";
pub const MODEL_ADDED: &str = "model_added";
pub const TEMPLATE_CHANGE: &str = "template";
