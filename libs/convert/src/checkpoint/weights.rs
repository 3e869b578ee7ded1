//! Makes a checkpoint's tensors from those that its shards list, joining quantised weights with
//! their scales. The two may be in different shards.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jitllm_container::WeightType;

use super::quantization::Quantization;
use super::safetensors::{self, Listed};
use crate::Error;
use crate::published::fp8::{Blocks, Fp8, ScaleType};
use crate::published::mxfp4::{CODE_BYTES, Mxfp4};
use crate::tensors::{SourceTensor, SourceTensors};

const FP8: &str = "F8_E4M3";
/// What follows the name of FP8 weights in that of their scales. Both multiply the weights.
const FP8_SCALES: [&str; 2] = ["_scale_inv", "_scale"];
const MXFP4_CODES: &str = "_blocks";
const MXFP4_EXPONENTS: &str = "_scales";
/// The ends of the names of scales with which other engines round activations, keys and values to FP8.
const ACTIVATION_SCALES: [&str; 9] = [
    ".activation_scale",
    "_activation_scale",
    ".input_scale",
    "_input_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".prob_scale",
];

type Unclaimed = BTreeMap<String, Listed>;

pub(super) fn read(
    shards: &[PathBuf],
    quantization: &Quantization,
) -> Result<SourceTensors, Error> {
    let mut listed = Vec::new();
    for path in shards {
        listed.extend(safetensors::list_tensors(safetensors::open_shard(path)?)?);
    }
    join(listed, quantization)
}

pub(crate) fn join(
    listed: Vec<Listed>,
    quantization: &Quantization,
) -> Result<SourceTensors, Error> {
    let has_fp8 = matches!(quantization, Quantization::Fp8(_));
    let mut quantised = Vec::new();
    let mut others = Unclaimed::new();
    for tensor in listed {
        if has_fp8
            && ACTIVATION_SCALES
                .iter()
                .any(|end| tensor.name.ends_with(end))
        {
            continue;
        }
        if tensor.dtype == FP8 || tensor.dtype == "U8" && tensor.name.ends_with(MXFP4_CODES) {
            quantised.push(tensor);
        } else if let Some(first) = others.insert(tensor.name.clone(), tensor) {
            return Err(first.damaged("appears twice"));
        }
    }
    let mut tensors = SourceTensors::new();
    for codes in quantised {
        let tensor = match codes.dtype.as_str() {
            FP8 => join_fp8(codes, &mut others, quantization.block_sizes()),
            _ => join_mxfp4(codes, &mut others),
        };
        tensor?.add_to(&mut tensors)?;
    }
    for tensor in others.into_values() {
        floats(tensor)?.add_to(&mut tensors)?;
    }
    Ok(tensors)
}

fn float_type(tensor: &Listed) -> Result<WeightType, Error> {
    let Listed { name, dtype, .. } = tensor;
    match dtype.as_str() {
        "F32" => Ok(WeightType::F32),
        "F16" => Ok(WeightType::F16),
        "BF16" => Ok(WeightType::BF16),
        _ => Err(Error::refused(
            tensor.path(),
            format!("weight type {dtype:?}, of tensor {name:?}, is not supported"),
            format!("use a checkpoint in F32, F16, BF16, {FP8} or MXFP4"),
        )),
    }
}

fn floats(tensor: Listed) -> Result<SourceTensor, Error> {
    let ty = float_type(&tensor)?;
    let (data, _) = tensor.values(ty.block_bytes())?;
    SourceTensor::new(tensor.name, &data.input, data.offset, ty, tensor.shape)
}

fn mismatch(codes: &Listed, scales: &Listed) -> Error {
    scales.damaged(&format!(
        "has the shape {:?}, which does not fit weights of the shape {:?}",
        scales.shape, codes.shape
    ))
}

/// The tensor keeps the name and the shape of its codes, and reads as F32.
fn join_fp8(
    codes: Listed,
    others: &mut Unclaimed,
    block_sizes: &[[u64; 2]],
) -> Result<SourceTensor, Error> {
    let scales = FP8_SCALES
        .iter()
        .find_map(|end| others.remove(&format!("{}{end}", codes.name)))
        .ok_or_else(|| codes.damaged(&format!("is {FP8}, but has no tensor of scales")))?;
    let (scale_type, scale_bytes) = match scales.dtype.as_str() {
        "F8_E8M0" | "U8" => (ScaleType::E8M0, 1),
        _ => float_type(&scales).map(|ty| (ScaleType::Float(ty), ty.block_bytes()))?,
    };
    let (data, count) = codes.values(1)?;
    let view = Fp8 {
        codes: data.clone(),
        scales: scales.values(scale_bytes)?.0,
        scale_type,
        blocks: Blocks::find(&codes.shape, &scales.shape, block_sizes)
            .ok_or_else(|| mismatch(&codes, &scales))?,
    };
    let input = data.input.viewed(view, count);
    SourceTensor::new(codes.name, &input, 0, WeightType::F32, codes.shape)
}

/// `X_blocks` of the shape `[.., blocks, 16]` and `X_scales` of the shape `[.., blocks]` make `X`,
/// of the shape `[.., 32 * blocks]`.
fn join_mxfp4(codes: Listed, others: &mut Unclaimed) -> Result<SourceTensor, Error> {
    let ty = WeightType::MXFP4;
    let name = codes.name.strip_suffix(MXFP4_CODES).unwrap_or(&codes.name);
    let exponents = others
        .remove(&format!("{name}{MXFP4_EXPONENTS}"))
        .ok_or_else(|| codes.damaged("is MXFP4, but has no tensor of scales"))?;
    if !matches!(exponents.dtype.as_str(), "U8" | "F8_E8M0") {
        return Err(exponents.damaged(&format!("is {:?}, where MXFP4 has bytes", exponents.dtype)));
    }
    let mut shape = exponents.shape.clone();
    let is_paired = codes.shape.split_last() == Some((&(CODE_BYTES as u64), &shape));
    let Some(cols) = shape.last_mut().filter(|_| is_paired) else {
        return Err(mismatch(&codes, &exponents));
    };
    *cols = cols.saturating_mul(ty.block_len() as u64);
    let (exponents, count) = exponents.values(1)?;
    let (data, _) = codes.values(1)?;
    let view = Mxfp4 {
        codes: data.clone(),
        exponents,
    };
    SourceTensor::new(name.into(), &data.input.viewed(view, count), 0, ty, shape)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `scripts/record-weights.py` made both files.
    fn recorded(name: &str) -> SourceTensors {
        let path = format!(
            "{}/tests/recorded/{name}.safetensors",
            env!("CARGO_MANIFEST_DIR")
        );
        read(&[path.into()], &Quantization::Fp8(vec![[8, 16]])).unwrap()
    }

    fn bytes(tensor: &SourceTensor) -> Vec<u8> {
        tensor
            .input
            .read_metadata(tensor.offset, tensor.bytes)
            .unwrap()
    }

    fn values(tensor: &SourceTensor) -> Vec<f32> {
        let mut values = vec![0.0; tensor.shape.iter().product::<u64>() as usize];
        tensor.ty.dequantise(&bytes(tensor), &mut values);
        values
    }

    #[test]
    fn joined_tensors_have_the_values_that_transformers_gives() {
        let joined = recorded("quantised");
        let expected = recorded("dequantised");
        assert!(joined.keys().eq(expected.keys()));
        assert_eq!(joined["mxfp4.gate_up_proj"].ty, WeightType::MXFP4);
        for (name, tensor) in &joined {
            assert_eq!(tensor.shape, expected[name].shape, "{name}");
            assert!(values(tensor) == values(&expected[name]), "{name}");
            let last = tensor.shape[0] as usize - 1;
            let [found, wanted] = [tensor, &expected[name]].map(|all| all.entry(last).unwrap());
            assert!(values(&found) == values(&wanted), "the end of {name}");
        }
    }

    #[test]
    fn any_range_of_a_joined_tensor_reads_as_part_of_the_whole() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (name, tensor) in recorded("quantised") {
            let whole = bytes(&tensor);
            for _ in 0..200 {
                let start = rng.usize(..=whole.len());
                let mut part = vec![0; rng.usize(..=whole.len() - start)];
                tensor.input.read_into(start as u64, &mut part).unwrap();
                assert!(whole[start..].starts_with(&part), "{name} from {start}");
            }
            assert!(tensor.input.read_into(tensor.bytes, &mut [0]).is_err());
        }
    }
}
