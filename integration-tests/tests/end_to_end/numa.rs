//! Runs on a made-up topology, in which each of this machine's CPUs is on one of two NUMA nodes.

use std::collections::BTreeSet;
use std::fs;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::harness::*;

/// Those that a process or a thread may run on. None, if it has ended.
fn cpus_of(task: i32) -> Vec<usize> {
    let mask = sched_getaffinity(Pid::from_raw(task)).unwrap_or_default();
    let is_allowed = |cpu: &usize| mask.is_set(*cpu) == Ok(true);
    (0..CpuSet::count()).filter(is_allowed).collect()
}

fn masks_of_threads(process: i32) -> BTreeSet<Vec<usize>> {
    let tasks = fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let ids = tasks.map(|task| task.unwrap().file_name().into_string().unwrap());
    ids.map(|id| cpus_of(id.parse().unwrap())).collect()
}

/// Also returns each node's CPUs.
fn on_two_nodes<'a>(plain: &Sandbox, all: &'a [usize]) -> (Sandbox, [&'a [usize]; 2]) {
    let nodes = <[_; 2]>::from(all.split_at(all.len() / 2));
    for (id, cpus) in nodes.iter().enumerate() {
        let folder = plain.path(&format!("sys/devices/system/node/node{id}"));
        let list: Vec<_> = cpus.iter().map(usize::to_string).collect();
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("cpulist"), list.join(",")).unwrap();
    }
    (plain.env("JITLLM_SYSFS", "sys"), nodes)
}

#[test]
fn a_worker_for_each_node_stays_there_and_has_its_own_weights_if_they_fit() {
    let all = cpus_of(0);
    if all.len() < 2 {
        return skip("two nodes need two CPUs");
    }
    let plain = Sandbox::with(&deep());
    let (sandbox, nodes) = on_two_nodes(&plain, &all);
    let body = seeded(ids(1, 40), 10);
    let one = plain.serve("");
    let expected = bits(&one.generate(&body));
    let tight = format!(
        "-max-batch 4 -host-mem {}",
        plain.info("tiny", "weight_bytes") * 5 / 2
    );
    for (flags, copies) in [("", 2), (&tight, 1)] {
        let server = sandbox.serve(&format!("-load tiny -workers per-node {flags}"));
        assert!(bits(&server.generate(&body)) == expected);
        assert_eq!(server.frame_bytes(), copies * one.frame_bytes());
        for (worker, cpus) in list(&server.stats()["workers"]).iter().zip(nodes) {
            let masks = masks_of_threads(number(&worker["pid"]) as i32);
            assert_eq!(masks, BTreeSet::from([cpus.to_vec()]));
        }
    }
}

#[test]
fn threads_stay_on_their_nodes_and_the_bits_stay_the_same() {
    let all = cpus_of(0);
    if all.len() < 2 {
        return skip("two nodes need two CPUs");
    }
    // Each matrix has several stripes.
    let plain = Sandbox::with(&TinyModel {
        weights: WeightType::Q8_0,
        width: 512,
        ffn_width: 8192,
        ..tiny()
    });
    let (sandbox, nodes) = on_two_nodes(&plain, &all);
    let host = &sandbox.run("jitllm doctor").json()["host"];
    assert_eq!(host["numa_nodes"], 2);
    assert_contains(string(&host["numa_reason"]), &["on node 0", "on node 1"]);

    let body = seeded(ids(1, 40), 10);
    let expected = bits(&plain.serve("").generate(&body));
    let half = plain.info("tiny", "weight_bytes") * 3 / 4;
    for budget in ["auto".into(), half.to_string()] {
        let server = sandbox.serve(&format!("-threads {} -maxmem {budget}", all.len()));
        assert!(bits(&server.generate(&body)) == expected);
        let masks = masks_of_threads(server.worker_pid());
        assert!(nodes.iter().all(|cpus| masks.contains(*cpus)), "{masks:?}");
        // The pager's readers only visit a node.
        wait_for(
            || masks_of_threads(server.pager_pid()),
            |masks| *masks == BTreeSet::from([all.clone()]),
        );
    }
}
