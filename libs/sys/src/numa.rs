//! Spreads weights over the NUMA nodes, so that each thread can read those of its own.
//!
//! The pager's memory is cut into *stripes* of one huge page, which go to the nodes in turn. So an
//! offset tells its node, and pager and worker need to agree on nothing but their CPUs.

use std::fs;
use std::ops::Range;
use std::path::Path;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

use crate::mapping::HUGE_PAGE;

/// The part of a node that this process may run on.
#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub id: usize,
    pub cpus: Vec<usize>,
}

/// The order in which stripes go to the nodes, again and again. Each node has a turn for each of its
/// cores, so that it holds as much as its threads can read.
#[derive(Clone, Debug, Default)]
pub struct StripeOrder(Vec<usize>);

impl StripeOrder {
    /// From the cores of each node.
    pub fn new(cores: &[usize]) -> Self {
        let mut turns = Vec::new();
        for (node, &count) in cores.iter().enumerate() {
            turns.extend((0..count).map(|turn| (((2 * turn + 1) << 16) / count, node)));
        }
        turns.sort_unstable();
        Self(turns.into_iter().map(|(_, node)| node).collect())
    }

    /// The index of the node whose memory has this offset. There must be a node.
    pub fn node_of(&self, offset: usize) -> usize {
        self.0[offset / HUGE_PAGE % self.0.len()]
    }
}

pub fn stripe_end(offset: usize) -> usize {
    (offset + 1).next_multiple_of(HUGE_PAGE)
}

/// Cuts a range of offsets where its stripes end.
pub fn stripes(range: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let starts = std::iter::successors(Some(range.start), |start| Some(stripe_end(*start)));
    starts
        .take_while(move |start| *start < range.end)
        .map(move |start| start..stripe_end(start).min(range.end))
}

/// Keeps the calling thread on these CPUs. Only speed depends on it, so a refusal is ignored.
pub fn run_on(cpus: &[usize]) {
    pin_thread(0, cpus);
}

/// The same for every thread of a process, and so for those that they start.
pub fn pin_process(pid: u32, cpus: &[usize]) {
    let threads = fs::read_dir(format!("/proc/{pid}/task"));
    for thread in threads.into_iter().flatten().flatten() {
        if let Ok(id) = thread.file_name().to_string_lossy().parse() {
            pin_thread(id, cpus);
        }
    }
}

fn pin_thread(id: i32, cpus: &[usize]) {
    let mut mask = CpuSet::new();
    for cpu in cpus {
        let _ = mask.set(*cpu);
    }
    let _ = sched_setaffinity(Pid::from_raw(id), &mask);
}

/// The nodes that have some of the `allowed` CPUs, by their ids.
pub(crate) fn nodes_under(root: &Path, allowed: &[usize]) -> Vec<Node> {
    let node = |entry: fs::DirEntry| {
        let name = entry.file_name();
        let id = name.to_str()?.strip_prefix("node")?.parse().ok()?;
        let list = fs::read_to_string(entry.path().join("cpulist")).ok()?;
        let mut cpus = allowed.to_vec();
        cpus.retain(|cpu| is_listed(*cpu, &list));
        (!cpus.is_empty()).then_some(Node { id, cpus })
    };
    let entries = fs::read_dir(root.join("devices/system/node"));
    let entries = entries.into_iter().flatten().flatten();
    let mut nodes: Vec<_> = entries.filter_map(node).collect();
    nodes.sort_by_key(|node| node.id);
    nodes
}

/// `list` is like `0-7,16`.
fn is_listed(cpu: usize, list: &str) -> bool {
    list.trim().split(',').any(|part| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        first.parse().is_ok_and(|first: usize| first <= cpu)
            && last.parse().is_ok_and(|last: usize| cpu <= last)
    })
}
