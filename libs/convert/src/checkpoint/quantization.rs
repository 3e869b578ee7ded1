//! Reads a checkpoint's `quantization_config`, and refuses the methods that cannot be converted.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::Error;
use crate::config::Json;

/// What transformers assumes if an FP8 checkpoint does not say.
const DEFAULT_BLOCK: [u64; 2] = [128, 128];

pub(crate) enum Quantization {
    None,
    Mxfp4,
    /// The rows and columns of the blocks of weights that may share a scale.
    Fp8(Vec<[u64; 2]>),
}

/// One of compressed-tensors' `config_groups`.
#[derive(Deserialize)]
struct Group {
    weights: Option<Scheme>,
}

#[derive(Deserialize)]
struct Scheme {
    #[serde(rename = "type")]
    kind: String,
    num_bits: u64,
    symmetric: Option<bool>,
    block_structure: Option<[u64; 2]>,
    /// A scheme without groups may give -1.
    group_size: Option<i64>,
}

impl Quantization {
    pub fn read(config: &Json) -> Result<Self, Error> {
        let Some(settings) = config.object("quantization_config")? else {
            return Ok(Self::None);
        };
        let block_sizes = match settings.get::<String>("quant_method")?.as_deref() {
            Some("mxfp4") => return Ok(Self::Mxfp4),
            Some("fp8") => read_fp8(&settings)?,
            Some("compressed-tensors") => read_compressed_tensors(&settings)?,
            Some(method) => return Err(refusal(&settings, &format!("the method {method:?}"))),
            None => return Err(refusal(&settings, "no quant_method")),
        };
        if block_sizes.as_flattened().contains(&0) {
            return Err(Error::damaged(
                &config.path,
                "quantization_config has a block size of 0",
            ));
        }
        Ok(Self::Fp8(block_sizes))
    }

    pub fn block_sizes(&self) -> &[[u64; 2]] {
        match self {
            Self::Fp8(sizes) => sizes,
            Self::None | Self::Mxfp4 => &[],
        }
    }
}

fn refusal(settings: &Json, what: &str) -> Error {
    Error::refused(
        &settings.path,
        format!("a quantization_config with {what} is not supported"),
        "convert the unquantised checkpoint, one in FP8 or MXFP4, or a GGUF",
    )
}

fn read_fp8(settings: &Json) -> Result<Vec<[u64; 2]>, Error> {
    if let Some(format) = settings
        .get::<String>("fmt")?
        .filter(|format| !format.contains("e4m3"))
    {
        return Err(refusal(settings, &format!("the FP8 format {format:?}")));
    }
    Ok(vec![
        settings.get("weight_block_size")?.unwrap_or(DEFAULT_BLOCK),
    ])
}

fn read_compressed_tensors(settings: &Json) -> Result<Vec<[u64; 2]>, Error> {
    let refuse = |what: &str| refusal(settings, &format!("\"compressed-tensors\" and {what}"));
    // Its rotations would have to be applied to the activations too.
    let transforms: Option<Map<String, Value>> = settings.get("transform_config")?;
    if transforms.is_some_and(|transforms| !transforms.is_empty()) {
        return Err(refuse("a transform_config"));
    }
    if let Some(sparsity) = settings.object("sparsity_config")?
        && let Some(format) = sparsity
            .get::<String>("format")?
            .filter(|format| format != "dense")
    {
        return Err(refuse(&format!("the sparse format {format:?}")));
    }
    let groups: Option<BTreeMap<String, Group>> = settings.get("config_groups")?;
    let mut block_sizes = Vec::new();
    for scheme in groups
        .into_iter()
        .flatten()
        .filter_map(|(_, group)| group.weights)
    {
        let Scheme { kind, num_bits, .. } = &scheme;
        if kind != "float" || *num_bits != 8 {
            return Err(refuse(&format!("{num_bits}-bit {kind:?} weights")));
        }
        if scheme.symmetric == Some(false) {
            return Err(refuse("zero points"));
        }
        let group_size = scheme.group_size.and_then(|size| u64::try_from(size).ok());
        block_sizes.extend(scheme.block_structure);
        block_sizes.extend(group_size.map(|cols| [1, cols]));
    }
    Ok(block_sizes)
}
