//! Decides how many threads are worth computing on, and on which NUMA nodes they run.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::host;
use crate::numa::{self, Node, StripeOrder};

/// Names a folder that is read in place of `/sys`, for trying another machine's topology.
const SYSFS_VARIABLE: &str = "JITLLM_SYSFS";

/// What this process may use of the machine's CPUs.
#[derive(Clone, Debug)]
pub struct Cores {
    /// The hardware threads in the affinity mask.
    pub allowed: Vec<usize>,
    /// The NUMA nodes that those are on. Empty if there is only one.
    pub nodes: Vec<Node>,
    pub stripe_order: StripeOrder,
    /// The hardware threads of each core, node by node, and how many cores each node has.
    physical: Vec<Vec<usize>>,
    node_cores: Vec<usize>,
    /// How many threads the mask and the cgroup's CPU quota let run at once.
    parallel: usize,
}

impl Cores {
    /// By the calling thread's mask.
    pub fn now() -> Self {
        let sysfs = std::env::var_os(SYSFS_VARIABLE).map_or("/sys".into(), PathBuf::from);
        Self::under(&sysfs, host::allowed_cores(), host::threads())
    }

    /// As they were at the first call, since a thread pool narrows its threads' masks.
    pub fn of_process() -> &'static Self {
        static CORES: LazyLock<Cores> = LazyLock::new(Cores::now);
        &CORES
    }

    /// By the topology in a folder that is laid out like `/sys`.
    pub fn under(sysfs: &Path, allowed: Vec<usize>, parallel: usize) -> Self {
        // The threads of one core list the same siblings. One with no list counts as a core.
        let core_of = |cpu: &usize| {
            let list = format!("devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            fs::read_to_string(sysfs.join(list)).map_err(|_| *cpu)
        };
        let count = |cpus: &[usize]| BTreeSet::from_iter(cpus.iter().map(core_of)).len();
        let mut nodes = numa::nodes_under(sysfs, &allowed);
        if nodes.len() == 1 {
            nodes.clear();
        }
        let node_cores: Vec<_> = nodes.iter().map(|node| count(&node.cpus)).collect();
        let mut physical = BTreeMap::<_, Vec<usize>>::new();
        for cpu in &allowed {
            physical.entry(core_of(cpu)).or_default().push(*cpu);
        }
        let mut physical = Vec::from_iter(physical.into_values());
        let node_of = |cpu| nodes.iter().position(|node| node.cpus.contains(&cpu));
        physical.sort_by_key(|core| (node_of(core[0]), core[0]));
        Self {
            stripe_order: StripeOrder::new(&node_cores),
            physical,
            node_cores,
            nodes,
            allowed,
            parallel,
        }
    }

    /// Each thread's node, in the nodes' order and in proportion to their cores. Empty if there is
    /// one node, or fewer threads than nodes: the kernel then places them.
    pub fn thread_nodes(&self, threads: usize) -> Vec<&Node> {
        if threads < self.nodes.len() {
            return Vec::new();
        }
        let of_cores = self.nodes.iter().zip(&self.node_cores);
        let of_cores: Vec<_> = of_cores
            .flat_map(|(node, cores)| std::iter::repeat_n(node, *cores))
            .collect();
        (0..threads)
            .filter_map(|thread| of_cores.get(thread * of_cores.len() / threads).copied())
            .collect()
    }

    /// Where so many threads and their weights go, and why.
    pub fn numa_reason(&self, threads: usize) -> String {
        let nodes = self.nodes.len();
        let placed = self.thread_nodes(threads);
        if nodes == 0 {
            return "one node, so threads are not pinned".into();
        }
        if placed.is_empty() {
            return format!(
                "{nodes} nodes share the weights, and are more than the threads, which are not pinned"
            );
        }
        let counts = placed.chunk_by(|a, b| a.id == b.id);
        let counts: Vec<_> = counts
            .map(|same| format!("{} on node {}", same.len(), same[0].id))
            .collect();
        format!(
            "{nodes} nodes share the weights, and each thread reads its own node's: {}",
            counts.join(", ")
        )
    }

    /// One for each core, since a core's hardware threads share its vector units.
    pub fn compute_threads(&self) -> usize {
        self.physical.len().min(self.parallel).max(1)
    }

    /// The hardware threads of each core. The cores of one node come together.
    pub fn physical(&self) -> &[Vec<usize>] {
        &self.physical
    }

    /// Why there are so many.
    pub fn reason(&self) -> String {
        let physical = self.physical.len();
        let hardware_threads = self.allowed.len();
        if self.parallel < physical {
            format!("the CPU quota allows no more, though there are {physical} cores")
        } else if physical < hardware_threads {
            format!("one for each core, since {hardware_threads} hardware threads share them")
        } else {
            "one for each core".into()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A machine from `topologies/`, with a mask of its first `cpus` and a quota.
    fn recorded(name: &str, cpus: usize, quota: usize) -> Cores {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("topologies");
        let listing = fs::read_to_string(folder.join(format!("{name}.txt"))).unwrap();
        let sysfs = tempfile::tempdir().unwrap();
        let mut allowed = Vec::new();
        for (path, text) in listing.lines().map(|line| line.split_once(':').unwrap()) {
            if let Some((cpu, _)) = path.trim_start_matches("cpu/cpu").split_once("/topology") {
                allowed.push(cpu.parse().unwrap());
            }
            let path = sysfs.path().join("devices/system").join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        allowed.truncate(cpus);
        Cores::under(sysfs.path(), allowed, quota.min(cpus))
    }

    /// The id of each node that gets threads, and how many it gets.
    fn spread(cores: &Cores, threads: usize) -> Vec<(usize, usize)> {
        let nodes = cores.thread_nodes(threads);
        let same = nodes.chunk_by(|a, b| a == b);
        same.map(|same| (same[0].id, same.len())).collect()
    }

    #[test]
    fn performance_and_efficiency_cores_each_get_one_thread() {
        let laptop = recorded("core-i7-1370p", 20, 99);
        assert_eq!(laptop.compute_threads(), 6 + 8);
        assert!(laptop.reason().contains("20 hardware threads"));
        assert_eq!(spread(&laptop, 14), []);
        assert_eq!(recorded("core-i7-1370p", 3, 99).compute_threads(), 2);
    }

    #[test]
    fn two_sockets_with_smt_share_the_threads() {
        let server = recorded("xeon-silver-4108", 32, 99);
        assert_eq!(server.compute_threads(), 16);
        assert_eq!(spread(&server, 16), [(0, 8), (1, 8)]);
        assert_eq!(spread(&server, 32), [(0, 16), (1, 16)]);
        assert_eq!(spread(&server, 1), []);
        assert_eq!(server.nodes[1].cpus, Vec::from_iter((8..16).chain(24..32)));
        let reason = server.numa_reason(16);
        assert!(reason.ends_with("8 on node 0, 8 on node 1"), "{reason}");
    }

    #[test]
    fn a_quota_limits_the_threads_and_a_mask_the_nodes_too() {
        let limited = recorded("xeon-silver-4108", 32, 6);
        assert_eq!(limited.compute_threads(), 6);
        assert!(limited.reason().contains("quota"));
        assert_eq!(spread(&limited, 6), [(0, 3), (1, 3)]);
        assert_eq!(recorded("xeon-silver-4108", 32, 24).compute_threads(), 16);
        assert_eq!(recorded("xeon-silver-4108", 8, 99).nodes, []);
        assert_eq!(
            spread(&recorded("xeon-silver-4108", 12, 99), 12),
            [(0, 8), (1, 4)]
        );
    }

    #[test]
    fn stripes_go_to_the_nodes_in_proportion_to_their_cores() {
        let first = |cpus| {
            let order = recorded("xeon-silver-4108", cpus, 99).stripe_order;
            [0, 1, 2, 3, 4, 5].map(|stripe| order.node_of(stripe * crate::mapping::HUGE_PAGE + 9))
        };
        assert_eq!(first(32), [0, 1, 0, 1, 0, 1]);
        assert_eq!(first(12), [0, 1, 0, 0, 1, 0]);
    }

    #[test]
    fn nodes_without_cpus_get_nothing_and_ids_may_have_gaps() {
        let with_gpus = recorded("power9-with-gpus", 32, 99);
        assert_eq!(spread(&with_gpus, 8), [(0, 4), (8, 4)]);
        let sparse = recorded("opteron-sparse-nodes", 48, 99);
        let ids = [0, 1, 2, 33, 34, 45, 72, 73];
        assert_eq!(spread(&sparse, 48), ids.map(|id| (id, 6)));
    }

    #[test]
    fn without_a_topology_each_hardware_thread_is_a_core() {
        let sysfs = tempfile::tempdir().unwrap();
        let cores = Cores::under(sysfs.path(), vec![0, 1, 2], 3);
        assert_eq!(cores.compute_threads(), 3);
        assert_eq!(spread(&cores, 3), []);
    }
}
