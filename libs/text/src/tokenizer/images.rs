//! Encodes a chat in which each image's anchor gives way to its tiles and the markup around them.

use std::ops::Range;

use super::{ChatPrompt, Tokenizer};
use crate::error::Error;
use crate::parts::PartMap;
use crate::prompt::Rendered;

pub enum ImagePiece {
    /// Text in which control tokens count as the template's.
    Markup(String),
    Tile {
        tokens: usize,
    },
}

/// Where a tile's placeholders are.
#[derive(Clone, Debug, PartialEq)]
pub struct TilePlace {
    pub image: usize,
    /// Among the tiles of that image.
    pub tile: usize,
    pub tokens: Range<usize>,
}

/// A chat's text with the markup in it, and with one anchor for each tile.
#[derive(Default)]
struct Expanded {
    rendered: Rendered,
    /// Each anchor's bytes, and its tile. The tile's tokens count from 0.
    tiles: Vec<(Range<usize>, TilePlace)>,
    /// The bytes of each image here, and the end of its anchor in the original.
    images: Vec<(Range<usize>, usize)>,
}

impl Expanded {
    fn push(&mut self, text: &str, controls: impl IntoIterator<Item = Range<usize>>) {
        let start = self.rendered.text.len();
        let moved = |bytes: Range<usize>| start + bytes.start..start + bytes.end;
        self.rendered
            .controls
            .extend(controls.into_iter().map(moved));
        self.rendered.text.push_str(text);
    }

    fn copy(&mut self, original: &Rendered, Range { start, end }: Range<usize>) {
        let controls = original.controls.iter();
        let within = controls.filter(|bytes| (start..end).contains(&bytes.start));
        let moved = within.map(|bytes| bytes.start - start..bytes.end - start);
        self.push(&original.text[start..end], moved);
    }

    /// A token that ends anywhere in an image ends with its anchor.
    fn original_end(&self, end: usize) -> usize {
        let begun = self.images.partition_point(|(bytes, _)| bytes.start < end);
        match self.images[..begun].last() {
            Some((bytes, anchor_end)) => anchor_end + end.saturating_sub(bytes.end),
            None => end,
        }
    }
}

impl Tokenizer {
    fn expand(&self, rendered: &Rendered, images: &[Vec<ImagePiece>]) -> Result<Expanded, Error> {
        let mut expanded = Expanded::default();
        let mut copied = 0;
        for (anchor, image) in rendered.images.iter().cloned() {
            expanded.copy(rendered, copied..anchor.start);
            let image_start = expanded.rendered.text.len();
            let mut tile = 0;
            for piece in images.get(image).ok_or(Error::ImagesLost)? {
                let start = expanded.rendered.text.len();
                match piece {
                    ImagePiece::Markup(text) => expanded.push(text, self.find_controls(text)),
                    ImagePiece::Tile { tokens } => {
                        expanded.copy(rendered, anchor.clone());
                        let place = TilePlace {
                            image,
                            tile,
                            tokens: 0..*tokens,
                        };
                        expanded.tiles.push((start..start + anchor.len(), place));
                        tile += 1;
                    }
                }
            }
            let bytes = image_start..expanded.rendered.text.len();
            expanded.images.push((bytes, anchor.end));
            copied = anchor.end;
        }
        expanded.copy(rendered, copied..rendered.text.len());
        Ok(expanded)
    }

    /// Like [`Self::encode_chat`], with the pieces of each of the chat's images. Without a
    /// `placeholder`, the anchor's own token is one.
    pub fn encode_chat_with_images(
        &self,
        rendered: &Rendered,
        images: &[Vec<ImagePiece>],
        placeholder: Option<u32>,
    ) -> Result<(ChatPrompt, Vec<TilePlace>), Error> {
        if images.is_empty() {
            return Ok((self.encode_chat(rendered)?, Vec::new()));
        }
        // The markup is tokenized with the text around it, since their line breaks may merge.
        let expanded = self.expand(rendered, images)?;
        let short = self.encode_chat(&expanded.rendered)?;
        let mut tiles = expanded.tiles.iter().peekable();
        let mut tokens = Vec::new();
        let mut token_ends = Vec::new();
        let mut places = Vec::new();
        for (id, end) in short.tokens.into_iter().zip(short.token_ends) {
            if let Some((bytes, place)) = tiles.next_if(|(bytes, _)| bytes.start < end) {
                let anchor = &expanded.rendered.text[bytes.clone()];
                if self.token_bytes(id) != anchor.as_bytes() {
                    return Err(Error::Vocabulary(format!("it lacks {anchor} for images")));
                }
                let start = tokens.len();
                tokens.resize(start + place.tokens.len(), placeholder.unwrap_or(id));
                places.push(TilePlace {
                    tokens: start..tokens.len(),
                    ..*place
                });
            } else {
                tokens.push(id);
            }
            token_ends.resize(tokens.len(), expanded.original_end(end));
        }
        let prompt = ChatPrompt {
            tokens,
            parts: PartMap::new(&rendered.parts, &token_ends),
            token_ends,
        };
        Ok((prompt, places))
    }
}
