//! Compares decoding with Pillow and tiles with transformers, by what `scripts/record-images.py`
//! recorded.

use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use image::{ImageFormat, RgbImage};
use jitllm_image::{Error, ImageFile, Layout, MAX_FILE_BYTES, Piece, Size};
use jitllm_model::VisionSpec;
use serde_json::{Value, json};

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/files")
        .join(name)
}

fn samples() -> Vec<(String, Vec<u8>)> {
    let entries = fs::read_dir(path("")).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let names = names.filter_map(|name| Some(name.strip_suffix(".expected.png")?.to_owned()));
    let all: Vec<_> = names
        .map(|name| (name.clone(), fs::read(path(&name)).unwrap()))
        .collect();
    assert_eq!(all.len(), 15);
    all
}

/// A token has 16 pixels on a side.
fn vision(family: &str) -> VisionSpec {
    let smolvlm = |splits| json!({"smol_vlm": {"longest_edge": 96, "tile": 32, "splits": splits}});
    let (processor, filter) = match family {
        "split" => (smolvlm(true), "lanczos"),
        "whole" => (smolvlm(false), "lanczos"),
        "gemma3" => (json!({"gemma3": {"side": 48}}), "bilinear"),
        "gemma4" => (json!({"gemma4": {"most_tokens": 70}}), "bicubic"),
        _ => (
            json!({"qwen": {"least_pixels": 1024, "most_pixels": 16384}}),
            "bicubic",
        ),
    };
    let merger = json!({
        "joining": "concatenated", "is_standardised": false, "epsilon": 0, "has_biases": false,
    });
    let tower = json!({
        "width": 32, "patch_size": 8, "merge_size": 2, "mean": [0, 0, 0], "deviation": [1, 1, 1],
        "has_patch_bias": false, "positions": {"grid": {"side": 4}}, "merger": merger,
        "layers": [], "limits": [], "taps": [],
    });
    let vision = json!({"processor": processor, "filter": filter, "tower": tower});
    serde_json::from_value(vision).unwrap()
}

fn pattern(width: u32, height: u32) -> ImageFile {
    let value = |x: u32, y: u32, channel: u32| {
        (x * x * 3 + y * 7 + x * y * (channel + 1) + channel * 90) as u8
    };
    let image = RgbImage::from_fn(width, height, |x, y| {
        [0, 1, 2].map(|c| value(x, y, c)).into()
    });
    let mut file = Cursor::new(Vec::new());
    image.write_to(&mut file, ImageFormat::Png).unwrap();
    ImageFile::open(file.into_inner()).unwrap()
}

fn adler32<'a>(bytes: impl Iterator<Item = &'a u8>) -> u32 {
    let (low, high) = bytes.fold((1, 0), |(low, high), byte| {
        let low = (low + u32::from(*byte)) % 65521;
        (low, (high + low) % 65521)
    });
    high << 16 | low
}

#[test]
fn files_are_read_as_pillow_reads_them() {
    for (name, bytes) in samples() {
        let expected = image::open(path(&format!("{name}.expected.png"))).unwrap();
        let file = ImageFile::open(bytes).unwrap();
        let found = file.decode().unwrap();
        let size = Size::new(expected.width() as usize, expected.height() as usize);
        assert_eq!(
            [file.size(), Size::new(found.width, found.height)],
            [size; 2],
            "{name}"
        );
        let pairs = found.pixels.iter().zip(expected.as_bytes());
        let largest = pairs.map(|(a, b)| a.abs_diff(*b)).max().unwrap();
        // The standard lets JPEG decoders round in their own ways.
        let allowed = if name.ends_with(".jpg") { 4 } else { 0 };
        assert!(largest <= allowed, "{name} differs by {largest}");
    }
}

#[test]
fn tiles_have_the_pixels_of_each_familys_processor() {
    let cases = fs::read_to_string(path("tiles.jsonl")).unwrap();
    assert_eq!(cases.lines().count(), 45);
    let differs = |line: &&str| {
        let case: Value = serde_json::from_str(line).unwrap();
        let [width, height] = [0, 1].map(|side| case["size"][side].as_u64().unwrap() as u32);
        let file = pattern(width, height);
        let layout = Layout::new(&vision(case["family"].as_str().unwrap()), file.size());
        let tiles = layout.tiles(&file).unwrap();
        assert_eq!(
            json!([tiles.len(), tiles[0].height, tiles[0].width]),
            case["shape"],
            "{case}"
        );
        let places = layout
            .pieces()
            .into_iter()
            .filter(|piece| *piece == Piece::Tile);
        assert_eq!([places.count(), layout.tile_count()], [tiles.len(); 2]);
        adler32(tiles.iter().flat_map(|tile| &tile.pixels)) != case["adler32"]
    };
    assert_eq!(cases.lines().filter(differs).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn any_shape_gives_tiles_that_the_tower_takes() {
    let sides = [1, 2, 15, 17, 100, 1953, 32_768];
    for vision in ["split", "whole", "gemma3", "gemma4", "qwen"].map(vision) {
        for size in sides
            .iter()
            .flat_map(|width| sides.map(|height| Size::new(*width, height)))
        {
            let layout = Layout::new(&vision, size);
            let is_whole = [layout.tile.width, layout.tile.height].map(|side| side % 16) == [0, 0];
            let fits = (1..=vision.most_tile_tokens()).contains(&layout.tile_tokens);
            assert!(is_whole && fits, "{size:?} gives {layout:?}");
        }
        for file in [pattern(1, 1), pattern(4000, 1), pattern(1, 4000)] {
            let layout = Layout::new(&vision, file.size());
            let tiles = layout.tiles(&file).unwrap();
            let bytes = tiles.iter().map(|tile| tile.pixels.len());
            assert_eq!(bytes.sum::<usize>(), layout.pixel_bytes());
        }
    }
}

#[test]
fn a_file_is_refused_wherever_it_is_cut_and_may_have_data_after_its_end() {
    for (name, bytes) in samples() {
        for len in 16..bytes.len() {
            let opened = ImageFile::open(bytes[..len].to_vec());
            assert!(matches!(opened, Err(Error::Cut)), "{name} at {len}");
        }
        let longer = ImageFile::open([&bytes[..], b"a video follows"].concat());
        assert_eq!(longer.unwrap().decode().unwrap().pixels.len(), 24 * 40 * 3);
    }
}

#[test]
fn a_damaged_file_gives_an_error_or_an_image_of_the_size_that_it_claims() {
    for (name, bytes) in samples() {
        for at in (0..bytes.len()).step_by(7) {
            let mut damaged = bytes.clone();
            damaged[at] ^= 1 << (at % 5);
            if let Ok(file) = ImageFile::open(damaged)
                && let Ok(image) = file.decode()
            {
                assert_eq!(image.pixels.len(), file.size().area() * 3, "{name} at {at}");
            }
        }
    }
}

#[test]
fn sizes_are_refused_by_the_headers() {
    let claiming = |name: &str, marker: &[u8], offset: usize, sides: &[u8]| {
        let mut bytes = fs::read(path(name)).unwrap();
        let mut windows = bytes.windows(marker.len());
        let at = windows.position(|bytes| bytes == marker).unwrap() + offset;
        bytes[at..][..sides.len()].copy_from_slice(sides);
        ImageFile::open(bytes).err().unwrap().to_string()
    };
    let jpeg = claiming("grey.jpg", &[0xff, 0xc0], 5, &[0xea, 0x60, 0xea, 0x60]);
    let gif = claiming("animated.gif", b"GIF", 6, &[0x60, 0xea, 0x60, 0xea]);
    let webp = claiming(
        "animated.webp",
        b"VP8X",
        12,
        &[0x5f, 0xea, 0, 0x5f, 0xea, 0],
    );
    for refusal in [jpeg, gif, webp] {
        assert!(refusal.contains("60000 x 60000"), "{refusal}");
    }
    let frame = claiming("animated.webp", b"VP8 ", 14, &[0xff, 0x3f, 0xff, 0x3f]);
    assert!(frame.contains("16383 x 16383"), "{frame}");
    let large = ImageFile::open(vec![0; MAX_FILE_BYTES + 1]);
    assert!(matches!(large, Err(Error::TooManyBytes)));
    assert!(matches!(
        ImageFile::open(b"<svg/>".into()),
        Err(Error::UnknownFormat)
    ));
}
