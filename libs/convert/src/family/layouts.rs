//! Rearranges tensors that sources lay out in other ways than a `.jlm` does, for any family.

use jitllm_model::names::{self, *};
use jitllm_model::{AttentionSpec, Latent, Mixer, ScanSpec};

use crate::Error;
use crate::rename::{Named, Place};
use crate::tensors::{SourceTensor, Transform};

type Rearranged = Result<Named, Error>;

pub(super) fn scan_of(place: Place, tensor: &SourceTensor) -> Result<ScanSpec, Error> {
    match place.layer().mixer {
        Mixer::GatedDelta(scan) | Mixer::Mamba2(scan) => Ok(scan),
        Mixer::Attention(_) | Mixer::ShortConv(_) => Err(tensor.out_of_place()),
    }
}

fn latent_of(place: Place, tensor: &SourceTensor) -> Result<(AttentionSpec, Latent), Error> {
    let attention = place.layer().attention();
    let found = attention.and_then(|attention| Some((*attention, attention.latent?)));
    found.ok_or_else(|| tensor.out_of_place())
}

/// Sources have the weights of one channel after another.
pub(super) fn convolution(place: Place, tensor: SourceTensor) -> Rearranged {
    let shape = match place.layer().mixer {
        Mixer::ShortConv(conv) => [place.spec.width, conv.taps],
        _ => scan_of(place, &tensor).map(|scan| [scan.channels(), scan.taps])?,
    };
    let is_bias = tensor.shape.len() == 1;
    let tensor = match is_bias {
        true => tensor,
        false => tensor.reshaped(&shape)?.transposed(shape)?,
    };
    Ok(vec![(place.name(SSM_CONV), tensor)])
}

pub(super) fn rates_from_logarithms(place: Place, tensor: SourceTensor) -> Rearranged {
    let transform = Transform::MinusExp;
    Ok(vec![(
        place.name(SSM_RATE),
        SourceTensor {
            transform,
            ..tensor
        },
    )])
}

/// Each head has the rows of its queries, and then those of its gate.
pub(super) fn gated_queries(place: Place, tensor: SourceTensor) -> Rearranged {
    let attention = place
        .layer()
        .attention()
        .ok_or_else(|| tensor.out_of_place())?;
    let size = attention.head_size;
    let half = |rows| tensor.picked(attention.heads, 2 * size, &[rows]);
    Ok(vec![
        (place.name(ATTN_Q), half(0..size)?),
        (place.name(ATTN_GATE), half(size..2 * size)?),
    ])
}

/// Each head has the rows that make its keys from the latent vector, and then those for its values.
pub(super) fn latent_heads(place: Place, tensor: SourceTensor) -> Rearranged {
    let (attention, latent) = latent_of(place, &tensor)?;
    let key_rows = attention.head_size - latent.rope_size;
    let head_rows = key_rows + latent.value_size;
    tensor.check_rows(attention.heads * head_rows)?;
    let mut all = Vec::new();
    for head in 0..attention.heads {
        let name = |part| names::in_expert(place.index, head, part);
        // Backwards, the matrix for keys takes a query into the space of the latent vector.
        let keys = tensor.rows(head * head_rows, key_rows)?;
        all.push((
            name(ATTN_K_HEAD),
            keys.transposed([key_rows, latent.kv_rank])?,
        ));
        let values = tensor.rows(head * head_rows + key_rows, latent.value_size)?;
        all.push((name(ATTN_V_HEAD), values));
    }
    Ok(all)
}

/// A matrix for each head, in a tensor of three dimensions.
pub(super) fn stacked_heads(place: Place, tensor: SourceTensor, part: &str) -> Rearranged {
    let (attention, _) = latent_of(place, &tensor)?;
    tensor.check_rows(attention.heads)?;
    let named = |head| {
        Ok((
            names::in_expert(place.index, head, part),
            tensor.entry(head)?,
        ))
    };
    (0..attention.heads).map(named).collect()
}
