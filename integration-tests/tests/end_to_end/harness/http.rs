//! A bare HTTP/1.1 client. Unlike a library's, it reads only when asked, and leaves when dropped.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use super::{DEADLINE, assert_contains, string};

/// A request that has been sent.
pub struct Call(TcpStream);

impl Call {
    /// `route` is like `GET /health`.
    pub fn send(address: &str, route: &str, headers: &[&str], body: &[u8]) -> Self {
        let mut head = format!("{route} HTTP/1.1\r\nContent-Length: {}\r\n", body.len());
        head.extend(
            headers
                .iter()
                .all(|header| !header.starts_with("Host:"))
                .then(|| format!("Host: {address}\r\n")),
        );
        head.extend(headers.iter().flat_map(|header| [header, "\r\n"]));
        Self::raw(address, &[head.as_bytes(), b"\r\n", body].concat())
    }

    pub fn raw(address: &str, bytes: &[u8]) -> Self {
        let mut socket = TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        socket.write_all(bytes).unwrap();
        Self(socket)
    }

    /// All that comes until the server closes the connection.
    pub fn rest(mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.0.read_to_end(&mut bytes).unwrap();
        bytes
    }

    /// Waits for the reply's headers.
    pub fn reply(self) -> Reply {
        let mut socket = BufReader::new(self.0);
        let head: Vec<_> = (&mut socket)
            .lines()
            .map(Result::unwrap)
            .take_while(|l| !l.is_empty())
            .collect();
        let status = head
            .first()
            .expect("a reply")
            .split(' ')
            .nth(1)
            .unwrap()
            .parse()
            .unwrap();
        Reply {
            status,
            head,
            socket,
            comments: 0,
            unread: Vec::new(),
        }
    }
}

pub struct Reply {
    pub status: u16,
    /// In the stream so far.
    pub comments: usize,
    head: Vec<String>,
    socket: BufReader<TcpStream>,
    unread: Vec<u8>,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.iter().filter_map(|line| line.split_once(": "));
        headers
            .find(|(found, _)| found.eq_ignore_ascii_case(name))
            .map(|(_, value)| value)
    }

    fn read(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.socket.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn text(mut self) -> String {
        let len = self
            .header("content-length")
            .expect("a reply that is not streamed")
            .parse()
            .unwrap();
        String::from_utf8(self.read(len)).unwrap()
    }

    #[track_caller]
    fn json(self, status: u16) -> Value {
        assert_eq!(
            self.header("content-type"),
            Some("application/json"),
            "{:?}",
            self.head
        );
        let found = self.status;
        let text = self.text();
        assert_eq!(found, status, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    #[track_caller]
    pub fn ok(self) -> Value {
        self.json(200)
    }

    /// Expects an error of the standard shape whose message holds all of `parts`, and returns it.
    #[track_caller]
    pub fn error(self, status: u16, parts: &[&str]) -> Value {
        let error = self.json(status)["error"].take();
        assert!(
            error["type"].is_string() && error["code"].is_string() && error.get("param").is_some()
        );
        assert_contains(string(&error["message"]), parts);
        error
    }

    /// The next server-sent event, or `None` at the end of the body. `[DONE]` is given as a string.
    pub fn event(&mut self) -> Option<Value> {
        assert_eq!(
            self.header("content-type"),
            Some("text/event-stream"),
            "{:?}",
            self.head
        );
        loop {
            if let Some(end) = self.unread.windows(2).position(|pair| pair == b"\n\n") {
                let event = String::from_utf8(self.unread.drain(..end + 2).collect()).unwrap();
                if event.starts_with(':') {
                    self.comments += 1;
                    continue;
                }
                let line = event.trim_end().lines().last().unwrap();
                let data = line.strip_prefix("data: ").unwrap();
                return Some(if data == "[DONE]" {
                    data.into()
                } else {
                    serde_json::from_str(data).unwrap()
                });
            }
            let mut size = String::new();
            self.socket.read_line(&mut size).unwrap();
            let size =
                usize::from_str_radix(size.trim_end(), 16).expect("a stream that ends properly");
            let chunk = self.read(size + 2);
            if size == 0 {
                return None;
            }
            self.unread.extend(&chunk[..size]);
        }
    }

    pub fn events(mut self) -> Vec<Value> {
        std::iter::from_fn(|| self.event()).collect()
    }

    /// The chunks of a stream that must end well.
    #[track_caller]
    pub fn chunks(self) -> Vec<Value> {
        let mut events = self.events();
        assert_eq!(events.pop(), Some("[DONE]".into()));
        events
    }
}
