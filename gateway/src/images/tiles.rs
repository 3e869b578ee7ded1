//! Decodes a prompt's images, and gives their tiles to its job.

use std::sync::Arc;

use jitllm_proto::MAX_MESSAGE_BYTES;
use jitllm_proto::worker::Tile;
use jitllm_text::TilePlace;
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;

use super::cache::{CacheKey, TileCache};
use crate::content::Image;
use crate::error::ApiError;
use crate::memory::account::Account;
use crate::memory::charge::Charge;
use crate::model::events::Job;
use crate::model::info::ModelInfo;
use crate::task::blocking;

/// The rest of a message to the worker is for tokens and a grammar.
const MAX_PIXEL_BYTES: usize = MAX_MESSAGE_BYTES / 4 * 3;
/// For the copies of one request's tiles that its choices get.
const MAX_COPIED_BYTES: usize = 1 << 30;
/// For each pixel of a file while it is decoded, converted and scaled.
const DECODING_BYTES: usize = 12;

/// More would take the cores from the workers.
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

async fn decode(image: Image, account: &Account) -> Result<Arc<[Tile]>, ApiError> {
    let bytes = DECODING_BYTES * image.file.size().area() + image.layout.pixel_bytes();
    let scratch = Charge::for_scratch(account, bytes).await?;
    let turn = DECODERS.acquire().await;
    blocking(move || {
        // A client that leaves does not stop this thread.
        let _held = (turn, scratch);
        let tiles = image.layout.tiles(&image.file);
        let tiles = tiles.map_err(|why| ApiError::invalid(&image.path, why))?;
        Ok(tiles.into_iter().map(to_message).collect())
    })
    .await
}

/// Returns the bytes of the job's tiles.
fn check_bytes(images: &[Image], choices: usize) -> Result<usize, ApiError> {
    let most = MAX_PIXEL_BYTES.min(MAX_COPIED_BYTES / choices);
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
    Ok(bytes)
}

pub async fn add_tiles(
    job: &mut Job,
    images: Vec<Image>,
    places: &[TilePlace],
    model: &ModelInfo,
    cache: &TileCache,
    account: &Account,
) -> Result<(), ApiError> {
    let bytes = check_bytes(&images, job.choices as usize)?;
    let mut memory = Charge::for_work(account, bytes).await?;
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
                let tiles = decode(image, account).await?;
                cache.add(key, tiles.clone(), account.memory());
                tiles
            }
        });
    }
    // Each choice has a copy on its way to the worker.
    memory.grow_to(bytes * (1 + job.choices as usize)).await?;
    job.tile_memory = Some(memory);
    let placed = |place: &TilePlace| Tile {
        position: place.tokens.start as u32,
        ..decoded[place.image][place.tile].clone()
    };
    job.submit.tiles = places.iter().map(placed).collect();
    Ok(())
}
