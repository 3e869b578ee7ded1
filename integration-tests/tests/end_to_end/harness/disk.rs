//! A disk that a test can fill, or make read-only. It needs no privileges, and goes with the test.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use super::{Process, Sandbox, wait_for};

const BYTES: usize = 2 << 20;

pub struct SmallDisk {
    /// It lives in the mount namespace that has the disk.
    owner: Process,
    sandbox: Sandbox,
    mount_point: String,
    filler: PathBuf,
}

impl SmallDisk {
    /// Makes `name` in the sandbox a link to it.
    pub fn mount(sandbox: &Sandbox, name: &str) -> Self {
        let mount_point = sandbox.path(&format!("{name}.mount"));
        fs::create_dir(&mount_point).unwrap();
        let mount_point = mount_point.display().to_string();
        let script = format!(
            "mount -t tmpfs -o size={BYTES} none {mount_point}; echo mounted >&2; exec sleep 3600"
        );
        let mut command = sandbox.command("unshare --map-root-user --mount sh -ec");
        let owner = Process::start(command.arg(script));
        owner.wait_for_log("mounted");
        let from_outside = format!("/proc/{}/root{mount_point}", owner.pid());
        symlink(from_outside, sandbox.path(name)).unwrap();
        Self {
            owner,
            sandbox: sandbox.clone(),
            mount_point,
            filler: sandbox.path(name).join("filler"),
        }
    }

    pub fn fill(&self) {
        fs::write(&self.filler, vec![1; BYTES + 1]).unwrap_err();
    }

    pub fn free(&self) {
        fs::remove_file(&self.filler).unwrap();
    }

    /// `mode` is `ro` or `rw`. The first fails for as long as a file is being written.
    pub fn remount(&self, mode: &str) {
        let line = format!(
            "nsenter --target {} --user --mount --preserve-credentials \
             mount -o remount,bind,{mode} {}",
            self.owner.pid(),
            self.mount_point
        );
        let remount = || {
            let process = self.sandbox.run(&line);
            (process.wait(), process.stderr())
        };
        wait_for(remount, |(status, _)| *status == Some(0));
    }
}
