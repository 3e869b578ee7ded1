//! Decides how many threads are worth computing on.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::host;

/// What this process may use of the machine's CPUs.
#[derive(Clone, Debug)]
pub struct Cores {
    /// The hardware threads in the affinity mask.
    pub allowed: Vec<usize>,
    /// The cores that those belong to.
    physical: usize,
    /// How many threads the mask and the cgroup's CPU quota let run at once.
    parallel: usize,
}

impl Cores {
    pub fn now() -> Self {
        Self::under(Path::new("/"), host::allowed_cores(), host::threads())
    }

    fn under(root: &Path, allowed: Vec<usize>, parallel: usize) -> Self {
        // The threads of one core list the same siblings. One with no list counts as a core.
        let core_of = |cpu: &usize| {
            let list = format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            fs::read_to_string(root.join(list)).map_err(|_| *cpu)
        };
        Self {
            physical: BTreeSet::from_iter(allowed.iter().map(core_of)).len(),
            allowed,
            parallel,
        }
    }

    /// One for each core, since a core's hardware threads share its vector units.
    pub fn compute_threads(&self) -> usize {
        self.physical.min(self.parallel).max(1)
    }

    /// Why there are so many.
    pub fn reason(&self) -> String {
        let Self { physical, .. } = self;
        let hardware_threads = self.allowed.len();
        if self.parallel < *physical {
            format!("the CPU quota allows no more, though there are {physical} cores")
        } else if *physical < hardware_threads {
            format!("one for each core, since {hardware_threads} hardware threads share them")
        } else {
            "one for each core".into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `siblings` gives each hardware thread's list, as Linux writes it.
    fn cores(siblings: impl Fn(usize) -> String, allowed: Vec<usize>, quota: usize) -> Cores {
        let root = tempfile::tempdir().unwrap();
        for cpu in &allowed {
            let folder = root
                .path()
                .join(format!("sys/devices/system/cpu/cpu{cpu}/topology"));
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("thread_siblings_list"), siblings(*cpu) + "\n").unwrap();
        }
        let parallel = quota.min(allowed.len());
        Cores::under(root.path(), allowed, parallel)
    }

    #[test]
    fn threads_follow_the_physical_cores_within_the_mask_and_the_quota() {
        let all = |count| Vec::from_iter(0..count);
        let smt = |cpu| format!("{},{}", cpu % 8, cpu % 8 + 8);
        assert_eq!(cores(smt, all(16), 99).compute_threads(), 8);
        assert_eq!(cores(smt, vec![0, 1, 8], 99).compute_threads(), 2);
        assert_eq!(cores(smt, all(16), 12).compute_threads(), 8);
        let limited = cores(smt, all(16), 3);
        assert_eq!(limited.compute_threads(), 3);
        assert!(limited.reason().contains("quota"));

        // Six performance cores with two threads each, and eight efficiency cores with one.
        let hybrid = |cpu: usize| match cpu {
            ..12 => format!("{}-{}", cpu & !1, cpu | 1),
            _ => cpu.to_string(),
        };
        assert_eq!(cores(hybrid, all(20), 99).compute_threads(), 14);
    }

    #[test]
    fn without_a_topology_each_hardware_thread_is_a_core() {
        let root = tempfile::tempdir().unwrap();
        assert_eq!(
            Cores::under(root.path(), vec![0, 1, 2], 3).compute_threads(),
            3
        );
    }
}
