//! Counts a connection's buffers against its account, and tells that when the client is slow.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::memory::account::{Account, Memory};
use crate::memory::charge::Charge;
use crate::memory::ledger::{Purpose, Wait};

/// For its first buffers and a request's own state.
const CONNECTION_BYTES: usize = 32 << 10;
/// For its task, which lingers after the socket has been served.
const TASK_BYTES: usize = 24 << 10;
/// hyper's buffers grow to about this, and keep their size while the connection lasts.
const MAX_BUFFER_BYTES: usize = 256 << 10;

/// It has an account of its own, since an eviction does not free it at once.
pub fn charge_for_task(memory: &Memory) -> Charge {
    let mut charge = Charge::new(&memory.open_account(), Purpose::Work);
    charge.record_at_least(TASK_BYTES);
    charge
}

pub struct MeteredSocket<S> {
    socket: S,
    account: Account,
    buffers: Charge,
    read_since_write: usize,
    read_buffer_bytes: usize,
    write_buffer_bytes: usize,
}

impl<S> MeteredSocket<S> {
    pub fn new(socket: S, account: &Account) -> Self {
        account.expect(Some(Wait::Request));
        let mut metered = Self {
            socket,
            account: account.clone(),
            buffers: Charge::new(account, Purpose::Work),
            read_since_write: 0,
            read_buffer_bytes: 0,
            write_buffer_bytes: 0,
        };
        metered.count_buffers();
        metered
    }

    fn count_buffers(&mut self) {
        let buffers = [self.read_buffer_bytes, self.write_buffer_bytes];
        let [read, write] = buffers.map(|bytes| bytes.min(MAX_BUFFER_BYTES));
        self.buffers
            .record_at_least(CONNECTION_BYTES + read + write);
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for MeteredSocket<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        let len = buffer.filled().len() - before;
        self.read_since_write = self.read_since_write.saturating_add(len);
        // The buffer grows by doubling, and the allocator keeps the smaller ones for a while.
        let bytes = self.read_since_write.saturating_mul(2);
        self.read_buffer_bytes = self.read_buffer_bytes.max(bytes);
        self.count_buffers();
        self.account.note_traffic(len);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for MeteredSocket<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.read_since_write = 0;
        self.write_buffer_bytes = self.write_buffer_bytes.max(bytes.len());
        self.count_buffers();
        let result = Pin::new(&mut self.socket).poll_write(cx, bytes);
        self.account.note_full_socket(result.is_pending());
        result
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
