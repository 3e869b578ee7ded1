//! Why Vulkan does not show a GPU that the kernel knows of.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

const NVIDIA: &str = "NVIDIA";
const VENDORS: [(&str, &str); 3] = [("0x10de", NVIDIA), ("0x1002", "AMD"), ("0x8086", "Intel")];
const LIBRARY_FOLDERS: [&str; 6] = [
    "usr/lib",
    "usr/lib64",
    "usr/lib/x86_64-linux-gnu",
    "usr/lib/aarch64-linux-gnu",
    "usr/local/lib",
    "lib64",
];
const ICD_FOLDERS: [&str; 3] = [
    "usr/share/vulkan/icd.d",
    "usr/local/share/vulkan/icd.d",
    "etc/vulkan/icd.d",
];

fn entries(folder: PathBuf, prefix: &str) -> impl Iterator<Item = PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    all.filter(move |entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
}

/// The maker of the best display controller on the PCI bus.
fn vendor(root: &Path) -> Option<&'static str> {
    let read = |device: &Path, name| fs::read_to_string(device.join(name)).unwrap_or_default();
    let displays = entries(root.join("sys/bus/pci/devices"), "")
        .filter(|device| read(device, "class").starts_with("0x03"));
    let ids: Vec<_> = displays.map(|device| read(&device, "vendor")).collect();
    let on_bus = VENDORS
        .into_iter()
        .find(|(id, _)| ids.iter().any(|found| found.trim() == *id));
    root.join("dev/nvidiactl")
        .exists()
        .then_some(NVIDIA)
        .or(on_bus.map(|(_, name)| name))
}

/// Looks under `root`, and returns "cause; fix". With `has_integrated`, only a card that is
/// certainly one counts.
pub fn find_obstacle(
    root: &Path,
    has_integrated: bool,
    variable: &dyn Fn(&str) -> Option<String>,
) -> Option<String> {
    let vendor = vendor(root).filter(|vendor| *vendor == NVIDIA || !has_integrated)?;
    let nvidia = vendor == NVIDIA;
    let in_container = [".dockerenv", "run/.containerenv"]
        .iter()
        .any(|mark| root.join(mark).exists());
    let nodes: Vec<_> = match nvidia {
        true => entries(root.join("dev"), "nvidiactl").collect(),
        false => entries(root.join("dev/dri"), "renderD").collect(),
    };
    let is_denied = |node: &&PathBuf| {
        File::options()
            .read(true)
            .write(true)
            .open(node)
            .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
    };
    let search_path = variable("LD_LIBRARY_PATH").unwrap_or_default();
    let mut libraries = LIBRARY_FOLDERS
        .iter()
        .map(|folder| root.join(folder))
        .chain(std::env::split_paths(&search_path));
    let has_icd = |name| {
        ICD_FOLDERS
            .iter()
            .any(|folder| entries(root.join(folder), name).next().is_some())
    };
    let capabilities = variable("NVIDIA_DRIVER_CAPABILITIES").unwrap_or_default();
    let overriding = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"]
        .into_iter()
        .find(|name| variable(name).is_some());

    let why = if nodes.is_empty() && in_container {
        let flag = if nvidia {
            "--gpus all"
        } else {
            "--device /dev/dri"
        };
        format!("this container has no device file for it; start the container with {flag}")
    } else if nodes.is_empty() {
        "it has no device file; install and load its kernel driver".into()
    } else if let Some(node) = nodes.iter().find(is_denied) {
        format!(
            "this user may not open {}; add the user to that file's group, such as render",
            node.display()
        )
    } else if nvidia
        && in_container
        && !capabilities
            .split(',')
            .any(|name| ["graphics", "all"].contains(&name))
    {
        "the container lacks NVIDIA's `graphics` capability, which Vulkan needs; set \
         NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics"
            .into()
    } else if !libraries.any(|folder| folder.join("libvulkan.so.1").exists()) {
        "the Vulkan loader, libvulkan.so.1, is missing; install libvulkan1 or vulkan-loader".into()
    } else if let Some(name) = overriding {
        format!("{name} names no driver that works with it; correct or unset that")
    } else if nvidia && !has_icd("nvidia") {
        "its Vulkan ICD file is missing; install the driver's Vulkan part, or set VK_DRIVER_FILES to its nvidia_icd.json".into()
    } else if !nvidia && !has_icd(if vendor == "AMD" { "radeon" } else { "intel" }) {
        "its Vulkan ICD file is missing; install mesa-vulkan-drivers".into()
    } else {
        let needs = if nvidia {
            "install libegl1, which NVIDIA's needs, and "
        } else {
            ""
        };
        format!(
            "its Vulkan driver does not start; {needs}see what `VK_LOADER_DEBUG=error vulkaninfo` says"
        )
    };
    Some(format!("this machine has an {vendor} GPU, but {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_missing_piece_is_named_in_turn() {
        let root = tempfile::tempdir().unwrap();
        let add = |name: &str, text: &str| {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| fs::write(path, text))
                .unwrap();
        };
        let why = |capabilities: &str| {
            find_obstacle(root.path(), false, &|name| {
                name.starts_with("NVIDIA").then(|| capabilities.into())
            })
        };
        add("sys/bus/pci/devices/0/vendor", "0x10de\n");
        assert_eq!(why(""), None);
        for (name, text, capabilities, said) in [
            (
                "sys/bus/pci/devices/0/class",
                "0x030200\n",
                "",
                "kernel driver",
            ),
            (".dockerenv", "", "", "--gpus all"),
            (
                "dev/nvidiactl",
                "",
                "compute,utility",
                "`graphics` capability",
            ),
            ("dev/nvidia0", "", "compute,graphics", "libvulkan.so.1"),
            ("usr/lib64/libvulkan.so.1", "", "all", "ICD file"),
            ("etc/vulkan/icd.d/nvidia_icd.json", "", "all", "libegl1"),
        ] {
            add(name, text);
            let why = why(capabilities).unwrap();
            assert!(why.contains(said), "{why}");
        }
    }
}
