//! Finds where a file ends, by its format's framing alone. Decoders would first allocate the whole
//! image, and JPEG's would then fill in what is missing.
//!
//! A file is cut if there is no end, or if that lies beyond its bytes. Cameras append other data.

use crate::sizes::Size;

fn bytes_at<const N: usize>(file: &[u8], at: usize) -> Option<[u8; N]> {
    file.get(at..)?.first_chunk().copied()
}

pub fn png_end(file: &[u8]) -> Option<usize> {
    let mut at = 8;
    loop {
        let len = u32::from_be_bytes(bytes_at(file, at)?) as usize;
        let is_last = bytes_at(file, at + 4)? == *b"IEND";
        at += 12 + len;
        if is_last {
            return Some(at);
        }
    }
}

/// Segments are stepped over, since the thumbnail in one has an end marker of its own.
pub fn jpeg_end(file: &[u8]) -> Option<usize> {
    let mut at = 2;
    loop {
        at += 1 + file.get(at..)?.iter().position(|byte| *byte == 0xff)?;
        match *file.get(at)? {
            0xd9 => return Some(at + 1),
            // An escaped byte of a scan, padding, and the markers that have no segment.
            0x00 | 0xff | 0x01 | 0xd0..=0xd8 => {}
            _ => at += 1 + usize::from(u16::from_be_bytes(bytes_at(file, at + 1)?)),
        }
    }
}

/// Also lists the sizes of lossy frames, for which the decoder allocates whatever the canvas's is.
pub fn webp_end(file: &[u8], frames: &mut Vec<Size>) -> Option<usize> {
    let len_at = |at| Some(u32::from_le_bytes(bytes_at(file, at)?) as usize);
    let side_at = |at| {
        Some(usize::from(
            u16::from_le_bytes(bytes_at(file, at)?) & 0x3fff,
        ))
    };
    let end = 8 + len_at(4)?;
    let mut at = 12;
    while at + 8 <= end {
        let name: [u8; 4] = bytes_at(file, at)?;
        if name == *b"VP8 " {
            frames.push(Size::new(side_at(at + 14)?, side_at(at + 16)?));
        }
        at += 8 + match &name {
            // An animation's frame holds chunks after its own fields.
            b"ANMF" => 16,
            _ => len_at(at + 4)?.next_multiple_of(2),
        };
    }
    Some(end)
}

pub fn gif_end(file: &[u8]) -> Option<usize> {
    let palette_len = |flags_at: usize| {
        let flags = *file.get(flags_at)?;
        Some(usize::from(flags >> 7) * (6 << (flags & 7)))
    };
    let mut at = 13 + palette_len(10)?;
    loop {
        at += match *file.get(at)? {
            b'!' => 2,
            b',' => 11 + palette_len(at + 9)?,
            _ => return Some(at + 1),
        };
        while let len @ 1.. = *file.get(at)? {
            at += 1 + usize::from(len);
        }
        at += 1;
    }
}
