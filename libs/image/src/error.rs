//! Why an image is refused. Each message goes on from the image's name, and ends with what to do.

use crate::file::{MAX_DECODED_BYTES, MAX_FILE_BYTES, MAX_PIXELS, MAX_SIDE};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("is not a PNG, JPEG, WebP or GIF file; convert it to one of those")]
    UnknownFormat,
    #[error("is larger than {} MiB; scale it down", MAX_FILE_BYTES >> 20)]
    TooManyBytes,
    #[error(
        "has {width} x {height} pixels, and the limit is {MAX_PIXELS} in all and {MAX_SIDE} on a \
         side; scale it down"
    )]
    TooManyPixels { width: usize, height: usize },
    #[error(
        "takes more than {} MiB when it is decoded; scale it down, or save it with 8 bits",
        MAX_DECODED_BYTES >> 20
    )]
    TooMuchMemory,
    #[error("is cut short; send the whole file")]
    Cut,
    #[error("cannot be decoded: {0}; save it again")]
    Damaged(String),
}

impl Error {
    pub(crate) fn damaged(cause: impl ToString) -> Self {
        Self::Damaged(cause.to_string().trim().into())
    }
}

impl From<image::ImageError> for Error {
    fn from(error: image::ImageError) -> Self {
        match error {
            image::ImageError::Limits(_) => Self::TooMuchMemory,
            other => Self::damaged(other),
        }
    }
}
