//! The kernels against plain arithmetic, on the first adapter. `scripts/test` installs a software
//! one, and a newer one with cooperative matrices.

mod attention;
mod dispatches;
mod layers;
mod products;
mod reference;
mod sampling;

use std::process::Command;

use jitllm_container::WeightType;
use jitllm_devices::Kind;
use jitllm_model::ModelSpec;
use jitllm_planner::Stage;

use crate::check::seeded::{Weights, error, llama, random};
use crate::device::Device;
use crate::variants::Variant::{Coop, F16, Int8, Plain, Subgroups};
use crate::variants::{KernelKind, Variants};

/// Between them, each kernel is built in each way that the older driver can.
const VARIANTS: [Variants; 4] = [
    Variants::PLAIN,
    Variants([Subgroups, Plain, F16, Plain]),
    Variants([Subgroups, Int8, Int8, Plain]),
    Variants([Plain, Int8, F16, Plain]),
];
const COOP: Variants = Variants([Subgroups, Plain, Coop, Coop]);
/// Names the manifest of the newer driver.
const NEW_DRIVER: &str = "JITLLM_TEST_NEW_DRIVER";
const IS_CHILD: &str = "JITLLM_TEST_CHILD";

fn open(variants: Variants) -> Device {
    let mut device = Device::open(0).expect("a Vulkan driver, such as mesa-vulkan-drivers");
    // Every driver can imitate packed dot products.
    let can_run = |variant: &_| *variant == Int8 || device.features.allow(*variant);
    assert!(
        variants.0.iter().all(can_run),
        "{:?} cannot run {variants:?}",
        device.adapter
    );
    device.variants = variants;
    device
}

/// Runs the current test again on the newer driver, once for each of these subgroup sizes. True
/// only in those runs, or at once on a real card that has cooperative matrices.
fn on_new_driver(subgroup_sizes: &[u32]) -> bool {
    let first = open(Variants::PLAIN);
    if first.adapter.kind != Kind::Software && first.features.allow(Coop) {
        return true;
    }
    if let Ok(size) = std::env::var(IS_CHILD) {
        assert_eq!(first.features.most_subgroup.to_string(), size);
        return true;
    }
    let Some(driver) = std::env::var_os(NEW_DRIVER) else {
        assert!(
            std::env::var_os("CI").is_none(),
            "{NEW_DRIVER} is not set; run scripts/test"
        );
        eprintln!("skipped: {NEW_DRIVER} is not set");
        return false;
    };
    for size in subgroup_sizes {
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", std::thread::current().name().unwrap()])
            .env("VK_DRIVER_FILES", &driver)
            .env("LP_NATIVE_VECTOR_WIDTH", (32 * size).to_string())
            .env(IS_CHILD, size.to_string())
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(
            report.contains("ok. 1 passed"),
            "subgroups of {size}: {report}"
        );
    }
    false
}

fn spec(width: usize, ffn_width: usize, heads: [usize; 3]) -> ModelSpec {
    let mut spec = llama(width, ffn_width, heads);
    spec.layers.extend_from_within(..);
    ModelSpec {
        residual_scale: 0.75,
        vocab_size: 1031,
        ..spec
    }
}

fn stage(layers: usize) -> Stage {
    Stage {
        adapter: 0,
        layers: 0..layers,
        host_experts: 0,
    }
}
