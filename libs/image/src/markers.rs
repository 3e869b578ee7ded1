//! The tokens that each family puts around an image's tiles.

use jitllm_model::Processor;

const SMOLVLM_EDGE: &str = "<fake_token_around_image>";
const GEMMA3_START: &str = "<start_of_image>";

pub struct Markers {
    /// What the family's chat template writes for an image.
    pub written: &'static [&'static str],
    /// The one of those that the processor replaces.
    pub anchor: &'static str,
    /// A tile has one of these for each of its tokens.
    pub placeholder: &'static str,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    /// Control tokens and line breaks.
    Markup(String),
    Tile,
}

impl Markers {
    pub fn of(processor: Processor) -> Self {
        let (written, anchor, placeholder): (&[_], _, _) = match processor {
            Processor::SmolVlm { .. } => (&["<image>"], "<image>", "<image>"),
            Processor::Gemma3 { .. } => (&[GEMMA3_START], GEMMA3_START, "<image_soft_token>"),
            Processor::Gemma4 { .. } => (&["<|image|>"], "<|image|>", "<|image|>"),
            Processor::Qwen { .. } => (
                &["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
                "<|image_pad|>",
                "<|image_pad|>",
            ),
        };
        Self {
            written,
            anchor,
            placeholder,
        }
    }
}

pub fn pieces(processor: Processor, [rows, columns]: [usize; 2]) -> Vec<Piece> {
    let markup = |text: &str| Piece::Markup(text.into());
    let between = |before: &str, after: &str| vec![markup(before), Piece::Tile, markup(after)];
    match processor {
        Processor::SmolVlm { .. } => {
            let mut pieces = Vec::new();
            for row in 1..=rows {
                for column in 1..=columns {
                    let place = format!("{SMOLVLM_EDGE}<row_{row}_col_{column}>");
                    pieces.extend([Piece::Markup(place), Piece::Tile]);
                }
                pieces.push(markup(if row == rows { "\n\n" } else { "\n" }));
            }
            pieces.extend(between(
                &format!("{SMOLVLM_EDGE}<global-img>"),
                SMOLVLM_EDGE,
            ));
            pieces
        }
        Processor::Gemma3 { .. } => between(&format!("\n\n{GEMMA3_START}"), "<end_of_image>\n\n"),
        Processor::Gemma4 { .. } => between("<|image>", "<image|>"),
        Processor::Qwen { .. } => vec![Piece::Tile],
    }
}
