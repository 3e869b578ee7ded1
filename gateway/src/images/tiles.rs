//! Decodes a prompt's images, and gives their tiles to its job.

use std::sync::Arc;

use jitllm_proto::MAX_MESSAGE_BYTES;
use jitllm_proto::worker::Tile;
use jitllm_text::TilePlace;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use super::cache::{CacheKey, TileCache};
use super::memory;
use crate::content::Image;
use crate::error::ApiError;
use crate::model::events::Job;
use crate::model::info::ModelInfo;
use crate::task::blocking;

/// The rest of a message to the worker is for tokens and a grammar.
const MAX_PIXEL_BYTES: usize = MAX_MESSAGE_BYTES / 4 * 3;

/// One image may take hundreds of megabytes while it is decoded.
static DECODERS: Semaphore = Semaphore::const_new(2);

fn to_message(tile: jitllm_model::Tile) -> Tile {
    let [width, height] = [tile.width as u32, tile.height as u32];
    let digest = Sha256::new()
        .chain_update(width.to_le_bytes())
        .chain_update(height.to_le_bytes())
        .chain_update(&tile.pixels);
    Tile {
        position: 0,
        width,
        height,
        digest: digest.finalize().into_iter().collect(),
        pixels: tile.pixels.into(),
    }
}

async fn decode(image: Image) -> Result<Arc<[Tile]>, ApiError> {
    let turn = DECODERS.acquire().await;
    blocking(move || {
        // A client that leaves does not stop this thread.
        let _turn = turn;
        let tiles = image.layout.tiles(&image.file);
        let tiles = tiles.map_err(|why| ApiError::invalid(&image.path, why))?;
        Ok(tiles.into_iter().map(to_message).collect())
    })
    .await
}

/// Returns the bytes of the job's tiles, of which the worker gets a copy for each choice.
fn check_bytes(images: &[Image], choices: usize) -> Result<usize, ApiError> {
    let most = MAX_PIXEL_BYTES.min(memory::MAX_BYTES / choices);
    let mut bytes = 0;
    for image in images {
        bytes += image.layout.pixel_bytes();
        if bytes > most {
            let fix = if most < MAX_PIXEL_BYTES {
                ", or lower `n`"
            } else {
                ""
            };
            let message = format!(
                "takes the request's tiles beyond {} MiB; send fewer images or smaller ones{fix}",
                most >> 20
            );
            return Err(ApiError::invalid(&image.path, message));
        }
    }
    Ok(bytes * choices)
}

pub async fn add_tiles(
    job: &mut Job,
    images: Vec<Image>,
    places: &[TilePlace],
    model: &ModelInfo,
    cache: &TileCache,
) -> Result<(), ApiError> {
    let bytes = check_bytes(&images, job.choices as usize)?;
    job.tile_memory = Some(memory::reserve(bytes)?);
    let mut decoded = Vec::new();
    for image in images {
        let key = CacheKey {
            owner: job.submit.owner,
            model_digest: model.digest.clone(),
            file_hash: image.file_hash,
        };
        decoded.push(match cache.get(&key) {
            Some(tiles) => tiles,
            None => {
                let tiles = decode(image).await?;
                cache.add(key, tiles.clone());
                tiles
            }
        });
    }
    let placed = |place: &TilePlace| Tile {
        position: place.tokens.start as u32,
        ..decoded[place.image][place.tile].clone()
    };
    job.submit.tiles = places.iter().map(placed).collect();
    Ok(())
}
