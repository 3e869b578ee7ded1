//! Checks a file against the limits by its headers, and decodes it.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};
use jitllm_model::Tile;

use crate::error::Error;
use crate::sizes::Size;
use crate::{framing, pixels};

pub const MAX_FILE_BYTES: usize = 20 << 20;
/// A camera's 50 or 60 megapixels fit.
pub const MAX_PIXELS: usize = 64_000_000;
pub const MAX_SIDE: usize = 32_768;
pub const MAX_DECODED_BYTES: u64 = 256 << 20;
/// What may be inflated before the pixels, such as a colour profile.
const MAX_HEADER_BYTES: u64 = 16 << 20;

/// A file that is whole and within the limits.
pub struct ImageFile {
    bytes: Vec<u8>,
    format: ImageFormat,
    orientation: Orientation,
    size: Size,
}

fn decoder(bytes: &[u8], format: ImageFormat, memory: u64) -> Result<impl ImageDecoder, Error> {
    let mut limits = Limits::default();
    limits.max_alloc = Some(memory);
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    reader.limits(limits);
    Ok(reader.into_decoder()?)
}

fn check_size(Size { width, height }: Size) -> Result<(), Error> {
    if width == 0 || height == 0 {
        Err(Error::damaged("it has no pixels"))
    } else if width.max(height) > MAX_SIDE || width * height > MAX_PIXELS {
        Err(Error::TooManyPixels { width, height })
    } else {
        Ok(())
    }
}

/// Returns the size as it is stored, and how to turn the image upright.
fn read_headers(bytes: &[u8], format: ImageFormat) -> Result<(Size, Orientation), Error> {
    let mut decoder = decoder(bytes, format, MAX_HEADER_BYTES)?;
    let (width, height) = decoder.dimensions();
    let size = Size::new(width as usize, height as usize);
    check_size(size)?;
    if decoder.total_bytes() > MAX_DECODED_BYTES {
        return Err(Error::TooMuchMemory);
    }
    // Viewers show an image whose EXIF is damaged as it is stored.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((size, orientation))
}

impl ImageFile {
    /// The bytes tell the format, since clients often name the wrong one.
    pub fn open(bytes: Vec<u8>) -> Result<Self, Error> {
        if bytes.len() > MAX_FILE_BYTES {
            return Err(Error::TooManyBytes);
        }
        let format = image::guess_format(&bytes).map_err(|_| Error::UnknownFormat)?;
        let mut frames = Vec::new();
        let end = match format {
            ImageFormat::Png => framing::png_end(&bytes),
            ImageFormat::Jpeg => framing::jpeg_end(&bytes),
            ImageFormat::WebP => framing::webp_end(&bytes, &mut frames),
            ImageFormat::Gif => framing::gif_end(&bytes),
            _ => return Err(Error::UnknownFormat),
        };
        frames.into_iter().try_for_each(check_size)?;
        let is_cut = end.is_none_or(|end| end > bytes.len());
        let (stored, orientation) = match read_headers(&bytes, format) {
            Ok(_) | Err(Error::Damaged(_)) if is_cut => return Err(Error::Cut),
            headers => headers?,
        };
        let size = match orientation {
            Orientation::Rotate90
            | Orientation::Rotate270
            | Orientation::Rotate90FlipH
            | Orientation::Rotate270FlipH => stored.transposed(),
            _ => stored,
        };
        Ok(Self {
            bytes,
            format,
            orientation,
            size,
        })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// When it is upright.
    pub fn size(&self) -> Size {
        self.size
    }

    /// Returns it upright, on white. Of an animation, that is the first frame.
    pub fn decode(&self) -> Result<Tile, Error> {
        let decoder = decoder(&self.bytes, self.format, MAX_DECODED_BYTES)?;
        let mut image = DynamicImage::from_decoder(decoder)?;
        image.apply_orientation(self.orientation);
        Ok(pixels::to_rgb(image))
    }
}
