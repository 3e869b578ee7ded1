//! Converts between bytes and the printable characters with which byte-level BPE spells them.

const CHARS: [char; 256] = {
    let mut chars = ['\0'; 256];
    let mut byte = 0;
    let mut next_stand_in = 256;
    while byte < 256 {
        chars[byte] = if matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) {
            byte as u8 as char
        } else {
            next_stand_in += 1;
            char::from_u32(next_stand_in - 1).expect("a Latin letter")
        };
        byte += 1;
    }
    chars
};

const BYTES: [Option<u8>; 512] = {
    let mut bytes = [None; 512];
    let mut byte = 0;
    while byte < 256 {
        bytes[CHARS[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

/// Spells bytes as a byte-level vocabulary does, such as a space as `Ġ`.
pub fn spell_bytes(bytes: &[u8]) -> String {
    bytes.iter().map(|&byte| CHARS[usize::from(byte)]).collect()
}

/// A token with a character outside the alphabet stands for itself.
pub fn decode(token: &str) -> Vec<u8> {
    let bytes: Option<Vec<u8>> = token.chars().map(|c| *BYTES.get(c as usize)?).collect();
    bytes.unwrap_or_else(|| token.into())
}
