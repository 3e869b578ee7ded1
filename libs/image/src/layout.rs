//! Works out from an image's size which tiles it becomes, and makes them.

use jitllm_model::{Filter, Processor, Tile, VisionSpec};

use crate::error::Error;
use crate::file::ImageFile;
use crate::markers::{self, Piece};
use crate::pixels;
use crate::sizes::{self, Size};

#[derive(Clone, Debug)]
pub struct Layout {
    processor: Processor,
    filter: Filter,
    /// The image is scaled to each of these in turn, and then cut into a grid if it has one.
    scalings: Vec<Size>,
    /// Rows and columns of tiles. The whole image follows them as one more.
    grid: [usize; 2],
    pub tile: Size,
    pub tile_tokens: usize,
}

impl Layout {
    pub fn new(vision: &VisionSpec, image: Size) -> Self {
        let token_side = vision.tower.token_side();
        let mut scalings = Vec::new();
        let mut grid = [0, 0];
        let tile = match vision.processor {
            Processor::SmolVlm {
                longest_edge,
                tile,
                splits,
            } => {
                let scaled = sizes::to_longest_edge(image, longest_edge);
                let tiled = sizes::to_whole_tiles(scaled, tile);
                scalings.push(scaled);
                if splits && tiled.area() > tile * tile {
                    scalings.push(tiled);
                    grid = [tiled.height / tile, tiled.width / tile];
                }
                Size::new(tile, tile)
            }
            Processor::Gemma3 { side } => Size::new(side, side),
            Processor::Gemma4 { most_tokens } => {
                sizes::to_token_budget(image, token_side, most_tokens)
            }
            Processor::Qwen {
                least_pixels,
                most_pixels,
            } => sizes::to_area_range(image, token_side, least_pixels, most_pixels),
        };
        Self {
            processor: vision.processor,
            filter: vision.filter,
            scalings,
            grid,
            tile,
            tile_tokens: tile.area() / (token_side * token_side),
        }
    }

    pub fn tile_count(&self) -> usize {
        self.grid[0] * self.grid[1] + 1
    }

    /// Of all its tiles together.
    pub fn pixel_bytes(&self) -> usize {
        self.tile_count() * self.tile.area() * 3
    }

    /// What takes the place of [`crate::Markers::anchor`] in the prompt.
    pub fn pieces(&self) -> Vec<Piece> {
        markers::pieces(self.processor, self.grid)
    }

    /// In the order of [`Self::pieces`].
    pub fn tiles(&self, file: &ImageFile) -> Result<Vec<Tile>, Error> {
        let mut image = file.decode()?;
        for size in &self.scalings {
            image = pixels::resize(image, *size, self.filter)?;
        }
        let mut tiles = match self.grid {
            [0, 0] => Vec::new(),
            _ => pixels::split(&image, self.tile),
        };
        tiles.push(pixels::resize(image, self.tile, self.filter)?);
        Ok(tiles)
    }
}
