//! JavaScript cuts text between the two halves of an emoji, and then writes one half as an escape.
//! JSON's grammar allows that, but no Rust string can hold it.

const ESCAPE_LEN: usize = r"\uXXXX".len();

fn escaped_unit(json: &[u8]) -> Option<u16> {
    let digits = json.get(..ESCAPE_LEN)?.strip_prefix(br"\u")?;
    u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}

/// Turns each half that stands alone into U+FFFD.
pub fn replace_lone_surrogates(json: &mut [u8]) {
    let mut at = 0;
    while at < json.len() {
        if json[at] != b'\\' {
            at += 1;
            continue;
        }
        let next = || escaped_unit(&json[at + ESCAPE_LEN..]);
        at += match escaped_unit(&json[at..]) {
            Some(0xd800..0xdc00) if matches!(next(), Some(0xdc00..0xe000)) => 2 * ESCAPE_LEN,
            Some(0xd800..0xe000) => {
                json[at + 2..at + ESCAPE_LEN].copy_from_slice(b"fffd");
                ESCAPE_LEN
            }
            _ => 2,
        };
    }
}

#[test]
fn only_a_half_that_stands_alone_is_replaced() {
    let mut json = br#""\ud83d\ud83d\ude00\ude00 \\ud83d \uD83D""#.to_vec();
    replace_lone_surrogates(&mut json);
    let text: String = serde_json::from_slice(&json).unwrap();
    assert_eq!(text, "\u{fffd}😀\u{fffd} \\ud83d \u{fffd}");
}
