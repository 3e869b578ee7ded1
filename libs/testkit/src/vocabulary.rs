//! A SentencePiece vocabulary of 512 tokens: three specials, 256 bytes, then English word pieces.

use jitllm_container::TokenKind;

pub(crate) const SIZE: usize = 512;
pub(crate) const BOS: u32 = 1;
pub(crate) const EOS: u32 = 2;
/// `<|im_end|>`, in chat models. `<|im_start|>` precedes it.
pub(crate) const END_OF_TURN: u32 = 511;

pub(crate) const CHAT_TEMPLATE: &str = "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

const CHARACTERS: &str = "▁abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.,!?'\"-:";
const ENDINGS: &str = "ing ed er ly es ou an on en user assistant system";
const WORDS: &str = "the a and to of in is it was he she they you that with for on Once upon time there little \
    girl boy day One The said had his her big happy play saw went friend named very not but so we are have this \
    what hello world dog cat home mom could wanted liked from out up all one be at by can do go good no see tree \
    water because together something beautiful garden morning question";

pub(crate) struct Token {
    pub text: String,
    pub kind: TokenKind,
    pub score: f32,
}

pub(crate) fn tokens(chat: bool) -> Vec<Token> {
    let mut entries = vec![("<unk>".to_owned(), TokenKind::Unknown)];
    entries.extend(["<s>", "</s>"].map(|text| (text.to_owned(), TokenKind::Control)));
    entries.extend((0..=255).map(|byte| (format!("<0x{byte:02X}>"), TokenKind::Byte)));
    entries.extend(pieces().into_iter().map(|piece| (piece, TokenKind::Normal)));
    assert!(entries.len() >= SIZE, "too few words");
    entries.truncate(SIZE);
    if chat {
        entries.splice(
            SIZE - 2..,
            ["<|im_start|>", "<|im_end|>"].map(|text| (text.to_owned(), TokenKind::Control)),
        );
    }
    let score = |id: usize, kind| {
        if kind == TokenKind::Normal {
            -(id as f32)
        } else {
            0.0
        }
    };
    entries
        .into_iter()
        .enumerate()
        .map(|(id, (text, kind))| Token {
            text,
            kind,
            score: score(id, kind),
        })
        .collect()
}

/// Every prefix of a word is a piece, so that merging can reach the word.
fn pieces() -> Vec<String> {
    let mut pieces: Vec<String> = CHARACTERS.chars().map(String::from).collect();
    let words = WORDS.split(' ').map(|word| format!("▁{word}"));
    let (common, rare): (Vec<_>, Vec<_>) = words.enumerate().partition(|(rank, _)| *rank < 32);
    let endings = ENDINGS.split(' ').map(String::from);
    for word in common
        .into_iter()
        .map(|(_, word)| word)
        .chain(endings)
        .chain(rare.into_iter().map(|(_, word)| word))
    {
        for (at, last) in word.char_indices() {
            let prefix = &word[..at + last.len_utf8()];
            if !pieces.iter().any(|piece| piece == prefix) {
                pieces.push(prefix.to_owned());
            }
        }
    }
    pieces
}

/// The BPE merges that tokenize as the scores do: every split of each piece, best piece first.
pub(crate) fn merges(tokens: &[Token]) -> Vec<(&str, &str)> {
    let pieces: Vec<&str> = tokens
        .iter()
        .filter(|token| token.kind == TokenKind::Normal)
        .map(|token| &*token.text)
        .collect();
    let splits = pieces
        .iter()
        .flat_map(|piece| piece.char_indices().map(|(at, _)| piece.split_at(at)));
    splits
        .filter(|(left, right)| pieces.contains(left) && pieces.contains(right))
        .collect()
}
