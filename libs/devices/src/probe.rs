//! Runs this program's `probe` verb, so that a driver can neither crash nor swell the caller.

use std::io::{self, Read};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::Duration;

use serde::de::DeserializeOwned;

pub fn probe<T: DeserializeOwned>(flags: &[&str], deadline: Duration) -> io::Result<T> {
    let mut command = jitllm_sys::process::tied_child();
    command.arg("probe").args(flags);
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let mut stdout = child.stdout.take();
    let (sender, output) = mpsc::sync_channel(1);
    std::thread::Builder::new().spawn(move || {
        let mut text = String::new();
        let _ = sender.send(
            stdout
                .as_mut()
                .map(|stdout| stdout.read_to_string(&mut text))
                .map(|_| text),
        );
    })?;
    let Ok(text) = output.recv_timeout(deadline) else {
        // A process that is stuck in a driver may not end even now, so it is not waited for.
        let _ = child.kill();
        return Err(io::Error::other(format!(
            "it did not answer in {deadline:?}"
        )));
    };
    let status = child.wait()?;
    // Drivers may print too.
    let found = text
        .unwrap_or_default()
        .lines()
        .rev()
        .find_map(|line| serde_json::from_str(line).ok());
    found.ok_or_else(|| io::Error::other(format!("its probe ended with {status}")))
}
