//! Passes a prefill worker's parcels on to the decode worker, and ends the hand-over.

use std::time::{Duration, Instant};

use jitllm_proto::worker::command::Kind;
use jitllm_proto::worker::{Parcel, Submit, submit};

use super::in_flight::{HandOver, InFlight};
use super::workers::WorkerId;
use super::{Queue, RequestKey};
use crate::model::events::{Event, HandedOver};

impl Queue {
    /// The request must have its decode worker, which has been sent none of it yet.
    pub(super) fn begin_hand_over(&mut self, key: RequestKey, worker: WorkerId, from: usize) {
        self.last_id += 1;
        let sequence = self.last_id;
        let Some(request) = self.requests.get_mut(&key) else {
            return;
        };
        let Some(submit) = request.prompt_submit(0) else {
            return;
        };
        request.hand_over = Some(HandOver {
            worker,
            sequence,
            computed_at: None,
            sent_tokens: from,
        });
        self.sequences.insert(sequence, (key, 0));
        let decode = request.worker;
        let export = Submit {
            sequence,
            hand_over: Some(submit::HandOver::ExportsFrom(from as u32)),
            ..submit
        };
        self.send(Some(worker), [Kind::Submit(export)]);
        let opening = Parcel {
            hand_over: sequence,
            ..Parcel::default()
        };
        self.send(decode, [Kind::Parcel(opening)]);
    }

    pub(super) fn pass_on(&mut self, key: RequestKey, parcel: Parcel, now: Instant) {
        let Some(request) = self.requests.get_mut(&key) else {
            return;
        };
        if let Some(hand_over) = &mut request.hand_over {
            hand_over.sent_tokens = hand_over.sent_tokens.max(parcel.end as usize);
            if parcel.is_last {
                let writing = Duration::try_from_secs_f64(parcel.seconds).unwrap_or_default();
                hand_over.computed_at = now.checked_sub(writing);
            }
        }
        let decode = request.worker;
        self.send(decode, [Kind::Parcel(parcel)]);
    }

    /// The decode worker has taken all that it can for the first choice, and has so many `tokens`.
    pub(super) fn note_received(&mut self, key: RequestKey, tokens: usize, now: Instant) {
        if let Some(request) = self.requests.get(&key)
            && let Some(hand_over) = &request.hand_over
        {
            let time = hand_over.computed_at.map(|at| now - at);
            self.announce_hand_over(request, tokens, time.unwrap_or_default());
            if let Some(decode) = request.worker.and_then(|id| self.workers.get_mut(&id)) {
                decode.prefixes.add(&request.prefixes);
            }
        }
        self.end_hand_over(key);
    }

    /// The prefill worker has failed, so no more will come.
    pub(super) fn cut_hand_over(&mut self, key: RequestKey) {
        if let Some(request) = self.requests.get(&key)
            && let Some(hand_over) = &request.hand_over
        {
            self.announce_hand_over(request, hand_over.sent_tokens, Duration::ZERO);
        }
        self.end_hand_over(key);
    }

    fn announce_hand_over(&self, request: &InFlight, tokens: usize, time: Duration) {
        let sender = request.prefill_worker();
        if let Some(view) = sender.and_then(|id| self.workers.get(&id)) {
            request.send(Event::HandedOver(HandedOver {
                prefill_worker: view.name.clone(),
                time,
                missing_tokens: request.prompt_tokens.saturating_sub(tokens + 1),
            }));
        }
    }

    /// Frees its parcels. The decode worker computes whatever it lacks.
    pub(super) fn end_hand_over(&mut self, key: RequestKey) {
        let Some(request) = self.requests.get_mut(&key) else {
            return;
        };
        let Some(hand_over) = request.hand_over.take() else {
            return;
        };
        self.sequences.remove(&hand_over.sequence);
        for worker in [request.worker, Some(hand_over.worker)] {
            self.send(worker, [Kind::Cancel(hand_over.sequence)]);
        }
        self.needs_dispatch = true;
    }
}
