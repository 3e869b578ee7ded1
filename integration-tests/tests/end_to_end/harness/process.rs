//! Starts and watches child processes, which never outlive their test.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{assert_contains, wait_for};

pub struct Process {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let stdout = NamedTempFile::new().unwrap();
        let stderr = NamedTempFile::new().unwrap();
        let share = |file: &NamedTempFile| Stdio::from(file.as_file().try_clone().unwrap());
        let child = command
            .stdout(share(&stdout))
            .stderr(share(&stderr))
            .process_group(0)
            .spawn()
            .unwrap();
        Self {
            child,
            stdout,
            stderr,
        }
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into()
    }

    /// The rest of the first line of the log that holds `marker`.
    #[track_caller]
    pub fn wait_for_log(&self, marker: &str) -> String {
        let rest = |log: &str| Some(log.split_once(marker)?.1.split_once('\n')?.0.to_owned());
        let look = || (is_running(self.pid()), self.stderr());
        let (_, log) = wait_for(look, |(running, log)| !running || rest(log).is_some());
        rest(&log).expect("the process ended early")
    }

    /// `None` if a signal ended it. It is not reaped, so its id stays its own until the drop.
    #[track_caller]
    pub fn wait(&self) -> Option<i32> {
        use nix::sys::wait::{Id, WaitPidFlag as Flag, WaitStatus, waitid};
        let look = || {
            waitid(
                Id::Pid(Pid::from_raw(self.pid())),
                Flag::WEXITED | Flag::WNOHANG | Flag::WNOWAIT,
            )
        };
        match wait_for(
            || look().unwrap(),
            |status| *status != WaitStatus::StillAlive,
        ) {
            WaitStatus::Exited(_, code) => Some(code),
            _ => None,
        }
    }

    /// Expects success, and returns the output.
    #[track_caller]
    pub fn ok(&self) -> String {
        assert_eq!(self.wait(), Some(0));
        self.stdout()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// Expects this exit status, and a last line on stderr that holds all of `reason`.
    #[track_caller]
    pub fn fails(&self, status: i32, reason: &[&str]) {
        assert_eq!(self.wait(), Some(status));
        assert_contains(self.stderr().lines().last().unwrap_or_default(), reason);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.pid()), Signal::SIGKILL);
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("stderr of process {}:\n{}", self.pid(), self.stderr());
        }
    }
}

pub fn signal(pid: i32, signal: Signal) {
    assert!(pid > 1, "{pid} would signal other processes");
    kill(Pid::from_raw(pid), signal).unwrap();
}

fn state(pid: i32) -> Option<char> {
    fs::read_to_string(format!("/proc/{pid}/stat"))
        .ok()?
        .rsplit_once(") ")?
        .1
        .chars()
        .next()
}

/// A zombie does not count, since a container may have nobody to reap it.
pub fn is_running(pid: i32) -> bool {
    !matches!(state(pid), None | Some('Z' | 'X'))
}

/// Stops a process until this is dropped, which holds requests in a stage for as long as a test
/// needs.
pub struct Frozen(i32);

impl Frozen {
    pub fn new(pid: i32) -> Self {
        signal(pid, Signal::SIGSTOP);
        wait_for(|| state(pid), |state| *state == Some('T'));
        Self(pid)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let _ = kill(Pid::from_raw(self.0), Signal::SIGCONT);
    }
}
