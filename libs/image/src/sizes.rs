//! The sizes that each processor scales an image to. They are worked out in floats as transformers
//! has them, since a last bit can add a row of tiles.

/// SmolVLM's processor scales no image beyond this.
const SMOLVLM_MAX_EDGE: usize = 4096;

/// In pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub fn new(width: usize, height: usize) -> Self {
        Self { width, height }
    }

    pub fn area(self) -> usize {
        self.width * self.height
    }

    pub(crate) fn transposed(self) -> Self {
        Self::new(self.height, self.width)
    }

    fn map(self, change: impl Fn(usize) -> usize) -> Self {
        Self::new(change(self.width), change(self.height))
    }

    fn long_side(self) -> usize {
        self.width.max(self.height)
    }

    /// Keeps the shape, and lets `round` settle the short side.
    fn with_long_side(self, long: usize, round: impl Fn(usize) -> usize) -> Self {
        let aspect = self.width as f64 / self.height as f64;
        let short = |exact: f64| round(exact as usize).max(1);
        if self.width >= self.height {
            Self::new(long, short(long as f64 / aspect))
        } else {
            Self::new(short(long as f64 * aspect), long)
        }
    }

    /// A strip keeps one token across, and is then shortened to fit. The sides count tokens.
    fn within(self, most_tokens: usize) -> Self {
        let Self { width, height } = self.map(|side| side.clamp(1, most_tokens.max(1)));
        if width >= height {
            Self::new(width.min(most_tokens / height).max(1), height)
        } else {
            Self::new(width, height.min(most_tokens / width).max(1))
        }
    }
}

pub fn to_longest_edge(image: Size, edge: usize) -> Size {
    let scaled = image.with_long_side(edge, |short| short.next_multiple_of(2));
    if scaled.long_side() > SMOLVLM_MAX_EDGE {
        return scaled.with_long_side(SMOLVLM_MAX_EDGE, |short| short);
    }
    scaled
}

pub fn to_whole_tiles(image: Size, tile: usize) -> Size {
    let round = |side: usize| side.max(1).next_multiple_of(tile);
    image.with_long_side(round(image.long_side()), round)
}

pub fn to_token_budget(image: Size, token_side: usize, most_tokens: usize) -> Size {
    let factor = ((most_tokens * token_side * token_side) as f64 / image.area() as f64).sqrt();
    let tokens = match image.map(|side| (factor * side as f64 / token_side as f64) as usize) {
        Size { height: 0, .. } => Size::new(image.width / image.height, 1),
        Size { width: 0, .. } => Size::new(1, image.height / image.width),
        tokens => tokens,
    };
    tokens.within(most_tokens).map(|side| side * token_side)
}

pub fn to_area_range(image: Size, token_side: usize, least: usize, most: usize) -> Size {
    let token_area = token_side * token_side;
    let in_tokens = |pixels: f64| pixels / token_side as f64;
    let mut tokens = image.map(|side| in_tokens(side as f64).round_ties_even() as usize);
    if tokens.area() * token_area > most {
        let shrink = (image.area() as f64 / most as f64).sqrt();
        tokens = image.map(|side| in_tokens(side as f64 / shrink) as usize);
    } else if tokens.area() * token_area < least {
        let grow = (least as f64 / image.area() as f64).sqrt();
        tokens = image.map(|side| in_tokens(side as f64 * grow).ceil() as usize);
    }
    let tokens = tokens.within(most / token_area);
    tokens.map(|side| side * token_side)
}
