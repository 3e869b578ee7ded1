//! Changes how the kernel treats this process, its threads and its children.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Pid, getpid, getppid};

/// A command that runs this very program again, even if its file has been replaced since. It is
/// tied to its parent as by [`tied_command`].
pub fn tied_child() -> Command {
    tied_command("/proc/self/exe".as_ref())
}

/// A command that runs `program` under this program's name.
///
/// The kernel kills the child when the *thread* that spawned it ends, however it ends, so spawn
/// from a thread that lives as long as the child should.
pub fn tied_command(program: &Path) -> Command {
    let mut command = Command::new(program);
    let parent = getpid();
    // In its own group, the child is spared the terminal's Ctrl-C, and the parent decides when it
    // stops.
    command
        .arg0(std::env::args_os().next().unwrap_or_default())
        .process_group(0);
    // Only the main process of a unit speaks to systemd.
    command
        .env_remove("NOTIFY_SOCKET")
        .env_remove("WATCHDOG_USEC");
    let tie = move || {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        // The parent may have died before the tie was made.
        if getppid() == parent {
            Ok(())
        } else {
            Err(io::ErrorKind::NotFound.into())
        }
    };
    // SAFETY: between fork and exec, `tie` makes two system calls and neither allocates nor locks.
    unsafe { command.pre_exec(tie) };
    command
}

/// The path by which this program was started. Unlike `current_exe`, it keeps its links, and so
/// leads to whatever has been installed there since.
pub fn program_path() -> io::Result<PathBuf> {
    // SAFETY: the call takes no pointer.
    let name = unsafe { libc::getauxval(libc::AT_EXECFN) } as *const libc::c_char;
    if name.is_null() {
        return std::env::current_exe();
    }
    // SAFETY: the kernel has put a C string there, which lasts as long as the process.
    let name = unsafe { CStr::from_ptr(name) };
    let path = Path::new(OsStr::from_bytes(name.to_bytes()));
    // A program that was started from a descriptor has a name that means nothing later.
    if path.starts_with("/dev/fd") || path.starts_with("/proc") {
        return std::env::current_exe();
    }
    std::path::absolute(path)
}

/// Sends SIGKILL to one process, and never to a group.
pub fn kill(pid: i32) {
    if pid > 1 {
        let _ = nix::sys::signal::kill(Pid::from_raw(pid), Signal::SIGKILL);
    }
}

/// Gives an environment variable a value if it has none. It does nothing once a second thread has
/// started.
pub fn default_variable(name: &str, value: &str) {
    if std::env::var_os(name).is_none()
        && std::fs::read_dir("/proc/self/task").is_ok_and(|tasks| tasks.count() == 1)
    {
        // SAFETY: there is no other thread that could be reading the environment.
        unsafe { std::env::set_var(name, value) };
    }
}

/// Sets the name that `top` and `pgrep` show, which for a [`tied_child`] would be `exe`.
pub fn set_name(name: &CStr) {
    let _ = prctl::set_name(name);
}

/// Raises the limit on open files as far as allowed, and returns it. Each connection takes a
/// descriptor, and the usual soft limit is too low for a full queue.
pub fn raise_open_file_limit() -> u64 {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024));
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard)
}

/// Files, folders and sockets that this process and its children make from now on are for this user
/// alone.
pub fn keep_files_private() {
    umask(Mode::S_IRWXG | Mode::S_IRWXO);
}

/// Of the processes that share a cgroup, the kernel then kills this one first when memory runs out.
pub fn volunteer_for_oom_kill() {
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
}

/// Returns the heap's free memory to the kernel. Otherwise glibc keeps what each thread has freed
/// for that thread.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointer, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// How many processes the kernel has killed for want of memory, in any cgroup.
pub fn oom_kills() -> u64 {
    let counts = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
    counts
        .lines()
        .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
        .unwrap_or(0)
}

/// Lowers this thread's priority, so that it gets about a tenth of a core that another thread wants
/// too. Threads and processes that it starts inherit that.
pub fn defer_to_other_threads() {
    // SAFETY: the call takes no pointer. On Linux, it concerns the calling thread alone.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, 10) };
}

/// Asks the kernel to save this process's AMX tiles across context switches, without which they
/// fault.
#[cfg(target_arch = "x86_64")]
pub fn allow_tiles() -> bool {
    const REQUEST_PERMISSION: libc::c_ulong = 0x1023;
    const TILE_DATA: libc::c_ulong = 18;
    // SAFETY: this request takes no pointer, and changes only the size of the saved register state.
    unsafe { libc::syscall(libc::SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0 }
}

/// Asks for short time slices, so that this thread runs as soon as it wakes even if every core is
/// busy. It does not get more CPU time overall. Kernels before 6.12 ignore this.
pub fn wake_promptly() {
    const SLICE_NANOSECONDS: u64 = 100_000;
    // SAFETY: zeroed attributes are valid, and both calls are given their true size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of::<libc::sched_attr>();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0 {
            attributes.sched_runtime = SLICE_NANOSECONDS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

pub(crate) fn current_core() -> i32 {
    // SAFETY: the call takes no argument.
    unsafe { libc::sched_getcpu() }
}

/// Moves this thread to another core that it may use, if there is one, without pinning it there.
pub(crate) fn leave_core() {
    let core = current_core();
    // SAFETY: a zeroed set is valid, `core` is within it, and each call is given its true size.
    unsafe {
        let mut allowed: libc::cpu_set_t = std::mem::zeroed();
        let size = size_of::<libc::cpu_set_t>();
        if (0..libc::CPU_SETSIZE).contains(&core)
            && libc::sched_getaffinity(0, size, &mut allowed) == 0
        {
            let mut others = allowed;
            libc::CPU_CLR(core as usize, &mut others);
            libc::sched_setaffinity(0, size, &others);
            libc::sched_setaffinity(0, size, &allowed);
        }
    }
}
