//! Maps each token id to its bytes and its kind.

use jitllm_container::TokenKind;

use super::added::AddedToken;
use crate::Error;

#[derive(Default)]
pub struct TokenTable {
    bytes: Vec<u8>,
    tokens: Vec<(std::ops::Range<usize>, TokenKind)>,
}

impl TokenTable {
    /// `spell` gives the bytes of a token that is neither a control token nor unused.
    pub fn new(
        tokens: &[String],
        kinds: &[TokenKind],
        spell: impl Fn(&str, TokenKind) -> Vec<u8>,
    ) -> Result<Self, Error> {
        if tokens.len() != kinds.len() {
            return Err(Error::Vocabulary(format!(
                "{} tokens have {} types",
                tokens.len(),
                kinds.len()
            )));
        }
        let mut table = Self::default();
        for (text, &kind) in tokens.iter().zip(kinds) {
            let start = table.bytes.len();
            match kind {
                TokenKind::Unused => {}
                TokenKind::Control | TokenKind::Unknown => table.bytes.extend(text.bytes()),
                _ => table.bytes.extend(spell(text, kind)),
            }
            table.tokens.push((start..table.bytes.len(), kind));
        }
        Ok(table)
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        self.tokens
            .get(id as usize)
            .map_or(&[], |(range, _)| &self.bytes[range.clone()])
    }

    pub fn is_control(&self, id: u32) -> bool {
        matches!(
            self.tokens.get(id as usize),
            Some((_, TokenKind::Control | TokenKind::Unknown))
        )
    }

    /// The control and user-defined tokens, to be matched exactly as written.
    pub fn added_tokens(&self) -> impl Iterator<Item = AddedToken> {
        let added = (0..).zip(&self.tokens);
        added
            .filter(|(id, (_, kind))| self.is_control(*id) || *kind == TokenKind::UserDefined)
            .map(|(id, _)| {
                let text = String::from_utf8_lossy(self.bytes(id)).into_owned();
                AddedToken {
                    id,
                    text,
                    control: self.is_control(id),
                    ..AddedToken::default()
                }
            })
    }
}
