//! A Hugging Face hub on loopback that serves one folder as one repository, at the revisions
//! `main` and `refs/pr/1`.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use serde_json::json;
use sha2::{Digest, Sha256};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What goes wrong with one request for a weights file.
#[derive(Clone)]
pub enum Fault {
    /// Closes the connection after this many bytes of the body.
    CutAfter(usize),
    /// Sends this many bytes of the body, then waits for the client to leave.
    StallAfter(usize),
    /// Changes the last byte.
    Corrupt,
    /// Sends the whole file, whatever was asked for.
    IgnoreRange,
    Status(u16),
    /// Answers 429 with this header line, such as `retry-after: 1`.
    Throttle(&'static str),
    /// Redirects to the same path at another endpoint.
    RedirectTo(String),
}

/// Stops when dropped.
pub struct MockHub {
    address: SocketAddr,
    shared: Arc<Shared>,
}

struct Shared {
    repository: String,
    folder: PathBuf,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    requests: Vec<String>,
    faults: VecDeque<Fault>,
    required_token: Option<String>,
    bare_listing: bool,
    /// Listed in place of the size of each weights file.
    claimed_size: Option<u64>,
    stopped: bool,
}

impl MockHub {
    pub fn serve(repository: &str, folder: &Path) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("binding a loopback port");
        let shared = Arc::new(Shared {
            repository: repository.into(),
            folder: folder.into(),
            state: Mutex::default(),
        });
        let hub = Self {
            address: listener.local_addr().expect("a bound address"),
            shared: shared.clone(),
        };
        thread::spawn(move || {
            for stream in listener
                .incoming()
                .flatten()
                .take_while(|_| !shared.state().stopped)
            {
                let shared = shared.clone();
                thread::spawn(move || shared.answer(&stream));
            }
        });
        hub
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}", self.address)
    }

    /// One line for each request so far: `METHOD PATH`, then ` from=OFFSET` and ` token=TOKEN` if
    /// they were sent.
    pub fn requests(&self) -> Vec<String> {
        self.shared.state().requests.clone()
    }

    /// As on the real hub, a gated repository can be listed but not downloaded.
    pub fn gate(&self, token: &str) {
        self.shared.state().required_token = Some(token.into());
    }

    /// Like some mirrors, lists only names, and gives sizes and checksums in answer to HEAD.
    pub fn list_only_names(&self) {
        self.shared.state().bare_listing = true;
    }

    /// Lists each weights file as this large.
    pub fn claim_size(&self, bytes: u64) {
        self.shared.state().claimed_size = Some(bytes);
    }

    /// Each fault spoils one of the next requests for weights.
    pub fn inject(&self, faults: impl IntoIterator<Item = Fault>) {
        self.shared.state().faults.extend(faults);
    }
}

impl Drop for MockHub {
    fn drop(&mut self) {
        self.shared.state().stopped = true;
        // Wakes the listener, so that it sees the flag.
        let _ = TcpStream::connect(self.address);
    }
}

struct Request {
    method: String,
    path: String,
    from: Option<usize>,
    token: Option<String>,
}

impl Request {
    fn read(stream: &TcpStream) -> Option<Self> {
        let lines: Vec<_> = BufReader::new(stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let value = |prefix| lines.iter().find_map(|line| line.strip_prefix(prefix));
        let mut words = lines.first()?.split([' ', '?']);
        Some(Self {
            method: words.next()?.into(),
            path: words.next()?.into(),
            from: value("range: bytes=").and_then(|range| range.trim_end_matches('-').parse().ok()),
            token: value("authorization: Bearer ").map(str::to_owned),
        })
    }

    fn summary(&self) -> String {
        let from = self
            .from
            .map(|from| format!(" from={from}"))
            .unwrap_or_default();
        let token = self
            .token
            .as_ref()
            .map(|token| format!(" token={token}"))
            .unwrap_or_default();
        format!("{} {}{from}{token}", self.method, self.path)
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("the mock hub has not panicked")
    }

    fn answer(&self, stream: &TcpStream) -> io::Result<()> {
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        let Some(request) = Request::read(stream) else {
            return Ok(());
        };
        self.state().requests.push(request.summary());
        let revisions = format!("/api/models/{}/revision/", self.repository);
        if let Some(revision) = request.path.strip_prefix(&revisions) {
            if !["main", "refs%2Fpr%2F1", COMMIT].contains(&revision) {
                return refuse(stream, 404, "Invalid rev id");
            }
            let listing = self.listing()?;
            return send(stream, 200, "", listing.len(), listing.as_bytes());
        }
        let Some(name) = request
            .path
            .strip_prefix(&format!("/{}/resolve/{COMMIT}/", self.repository))
        else {
            return refuse(stream, 404, "Repository not found");
        };
        if self
            .state()
            .required_token
            .as_ref()
            .is_some_and(|token| Some(token) != request.token.as_ref())
        {
            return refuse(
                stream,
                if request.token.is_some() { 403 } else { 401 },
                "Access to this model is restricted",
            );
        }
        match fs::read(self.folder.join(name)) {
            Ok(bytes) if request.method == "HEAD" => {
                let headers = format!(
                    "x-repo-commit: {COMMIT}\r\netag: \"{}\"\r\n",
                    sha256(&bytes)
                );
                send(stream, 200, &headers, bytes.len(), &[])
            }
            Ok(bytes) => {
                let fault = if is_weights(name) {
                    self.state().faults.pop_front()
                } else {
                    None
                };
                send_file(stream, &request, bytes, fault)
            }
            Err(_) => refuse(stream, 404, "Entry not found"),
        }
    }

    fn listing(&self) -> io::Result<String> {
        let mut files = Vec::new();
        for path in files_below(&self.folder)? {
            let name = path.strip_prefix(&self.folder).expect("it is below");
            let name = name.to_string_lossy();
            let bytes = fs::read(&path)?;
            let claimed = self.state().claimed_size.filter(|_| is_weights(&name));
            let size = claimed.unwrap_or(bytes.len() as u64);
            let lfs = is_weights(&name).then(|| json!({"sha256": sha256(&bytes)}));
            files.push(match self.state().bare_listing {
                true => json!({"rfilename": name}),
                false => json!({"rfilename": name, "size": size, "lfs": lfs}),
            });
        }
        Ok(json!({"sha": COMMIT, "siblings": files}).to_string())
    }
}

fn files_below(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in folder.read_dir()? {
        match entry?.path() {
            path if path.is_dir() => files.extend(files_below(&path)?),
            path => files.push(path),
        }
    }
    Ok(files)
}

fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes)
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

fn send_file(
    mut stream: &TcpStream,
    request: &Request,
    mut bytes: Vec<u8>,
    fault: Option<Fault>,
) -> io::Result<()> {
    let size = bytes.len();
    let mut from = request.from;
    let mut limit = bytes.len();
    match &fault {
        Some(Fault::Status(status)) => return refuse(stream, *status, "Injected fault"),
        Some(Fault::Throttle(header)) => {
            return send(stream, 429, &format!("{header}\r\n"), 0, &[]);
        }
        Some(Fault::RedirectTo(endpoint)) => {
            return send(
                stream,
                302,
                &format!("location: {endpoint}{}\r\n", request.path),
                0,
                &[],
            );
        }
        Some(Fault::CutAfter(len) | Fault::StallAfter(len)) => limit = *len,
        Some(Fault::Corrupt) => bytes[size - 1] ^= 1,
        Some(Fault::IgnoreRange) => from = None,
        None => {}
    }
    let (status, headers) = match from {
        Some(from) if from >= size => return refuse(stream, 416, "Range not satisfiable"),
        Some(from) => (
            206,
            format!("content-range: bytes {from}-{}/{size}\r\n", size - 1),
        ),
        None => (200, String::new()),
    };
    let body = &bytes[from.unwrap_or(0)..];
    send(
        stream,
        status,
        &headers,
        body.len(),
        &body[..limit.min(body.len())],
    )?;
    if let Some(Fault::StallAfter(_)) = fault {
        io::copy(&mut stream, &mut io::sink())?;
    }
    Ok(())
}

fn refuse(stream: &TcpStream, status: u16, message: &str) -> io::Result<()> {
    send(
        stream,
        status,
        &format!("x-error-message: {message}\r\n"),
        0,
        &[],
    )
}

fn send(
    mut stream: &TcpStream,
    status: u16,
    headers: &str,
    announced_len: usize,
    body: &[u8],
) -> io::Result<()> {
    let head = format!(
        "HTTP/1.1 {status} Mock\r\nconnection: close\r\ncontent-length: {announced_len}\r\n{headers}\r\n"
    );
    stream.write_all(&[head.as_bytes(), body].concat())
}
