//! Finds out which cores and how much memory and disk this machine and its container allow.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::statvfs::statvfs;
use nix::time::{ClockId, clock_gettime};
use serde::Serialize;

/// How many threads can run at once, given the affinity mask and the cgroup's CPU quota.
pub fn threads() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The hardware threads in the affinity mask.
pub(crate) fn allowed_cores() -> Vec<usize> {
    let Ok(mask) = sched_getaffinity(nix::unistd::Pid::from_raw(0)) else {
        return (0..threads()).collect();
    };
    (0..CpuSet::count())
        .filter(|core| mask.is_set(*core) == Ok(true))
        .collect()
}

/// A clock that processes can compare, which an `Instant` is not.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC)
        .map(Duration::from)
        .unwrap_or_default()
}

/// How long the calling thread has been on a core.
pub fn thread_time() -> Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID
        .now()
        .map(Duration::from)
        .unwrap_or_default()
}

pub fn cpu_name() -> String {
    let info = read("/proc/cpuinfo");
    let name = info
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    name.map_or(std::env::consts::ARCH, |(_, name)| name.trim())
        .to_owned()
}

pub fn kernel() -> String {
    read("/proc/sys/kernel/osrelease").trim().to_owned()
}

/// The container runtime that this process is under, if it can be told.
pub fn container() -> Option<&'static str> {
    if std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() {
        return Some("kubernetes");
    }
    let marker_files = [("/.dockerenv", "docker"), ("/run/.containerenv", "podman")];
    marker_files
        .into_iter()
        .find(|(file, _)| Path::new(file).exists())
        .map(|(_, runtime)| runtime)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Memory {
    pub total_bytes: u64,
    /// What can still be taken, within the cgroup's limit too. File cache counts as free.
    pub available_bytes: u64,
    pub cgroup_limit_bytes: Option<u64>,
}

impl Memory {
    /// What the three processes and a small tokenizer take outside the budget.
    pub const PROGRAM_BYTES: u64 = 48 << 20;

    pub fn now() -> Self {
        Self::under(Path::new("/"))
    }

    /// The default of `-host-mem`.
    pub fn default_budget(&self) -> u64 {
        (self.available_bytes / 5 * 4).min(self.available_bytes.saturating_sub(Self::PROGRAM_BYTES))
    }

    fn under(root: &Path) -> Self {
        let info = read(root.join("proc/meminfo"));
        let kib = |name| field(&info, name).unwrap_or(0) * 1024;
        let mut memory = Self {
            total_bytes: kib("MemTotal:"),
            available_bytes: kib("MemAvailable:"),
            cgroup_limit_bytes: None,
        };
        for (limit, used) in cgroup_folders(root)
            .iter()
            .filter_map(|folder| limit_and_use(folder))
        {
            if limit < memory.total_bytes {
                memory.available_bytes = memory.available_bytes.min(limit.saturating_sub(used));
                memory.cgroup_limit_bytes =
                    Some(limit.min(memory.cgroup_limit_bytes.unwrap_or(u64::MAX)));
            }
        }
        memory
    }
}

/// This process's memory cgroup and its ancestors, of either version. A container sees its own
/// cgroup at the mount's root, so the walk upwards finds that too.
fn cgroup_folders(root: &Path) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for line in read(root.join("proc/self/cgroup")).lines() {
        let (mount, path) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => ("sys/fs/cgroup", path),
            [_, controllers, path] if controllers.split(',').any(|c| c == "memory") => {
                ("sys/fs/cgroup/memory", path)
            }
            _ => continue,
        };
        folders.extend(
            Path::new(path.trim_start_matches('/'))
                .ancestors()
                .map(|path| root.join(mount).join(path)),
        );
    }
    folders
}

/// A cgroup's limit, and what it uses apart from the file cache.
fn limit_and_use(folder: &Path) -> Option<(u64, u64)> {
    let number = |name| read(folder.join(name)).trim().parse::<u64>().ok();
    // Above `memory.high`, the kernel throttles a process to a crawl.
    let limits = ["memory.max", "memory.high", "memory.limit_in_bytes"];
    let limit = limits.into_iter().filter_map(number).min()?;
    let used = number("memory.current")
        .or_else(|| number("memory.usage_in_bytes"))
        .unwrap_or(0);
    // The kernel can drop `active_file` and `inactive_file`. The `file` and `cache` figures would
    // also count shared memory, which it cannot drop.
    let stat = read(folder.join("memory.stat"));
    let list = |name: &str| {
        field(&stat, &format!("total_{name}"))
            .or_else(|| field(&stat, name))
            .unwrap_or(0)
    };
    let file_cache = list("active_file") + list("inactive_file");
    Some((limit, used.saturating_sub(file_cache)))
}

fn field(table: &str, name: &str) -> Option<u64> {
    table.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        if words.next()? == name {
            words.next()?.parse().ok()
        } else {
            None
        }
    })
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// Our own folder in the one that `variable` names, or else in its default.
pub fn xdg_folder(variable: &str, under_home: &str) -> PathBuf {
    let named = std::env::var_os(variable)
        .map(PathBuf::from)
        .filter(|folder| folder.is_absolute());
    named
        .unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(under_home))
        .join("jitllm")
}

/// What an ordinary user may still write on the file system that holds `path`. `None` if that does
/// not say, as some mounts of object stores do not.
pub fn free_disk_bytes(path: &Path) -> Option<u64> {
    let disk = statvfs(path).ok().filter(|disk| disk.blocks() > 0)?;
    Some(disk.blocks_available().saturating_mul(disk.fragment_size()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn memory(files: &[(&str, &str)]) -> (u64, Option<u64>) {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemTotal: 100 kB\nMemAvailable: 50 kB\n")]
            .iter()
            .chain(files)
        {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let memory = Memory::under(root.path());
        (memory.available_bytes, memory.cgroup_limit_bytes)
    }

    #[test]
    fn a_parent_cgroup_limits_memory_and_only_file_cache_counts_as_free() {
        let v2 = [
            ("proc/self/cgroup", "0::/a/b\n"),
            ("sys/fs/cgroup/a/b/memory.max", "max\n"),
            ("sys/fs/cgroup/a/memory.max", "10000\n"),
            ("sys/fs/cgroup/a/memory.current", "6000\n"),
            (
                "sys/fs/cgroup/a/memory.stat",
                "file 5000\nshmem 2000\nactive_file 1000\ninactive_file 2000\n",
            ),
        ];
        assert_eq!(memory(&v2), (7000, Some(10000)));
        let throttled = [&v2[..], &[("sys/fs/cgroup/a/memory.high", "8000\n")]].concat();
        assert_eq!(memory(&throttled), (5000, Some(8000)));
    }

    #[test]
    fn a_version_1_container_finds_its_limit_at_the_mount_root() {
        let v1 = [
            ("proc/self/cgroup", "4:memory:/docker/abc\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n"),
        ];
        assert_eq!(memory(&v1), (7000, Some(8000)));
        assert_eq!(memory(&[]), (50 * 1024, None));
    }
}
