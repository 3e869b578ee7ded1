//! Reads the GGUF keys that families share. Absent keys take llama.cpp's defaults.

pub(crate) mod metadata;

use metadata::{FromValue, Metadata};

use crate::Error;
use crate::sliding_window::SlidingWindow;

/// The keys under an architecture's prefix: `block_count` stands for `llama.block_count`.
pub(crate) struct GgufKeys<'a> {
    pub metadata: &'a Metadata,
    pub architecture: &'static str,
}

impl<'a> GgufKeys<'a> {
    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>, Error> {
        self.metadata.get(&format!("{}.{key}", self.architecture))
    }

    pub fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T, Error> {
        self.metadata
            .require(&format!("{}.{key}", self.architecture))
    }

    /// llama.cpp reads a factor of zero as absent.
    pub fn factor(&self, key: &str) -> Result<Option<f32>, Error> {
        Ok(self.get(key)?.filter(|factor| *factor != 0.0))
    }

    /// Refuses the file if this key has a value that the spec cannot express.
    pub fn refuse_if(&self, key: &str, is_unsupported: bool) -> Result<(), Error> {
        if !is_unsupported {
            return Ok(());
        }
        let feature = format!("the setting {}.{key}", self.architecture);
        Err(Error::unsupported(&self.metadata.path, feature))
    }

    /// A flag for each layer. The key lists them, or gives a period at which they are false.
    /// Without the key, `period` does, and a period of zero makes all true.
    pub fn pattern(&self, key: &str, layers: usize, period: usize) -> Result<Vec<bool>, Error> {
        if let Ok(Some(mut listed)) = self.get::<Vec<bool>>(key) {
            listed.resize(layers, false);
            return Ok(listed);
        }
        let period = self.get(key)?.unwrap_or(period);
        Ok((1..=layers)
            .map(|number| !number.is_multiple_of(period))
            .collect())
    }

    /// `period` is as for [`Self::pattern`].
    pub fn window(&self, layers: usize, period: usize) -> Result<Option<SlidingWindow>, Error> {
        let size = self
            .get("attention.sliding_window")?
            .filter(|size| *size > 0);
        let slides = self.pattern("attention.sliding_window_pattern", layers, period)?;
        Ok(size.map(|size| SlidingWindow { size, slides }))
    }
}
