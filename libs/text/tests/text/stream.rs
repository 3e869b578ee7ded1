//! Tests streamed detokenizing and stop strings.

use std::sync::LazyLock;

use jitllm_text::{EncodeOptions, TextStream, Tokenizer};

use crate::vocabularies::*;

static TOKENIZER: LazyLock<Tokenizer> =
    LazyLock::new(|| Tokenizer::new(&byte_bpe("llama3")).unwrap());

/// What each token releases and then `finish`, with `·` between them and `■` for a stop.
fn transcript(mut stream: TextStream, tokens: &[u32]) -> String {
    let mut pieces = Vec::new();
    for &token in tokens {
        let piece = stream.push(&TOKENIZER, token);
        pieces.push(
            piece.text
                + if piece.stopped_by.is_some() {
                    "■"
                } else {
                    ""
                },
        );
    }
    pieces.push(stream.finish());
    pieces.join("·")
}

fn stopping(stops: &[&str]) -> TextStream {
    TextStream::new(
        &stops.iter().map(|&stop| stop.into()).collect::<Vec<_>>(),
        false,
    )
}

fn tokens(text: &str) -> Vec<u32> {
    TOKENIZER
        .encode(
            text,
            EncodeOptions {
                add_bos: false,
                parse_control: true,
            },
        )
        .unwrap()
}

#[test]
fn characters_are_sent_whole_or_not_at_all() {
    assert_eq!(transcript(stopping(&[]), &tokens("😀")), "···😀·");
    assert_eq!(transcript(stopping(&[]), &[0x61, 0xf0, 0x9f]), "a···");
    assert_eq!(
        transcript(stopping(&[]), &[0xf0, 0x61, 0xff]),
        "·\u{fffd}a·\u{fffd}·"
    );
}

#[test]
fn no_part_of_a_stop_string_is_sent() {
    assert_eq!(transcript(stopping(&["i h"]), &tokens("hi hi!")), "h·■·■·");
    assert_eq!(transcript(stopping(&["aab"]), &tokens("aaab")), "··a·■·");
    assert_eq!(
        transcript(stopping(&["o", "hole"]), &tokens("whole")),
        "w■·"
    );
}

#[test]
fn held_text_is_released_on_a_mismatch_and_at_the_end() {
    assert_eq!(
        transcript(stopping(&["abc"]), &tokens("abxab")),
        "··abx···ab"
    );
}

#[test]
fn a_control_token_is_silent_but_can_stop() {
    assert_eq!(
        transcript(stopping(&["ab", "</s>"]), &[BOS, 0x61, EOS]),
        "··a■·"
    );
}

#[test]
fn only_the_first_space_is_stripped() {
    assert_eq!(
        transcript(TextStream::new(&[], true), &tokens("<s> hi hi")),
        "·hi· hi·"
    );
}

#[test]
fn random_bytes_stream_as_they_decode() {
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..2000 {
        let bytes = [0x61, 0x61, 0x62, 0xc3, 0xa9, 0xe4, 0xff];
        let ids: Vec<u32> = (0..12)
            .map(|_| bytes[rng.usize(..bytes.len())])
            .chain([0x2e])
            .collect();
        let stop = ["aab", "aba", "é", "éa"][rng.usize(..4)];
        let streamed = transcript(stopping(&[stop]), &ids).replace(['·', '■'], "");
        assert_eq!(
            Some(streamed.as_str()),
            TOKENIZER.decode(&ids).split(stop).next()
        );
    }
}
