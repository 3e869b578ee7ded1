//! Carries messages both ways, within a process or as lines of JSON on a socket.

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// Sending never waits, so a frozen peer holds up nobody.
pub struct Link<Sent, Received> {
    pub sender: UnboundedSender<Sent>,
    pub receiver: UnboundedReceiver<Received>,
}

pub fn line(message: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}

impl<Sent, Received> Link<Sent, Received> {
    pub fn pair() -> (Self, Link<Received, Sent>) {
        let (sender, their_receiver) = unbounded_channel();
        let (their_sender, receiver) = unbounded_channel();
        let theirs = Link {
            sender: their_sender,
            receiver: their_receiver,
        };
        (Self { sender, receiver }, theirs)
    }

    /// A peer that has gone shows when receiving.
    pub fn send(&self, message: Sent) {
        let _ = self.sender.send(message);
    }
}

impl<Sent, Received> Link<Sent, Received>
where
    Sent: Serialize + Send + 'static,
    Received: DeserializeOwned + Send + 'static,
{
    pub fn over(socket: UnixStream) -> Self {
        let (ours, mut theirs) = Self::pair();
        let (reading, mut writing) = socket.into_split();
        tokio::spawn(async move {
            while let Some(message) = theirs.receiver.recv().await {
                let line = line(&message);
                let _ = writing.write_all(&line).await;
            }
        });
        tokio::spawn(async move {
            let mut lines = BufReader::new(reading).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                // The peer may be of a later release, with messages that this one does not know.
                if let Ok(message) = serde_json::from_str(&line) {
                    let _ = theirs.sender.send(message);
                }
            }
        });
        ours
    }
}
