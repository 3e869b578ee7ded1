//! Gets each attachment's file, and checks its headers.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use jitllm_image::{Error, ImageFile, Layout, MAX_FILE_BYTES};
use jitllm_model::VisionSpec;
use sha2::{Digest, Sha256};

use super::fetch::Fetcher;
use super::notes;
use crate::content::{self, Image, Source};
use crate::error::{ApiError, ErrorCode};
use crate::request::Prompt;
use crate::task::blocking;

const MAX_IMAGES: usize = 100;

/// Takes the URL alphabet and broken lines too, and needs no padding.
fn decode_base64(path: &str, text: String) -> Result<Vec<u8>, ApiError> {
    let mut text = text.into_bytes();
    text.retain(|byte| !byte.is_ascii_whitespace() && *byte != b'=');
    if text.len() / 4 * 3 > MAX_FILE_BYTES {
        return Err(ApiError::invalid(path, Error::TooManyBytes));
    }
    for byte in &mut text {
        *byte = match *byte {
            b'-' => b'+',
            b'_' => b'/',
            other => other,
        };
    }
    BASE64_STANDARD_NO_PAD.decode(text).map_err(|why| {
        let message = format!("is not base64 ({why}); send the whole file, encoded");
        ApiError::invalid(path, message)
    })
}

async fn open(
    path: String,
    source: Result<Source, ApiError>,
    vision: &VisionSpec,
    fetcher: &mut Fetcher,
) -> Result<Image, ApiError> {
    let name = path.clone();
    let (bytes, memory) = match source? {
        Source::Base64(text) => (blocking(move || decode_base64(&name, text)).await?, None),
        Source::Url(url) => {
            let (bytes, memory) = fetcher.fetch(name, url).await?;
            (bytes, Some(memory))
        }
    };
    let vision = vision.clone();
    blocking(move || {
        let file = ImageFile::open(bytes).map_err(|why| ApiError::invalid(&path, why))?;
        Ok(Image {
            path,
            file_hash: Sha256::digest(file.bytes()).into(),
            layout: Layout::new(&vision, file.size()),
            file,
            memory,
        })
    })
    .await
}

/// Turns each of a chat's attachments into an image or a note, or refuses it.
pub async fn open_images(
    prompt: &mut Prompt,
    vision: Option<&VisionSpec>,
    mut fetcher: Fetcher,
    warnings: &mut Vec<String>,
) -> Result<(), ApiError> {
    let Prompt::Chat(conversation) = prompt else {
        return Ok(());
    };
    let Some(vision) = vision else {
        return notes::leave_out_all(conversation, warnings);
    };
    let attachments = std::mem::take(&mut conversation.attachments);
    let count = attachments.iter().filter(|one| one.source.is_ok()).count();
    if count > MAX_IMAGES {
        let message = format!("holds {count} images; send at most {MAX_IMAGES}");
        return Err(ApiError::invalid(conversation.field, message));
    }
    if attachments.iter().any(|one| one.asks_low_detail) {
        let warning = "`detail` is low, but the model's processor sets an image's size";
        warnings.push(warning.into());
    }
    let mut notes = Vec::new();
    for attachment in attachments {
        match open(attachment.path, attachment.source, vision, &mut fetcher).await {
            Ok(image) => {
                conversation.images.push(image);
                notes.push(None);
            }
            Err(why) if attachment.is_in_result && why.code() == ErrorCode::InvalidValue => {
                notes.push(Some(notes::unreadable(&attachment.kind, &why, warnings)));
            }
            Err(why) => return Err(why),
        }
    }
    content::replace_with_notes(&mut conversation.messages, notes);
    Ok(())
}
