//! Converts, scales and crops pixels, with the rounding of transformers' processors.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::DynamicImage;
use jitllm_model::{Filter, Tile};

use crate::error::Error;
use crate::sizes::Size;

fn on_white(value: u8, alpha: u8) -> u8 {
    let [value, alpha] = [value, alpha].map(u32::from);
    ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8
}

fn flatten<T: Copy>(samples: &[T], channels: usize, byte: impl Fn(T) -> u8) -> Vec<u8> {
    let mut rgb = Vec::with_capacity(samples.len() / channels * 3);
    for pixel in samples.chunks_exact(channels) {
        let (colour, alpha) = match *pixel {
            [grey, alpha] => ([grey; 3], byte(alpha)),
            [red, green, blue] => ([red, green, blue], 255),
            [red, green, blue, alpha] => ([red, green, blue], byte(alpha)),
            _ => ([pixel[0]; 3], 255),
        };
        rgb.extend(colour.map(|value| on_white(byte(value), alpha)));
    }
    rgb
}

pub fn to_rgb(image: DynamicImage) -> Tile {
    let [width, height] = [image.width(), image.height()].map(|side| side as usize);
    let channels = usize::from(image.color().channel_count());
    let pixels = match image {
        DynamicImage::ImageRgb8(rgb) => rgb.into_raw(),
        other => match other.as_flat_samples_u16() {
            Some(wide) => flatten(wide.samples, channels, |value| (value >> 8) as u8),
            None => flatten(other.as_bytes(), channels, |value| value),
        },
    };
    Tile {
        width,
        height,
        pixels,
    }
}

/// Rows are scaled before columns, since each pass rounds to bytes and torchvision has that order.
pub fn resize(image: Tile, size: Size, filter: Filter) -> Result<Tile, Error> {
    let between = Size::new(size.width, image.height);
    resize_axis(resize_axis(image, between, filter)?, size, filter)
}

fn resize_axis(image: Tile, Size { width, height }: Size, filter: Filter) -> Result<Tile, Error> {
    if (image.width, image.height) == (width, height) {
        return Ok(image);
    }
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(match filter {
        Filter::Bilinear => FilterType::Bilinear,
        Filter::Bicubic => FilterType::CatmullRom,
        Filter::Lanczos => FilterType::Lanczos3,
    }));
    let mut pixels = vec![0; width * height * 3];
    let source =
        TypedImageRef::<U8x3>::from_buffer(image.width as u32, image.height as u32, &image.pixels)
            .map_err(Error::damaged)?;
    let mut target = TypedImage::<U8x3>::from_buffer(width as u32, height as u32, &mut pixels)
        .map_err(Error::damaged)?;
    Resizer::new()
        .resize_typed(&source, &mut target, &options)
        .map_err(Error::damaged)?;
    Ok(Tile {
        width,
        height,
        pixels,
    })
}

/// Cuts an image, whose sides are multiples of the tile's, into tiles row by row.
pub fn split(image: &Tile, Size { width, height }: Size) -> Vec<Tile> {
    let line_len = image.width * 3;
    let mut tiles = Vec::new();
    for band in image.pixels.chunks(line_len * height) {
        for start in (0..line_len).step_by(width * 3) {
            let lines = band.chunks(line_len);
            let lines: Vec<_> = lines.map(|line| &line[start..][..width * 3]).collect();
            tiles.push(Tile {
                width,
                height,
                pixels: lines.concat(),
            });
        }
    }
    tiles
}
