//! `scripts/make-families.py` recorded blocks.json from the `gguf` Python package.

use std::collections::BTreeMap;

use jitllm_container::WeightType;

#[derive(serde::Deserialize)]
struct Case {
    bytes: Vec<u8>,
    bits: Vec<u32>,
}

#[test]
fn every_type_decodes_to_the_bits_that_gguf_gives() {
    let cases: BTreeMap<WeightType, Case> =
        serde_json::from_str(include_str!("blocks.json")).unwrap();
    for ty in WeightType::ALL.into_iter().filter(|ty| ty.is_quantised()) {
        let mut values = vec![0.0; cases[&ty].bits.len()];
        ty.dequantise(&cases[&ty].bytes, &mut values);
        assert!(
            values
                .iter()
                .map(|value| value.to_bits())
                .eq(cases[&ty].bits.iter().copied()),
            "{ty}"
        );
    }
}
