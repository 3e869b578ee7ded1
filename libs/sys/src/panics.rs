//! Makes a panic end the process, except in libraries that report their failures by panicking.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};

thread_local!(static IS_CONTAINED: Cell<bool> = const { Cell::new(false) });

/// Makes a panic on any thread end the process, so that its parent notices.
pub fn make_fatal() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        if !IS_CONTAINED.get() {
            report(panic);
            std::process::exit(101);
        }
    }));
}

/// Returns the message if `work` panics. The caller must not use again what `work` was changing.
pub fn contain<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    let before = IS_CONTAINED.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CONTAINED.set(before);
    result.map_err(|cause| {
        let literal = cause.downcast_ref::<&str>().copied();
        cause
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(literal)
            .unwrap_or("a panic")
            .to_owned()
    })
}
