//! Devices that have failed: what may still be asked of them, and when they are tried again.

use std::time::{Duration, Instant};

use super::{Placer, Wish};
use crate::Error;
use crate::site::Layout;

/// A device that has failed is tried again after this long, and after twice as long each further time.
pub const FIRST_RETRY: Duration = Duration::from_secs(60);
const LAST_RETRY: Duration = Duration::from_secs(3600);

pub struct Setback {
    pub what: String,
    /// The most that the device may be asked for from now on.
    pub ceiling: u64,
}

impl Placer {
    /// Devices that have failed get another chance.
    pub fn set_wish(&mut self, wish: Wish) {
        self.is_changed = wish.place != self.wish.place;
        self.is_fresh = true;
        self.retry_at = None;
        self.setbacks.clear();
        let names = wish.names();
        if self.is_changed {
            self.names.clear();
        }
        self.wish = wish;
        // Its number may have passed to another adapter, such as a software one.
        for (index, name) in self
            .names
            .clone()
            .into_iter()
            .filter(|(index, name)| names.get(index) != Some(name))
        {
            self.set_back(
                index,
                Setback {
                    what: format!("{name} has gone"),
                    ceiling: 0,
                },
            );
        }
        names
            .into_iter()
            .for_each(|(index, name)| _ = self.names.entry(index).or_insert(name));
    }

    fn set_back(&mut self, adapter: usize, setback: Setback) {
        self.setbacks.insert(adapter, setback);
        if self.retry_at.is_none() {
            self.retry_at = Some(Instant::now() + self.retry_pause);
            self.retry_pause = LAST_RETRY.min(2 * self.retry_pause);
        }
    }

    pub fn retry_failed_devices(&mut self) -> Result<(), Error> {
        if self.retry_at.is_some_and(|at| at <= Instant::now()) {
            self.set_wish(Wish::surveyed(self.wish.place.clone())?);
        }
        Ok(())
    }

    /// Takes note of a device's error, so that the next layout asks less of it. Any other error is returned.
    pub fn learn_from(&mut self, error: Error, layout: &Layout) -> Result<(), Error> {
        let Error::Device {
            adapter,
            allocated,
            error,
        } = error
        else {
            return Err(error);
        };
        let part = layout.parts.iter().find(|part| part.adapter == adapter);
        let ceiling = match error {
            // Uploads take some more for a while.
            jitllm_gpu::Error::OutOfMemory => {
                part.map_or(0, |part| self.bytes(part, layout))
                    .min(allocated)
                    / 8
                    * 7
            }
            _ => 0,
        };
        self.set_back(
            adapter,
            Setback {
                what: error.to_string(),
                ceiling,
            },
        );
        self.fallbacks += 1;
        Ok(())
    }
}
