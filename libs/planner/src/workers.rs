//! Turns `-workers` into a list of workers, each with its devices, its cores and its weights.

use jitllm_devices::{Choice, Role, Survey, Workers};
use jitllm_sys::cores::Cores;

use crate::selection::DeviceSettings;

/// What one of a model's workers is started with.
#[derive(Clone, PartialEq)]
pub struct WorkerPlan {
    /// Such as `worker-0` or `decode-1`.
    pub name: String,
    pub role: Role,
    pub devices: DeviceSettings,
    pub threads: usize,
    /// The hardware threads that it is kept on. Empty for all.
    pub cpus: Vec<usize>,
    /// The NUMA node whose copy of the weights it reads. `None` for the copy that all nodes share.
    pub node: Option<usize>,
}

/// What the workers are planned from.
pub struct WorkerChoice<'a> {
    pub workers: &'a Workers,
    pub devices: &'a DeviceSettings,
    /// Of a model's only worker.
    pub threads: usize,
    /// Whether `-threads` was given, and so holds for each worker.
    pub has_stated_threads: bool,
}

impl WorkerChoice<'_> {
    /// Whether [`Self::plan`] needs to know the GPUs.
    pub fn needs_survey(&self) -> bool {
        match self.workers {
            Workers::Count(1) | Workers::PerNode => false,
            Workers::Count(_) | Workers::PerDevice => self.devices.uses_gpus(),
            Workers::Roles(roles) => roles.iter().any(|(_, devices)| *devices != Choice::Cpu),
        }
    }

    /// Refuses flags that contradict each other.
    pub fn check(&self) -> Result<(), String> {
        let DeviceSettings { devices, .. } = self.devices;
        match self.workers {
            Workers::Roles(_) if *devices != Choice::Auto => Err(format!(
                "-workers names each worker's devices, and -devices is {devices}; make that auto"
            )),
            Workers::Roles(roles) if roles.iter().all(|(_, own)| *own == Choice::Cpu) => {
                self.devices.on_cpu_only()
            }
            Workers::PerNode if !matches!(devices, Choice::Auto | Choice::Cpu) => Err(format!(
                "-workers per-node runs on the CPU, and -devices is {devices}; use per-device"
            )),
            Workers::PerNode => self.devices.on_cpu_only(),
            _ => Ok(()),
        }
    }

    /// `most_copies` of the weights fit in the budget.
    pub fn plan(
        &self,
        survey: &Survey,
        cores: &Cores,
        most_copies: usize,
    ) -> Result<Vec<WorkerPlan>, String> {
        let mut plans = Vec::<WorkerPlan>::new();
        for (role, devices) in self.devices_of_each(survey, cores)? {
            let index = plans.iter().filter(|other| other.role == role).count();
            let kind = if role == Role::Both {
                "worker"
            } else {
                role.name()
            };
            plans.push(WorkerPlan {
                name: format!("{kind}-{index}"),
                role,
                devices: match devices {
                    Choice::Cpu if !self.workers.is_one() => DeviceSettings::CPU,
                    devices => DeviceSettings {
                        devices,
                        ..*self.devices
                    },
                },
                threads: self.threads,
                cpus: Vec::new(),
                node: None,
            });
        }
        if plans.len() > 1 {
            self.deal_cores(&mut plans, cores);
            choose_copies(&mut plans, cores, most_copies);
        }
        Ok(plans)
    }

    fn devices_of_each(
        &self,
        survey: &Survey,
        cores: &Cores,
    ) -> Result<Vec<(Role, Choice)>, String> {
        let all = &self.devices.devices;
        let gpus = gpus_of(all, survey);
        let count = match self.workers {
            Workers::Roles(roles) => {
                let resolve = |(role, devices): &(Role, Choice)| match devices.missing(survey) {
                    Some(why) => Err(format!("-workers: {why}")),
                    None if gpus_of(devices, survey).is_empty() => Ok((*role, Choice::Cpu)),
                    None => Ok((*role, devices.clone())),
                };
                return roles.iter().map(resolve).collect();
            }
            Workers::PerNode => {
                return Ok(vec![(Role::Both, Choice::Cpu); cores.nodes.len().max(1)]);
            }
            Workers::PerDevice => gpus.len().max(1),
            Workers::Count(count) => *count,
        };
        if count == 1 {
            return Ok(vec![(Role::Both, all.clone())]);
        }
        if let Some(why) = all.missing(survey) {
            return Err(format!("-devices: {why}"));
        }
        if gpus.is_empty() {
            self.devices.on_cpu_only()?;
            return Ok(vec![(Role::Both, Choice::Cpu); count]);
        }
        let own = |worker: usize| {
            gpus.iter()
                .copied()
                .skip(worker % gpus.len())
                .step_by(count)
        };
        let each = (0..count).map(|worker| (Role::Both, Choice::Named(own(worker).collect())));
        Ok(each.collect())
    }

    /// Workers on the CPU divide the cores. One on a GPU needs little of them, and is not pinned.
    fn deal_cores(&self, plans: &mut [WorkerPlan], cores: &Cores) {
        let is_on_cpu = |plan: &WorkerPlan| plan.devices.devices == Choice::Cpu;
        let all = cores.physical();
        let count = plans.iter().filter(|plan| is_on_cpu(plan)).count();
        if !self.has_stated_threads {
            let each = (self.threads / plans.len()).max(1);
            plans.iter_mut().for_each(|plan| plan.threads = each);
        }
        for (index, plan) in plans.iter_mut().filter(|plan| is_on_cpu(plan)).enumerate() {
            let own: Vec<_> = match (self.workers, cores.nodes.get(index)) {
                (Workers::PerNode, Some(node)) => all
                    .iter()
                    .filter(|core| node.cpus.contains(&core[0]))
                    .collect(),
                _ => {
                    let [start, end] = [index, index + 1].map(|index| index * all.len() / count);
                    let least = if self.has_stated_threads {
                        self.threads
                    } else {
                        1
                    };
                    let len = (end - start).max(least).min(all.len());
                    all.iter().cycle().skip(start).take(len).collect()
                }
            };
            if !self.has_stated_threads {
                // A quota may allow fewer threads than there are cores.
                plan.threads = (own.len() * self.threads / all.len()).max(1);
            }
            plan.cpus = own.into_iter().flatten().copied().collect();
            plan.cpus.sort_unstable();
        }
    }
}

fn gpus_of(devices: &Choice, survey: &Survey) -> Vec<(usize, Option<u64>)> {
    let candidates = devices.select(survey).candidates.into_iter();
    candidates
        .map(|one| (one.adapter.index, one.stated_bytes))
        .collect()
}

/// Each node gets a copy only if every worker stays on one node, and all copies fit.
fn choose_copies(plans: &mut [WorkerPlan], cores: &Cores, most_copies: usize) {
    let node_of = |plan: &WorkerPlan| {
        let holds_all = |cpus: &[usize]| plan.cpus.iter().all(|cpu| cpus.contains(cpu));
        let node = cores.nodes.iter().find(|node| holds_all(&node.cpus))?;
        (!plan.cpus.is_empty()).then_some(node.id)
    };
    if cores.nodes.len() <= most_copies && plans.iter().all(|plan| node_of(plan).is_some()) {
        for plan in plans {
            plan.node = node_of(plan);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// Two nodes, of four cores and of two. Each core has two hardware threads, six apart.
    fn two_sockets() -> Cores {
        let sysfs = tempfile::tempdir().unwrap();
        let write = |path: String, text: String| {
            let path = sysfs.path().join("devices/system").join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        for cpu in 0..12 {
            let siblings = format!("{},{}", cpu % 6, cpu % 6 + 6);
            write(
                format!("cpu/cpu{cpu}/topology/thread_siblings_list"),
                siblings,
            );
        }
        write("node/node0/cpulist".into(), "0-3,6-9".into());
        write("node/node8/cpulist".into(), "4-5,10-11".into());
        Cores::under(sysfs.path(), (0..12).collect(), 12)
    }

    fn plan(workers: &str, threads: Option<usize>, most_copies: usize) -> String {
        let choice = WorkerChoice {
            workers: &workers.parse().unwrap(),
            devices: &DeviceSettings::CPU,
            threads: threads.unwrap_or(6),
            has_stated_threads: threads.is_some(),
        };
        let plans = choice
            .plan(&Survey::default(), &two_sockets(), most_copies)
            .unwrap();
        let describe =
            |plan: &WorkerPlan| format!("{} {:?} {:?}", plan.threads, plan.cpus, plan.node);
        Vec::from_iter(plans.iter().map(describe)).join("; ")
    }

    #[test]
    fn workers_get_whole_cores_and_a_copy_for_each_node_if_it_fits() {
        let per_node = "4 [0, 1, 2, 3, 6, 7, 8, 9] Some(0); 2 [4, 5, 10, 11] Some(8)";
        assert_eq!(plan("per-node", None, 2), per_node);
        assert_eq!(
            plan("per-node", None, 1),
            "4 [0, 1, 2, 3, 6, 7, 8, 9] None; 2 [4, 5, 10, 11] None"
        );
        assert_eq!(
            plan("3", Some(1), 2),
            "1 [0, 1, 6, 7] Some(0); 1 [2, 3, 8, 9] Some(0); 1 [4, 5, 10, 11] Some(8)"
        );
        // The second spans both nodes.
        assert_eq!(
            plan("2", None, 2),
            "3 [0, 1, 2, 6, 7, 8] None; 3 [3, 4, 5, 9, 10, 11] None"
        );
        assert_eq!(plan("1", None, 2), "6 [] None");
    }
}
