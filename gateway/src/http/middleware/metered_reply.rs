//! Counts a reply against its connection's account until it has been sent.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use axum::body::{Body, Bytes, HttpBody};
use hyper::body::{Frame, SizeHint};

use crate::memory::account::Account;
use crate::memory::charge::Charge;
use crate::memory::ledger::{Purpose, Wait};

/// hyper copies what it is given to a buffer that never shrinks, so it gets no more at once.
const SLICE_BYTES: usize = 64 << 10;

pub struct MeteredReply {
    body: Body,
    account: Account,
    unsent: Bytes,
    unsent_memory: Charge,
}

impl MeteredReply {
    pub fn new(body: Body, account: Account) -> Self {
        Self {
            body,
            unsent: Bytes::new(),
            unsent_memory: Charge::new(&account, Purpose::Work),
            account,
        }
    }
}

impl HttpBody for MeteredReply {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let reply = &mut *self;
        if reply.unsent.is_empty() {
            reply.unsent = Bytes::new();
            reply.unsent_memory.shrink_to(0);
            let frame = ready!(Pin::new(&mut reply.body).poll_frame(cx)).transpose()?;
            match frame.as_ref().and_then(Frame::data_ref) {
                Some(data) if data.len() > SLICE_BYTES => reply.unsent = data.clone(),
                _ => return Poll::Ready(frame.map(Ok)),
            }
            reply.unsent_memory.record_at_least(reply.unsent.len());
        }
        let slice = reply.unsent.split_to(reply.unsent.len().min(SLICE_BYTES));
        Poll::Ready(Some(Ok(Frame::data(slice))))
    }

    fn is_end_stream(&self) -> bool {
        self.unsent.is_empty() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let exact = self.body.size_hint().exact();
        exact.map_or_else(SizeHint::new, |len| {
            SizeHint::with_exact(len + self.unsent.len() as u64)
        })
    }
}

impl Drop for MeteredReply {
    fn drop(&mut self) {
        self.account.expect(Some(Wait::Request));
    }
}
