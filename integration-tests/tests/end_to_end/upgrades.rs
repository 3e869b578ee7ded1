//! Tests `jitllm-cli upgrade`, and socket activation. `scripts/upgrade-trial` is the longer trial.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::sync::Arc;
use std::thread;

use crate::harness::*;

/// Puts a program at the server's path by a rename, as a package manager does.
fn install(sandbox: &Sandbox, program: impl AsRef<Path>) {
    symlink(program, sandbox.path("next")).unwrap();
    fs::rename(sandbox.path("next"), sandbox.path("jitllmd")).unwrap();
}

fn serve(sandbox: &Sandbox, flags: &str) -> Server {
    install(sandbox, programs_folder().join("jitllmd"));
    let program = sandbox.path("jitllmd").display().to_string();
    let line = format!("{program} serve -addr 127.0.0.1:0 -models models -threads 1 {flags}");
    Server::of(sandbox, sandbox.run(&line))
}

/// Returns the new gateway's process id.
#[track_caller]
fn upgrade(server: &Server) -> i32 {
    number(&server.cli("upgrade -json").json()["pid"]) as i32
}

fn wait_for_exit(pids: &[i32]) {
    let is_any_running = || pids.iter().any(|pid| is_running(*pid));
    wait_for(is_any_running, |is_running| !is_running);
}

/// Streams replies, one after another, for as long as `work` takes.
fn under_load(server: &Server, work: impl FnOnce()) {
    let running = Arc::new(());
    let clients = [(); 2].map(|()| {
        let running = Arc::downgrade(&running);
        let address = server.address.clone();
        let body = streamed(&greedy("The", 20)).to_string();
        thread::spawn(move || {
            let ask = || Call::send(&address, "POST /v1/completions", &[], body.as_bytes());
            while ask().reply().chunks().len() > 1 && running.strong_count() > 0 {}
            assert_eq!(running.strong_count(), 0, "a reply was empty");
        })
    });
    work();
    drop(running);
    for client in clients {
        client.join().unwrap();
    }
}

#[test]
fn upgrades_under_load_keep_requests_weights_models_and_marks() {
    let sandbox = Sandbox::with(&tiny());
    fs::copy(sandbox.path("models/tiny.jlm"), sandbox.path("extra.jlm")).unwrap();
    fs::copy(sandbox.path("extra.jlm"), sandbox.path("models/off.jlm")).unwrap();
    fs::write(sandbox.path("server.toml"), "").unwrap();
    let server = serve(&sandbox, "-config server.toml");
    server.cli("models -load extra.jlm -revision mine").ok();
    server.cli("models -disable off").ok();
    server.generate(&greedy("The", 2));
    let pager = server.pager_pid();
    let read_bytes = server.stats()["read_bytes"].take();

    fs::write(sandbox.path("server.toml"), "revision = 'two'").unwrap();
    let mut gateways = Vec::new();
    under_load(&server, || {
        gateways.extend([(); 3].map(|()| upgrade(&server)))
    });
    wait_for_exit(&gateways[..2]);
    assert_eq!(server.pager_pid(), pager);
    assert_eq!(server.stats_of("extra")["read_bytes"], read_bytes);
    let revision = |id| server.generate(&to(id, &greedy("The", 2)))["jitllm"]["revision"].take();
    assert_eq!(["tiny", "extra"].map(revision), ["two", "mine"]);
    let disabled = server.post(&to("off", &greedy("The", 2)));
    disabled.error(400, &["disabled"]);

    // The first process still takes the signals, and still looks after the pager.
    fs::write(sandbox.path("server.toml"), "revision = 'three'").unwrap();
    signal(server.process.pid(), Signal::SIGHUP);
    wait_for(|| revision("tiny"), |revision| revision == "three");
    signal(pager, Signal::SIGKILL);
    server.process.wait_for_log("lost its pager");
    server.generate(&greedy("The", 2));
    let worker = number(&server.stats_of("tiny")["worker_pid"]) as i32;
    let processes = [gateways[2], worker, server.pager_pid()];
    signal(server.process.pid(), Signal::SIGKILL);
    wait_for_exit(&processes);
}

#[test]
fn what_the_old_server_has_accepted_outlasts_two_upgrades_and_the_drain() {
    let server = serve(&Sandbox::with(&tiny()), "-load tiny -drain 1ms");
    let old_worker = server.worker_pid();
    let frozen = Frozen::new(old_worker);
    let stream = server.send_until("stream", &streamed(&greedy("The", 50)), "queued");
    let connect = |start: &str| {
        let mut socket = TcpStream::connect(&server.address).unwrap();
        socket.write_all(start.as_bytes()).unwrap();
        socket
    };
    let mut idle = connect("GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n");
    let mut seen = Vec::new();
    while !seen.ends_with(b"\r\nok") {
        let mut byte = [0];
        idle.read_exact(&mut byte).unwrap();
        seen.extend(byte);
    }
    let body = greedy("The", 2).to_string();
    let head = format!(
        "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\
         Content-Length: {}\r\n\r\n",
        body.len()
    );
    let uploading = connect(&head);
    let silent = connect("");

    assert_contains(&server.cli("upgrade").ok(), &["upgraded", "with tiny"]);
    let gateway = upgrade(&server);
    let finish = |mut socket: TcpStream, rest: &str| {
        socket.write_all(rest.as_bytes()).unwrap();
        assert_contains(&io::read_to_string(socket).unwrap(), &["200 OK"]);
    };
    // The old worker is frozen, so only a new server can answer these.
    finish(silent, &(head.clone() + &body));
    finish(idle, &(head.clone() + &body));
    drop(frozen);
    let last = stream.reply().chunks().pop().unwrap();
    assert_eq!(last["jitllm"]["worker_restarts"], 0);
    finish(uploading, &body);
    wait_for_exit(&[old_worker]);

    let processes = [gateway, server.worker_pid(), server.pager_pid()];
    server.stop();
    assert_eq!(processes.map(is_running), [false; 3]);
}

#[test]
fn after_an_upgrade_that_fails_the_old_server_goes_on() {
    let sandbox = Sandbox::with(&tiny());
    let configure = |text| fs::write(sandbox.path("server.toml"), text).unwrap();
    configure("");
    let server = serve(&sandbox, "-load tiny -config server.toml");
    let worker = server.worker_pid();
    let by_pid = format!("jitllm-cli upgrade -pid {}", server.process.pid());

    configure("max-queue = 'many'");
    sandbox.run(&by_pid).fails(1, &["server.toml", "max-queue"]);
    configure("host-mem = '1G'");
    sandbox.run(&by_pid).fails(3, &["-host-mem", "restart"]);
    install(&sandbox, "/bin/false");
    let exits = server.cli("upgrade");
    exits.fails(1, &["old server goes on", "exit status: 1"]);
    server.process.wait_for_log("exit status: 1");

    let script = sandbox.path("hangs");
    fs::write(&script, "#!/bin/sh\necho hanging as $$ >&2\nexec sleep 600").unwrap();
    fs::set_permissions(&script, fs::Permissions::from_mode(0o700)).unwrap();
    install(&sandbox, script);
    let hangs = server.cli("upgrade");
    let hung = server.process.wait_for_log("hanging as ").parse().unwrap();
    server.generate(&greedy("The", 2));
    server.cli("upgrade").fails(1, &["another upgrade"]);
    let change = server.cli("models -disable tiny");
    change.fails(1, &["being upgraded"]);
    signal(hung, Signal::SIGKILL);
    hangs.fails(1, &["SIGKILL"]);
    server.cli("upgrade -timeout 300ms").fails(1, &["300ms"]);

    assert_eq!(server.worker_pid(), worker);
    configure("");
    server.cli("reload").ok();
    install(&sandbox, programs_folder().join("jitllmd"));
    // A supervisor learns of the new gateway's death from the process that it started.
    signal(upgrade(&server), Signal::SIGKILL);
    server.process.fails(1, &["the gateway", "SIGKILL"]);
}

#[test]
fn a_budget_with_room_for_one_worker_is_handed_over() {
    let sandbox = Sandbox::with(&deep());
    let weights = sandbox.info("tiny", "weight_bytes");
    let flags =
        format!("-load tiny -maxmem {weights} -max-batch 2 -max-batch-tokens 32 -max-seq 64");
    let roomy = sandbox.serve(&flags).get("/jitllm/v1/stats").ok();
    let scratch = number(&roomy["pager"]["reserved_bytes"]) as u64;
    let budget = weights + scratch * 19 / 10;
    let server = serve(&sandbox, &format!("{flags} -host-mem {budget}"));
    under_load(&server, || _ = upgrade(&server));
    assert_contains(&server.process.stderr(), &["to make room"]);
}

#[test]
fn an_activated_socket_is_kept_across_upgrades_and_restarts() {
    let sandbox = Sandbox::with(&tiny());
    let script = "LISTEN_PID=$$ LISTEN_FDS=1 exec jitllmd serve -models models $* 3<&0 </dev/null";
    fs::write(sandbox.path("activate"), script).unwrap();
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let activate = |flags: &str| {
        let passed = OwnedFd::from(socket.try_clone().unwrap());
        let mut command = sandbox.command(&format!("sh activate -threads 1 {flags}"));
        Process::start(command.stdin(passed))
    };
    activate("-addr 127.0.0.1:1").fails(2, &["ListenStream"]);
    let server = Server::of(&sandbox, activate("-load tiny"));
    assert_eq!(server.address, socket.local_addr().unwrap().to_string());
    upgrade(&server);

    let frozen = Frozen::new(server.worker_pid());
    let held = server.send_until("held", &greedy("The", 2), "queued");
    signal(server.process.pid(), Signal::SIGTERM);
    server.process.wait_for_log("finishing 1 request");
    let waiting = server.send("waiting", &greedy("The", 2));
    drop(frozen);
    held.reply().ok();
    server.process.ok();
    let _next = activate("");
    waiting.reply().ok();
}
