//! Shares the places of `-max-queue` between API keys, by their weights.
//!
//! Any key may fill a queue that has room. In a full one, a key that is within its share takes the
//! place of a request that has not started, from a key that is over its own.

use std::collections::BTreeMap;

use jitllm_journal::Outcome;

use super::in_flight::InFlight;
use super::{Queue, RequestKey};
use crate::error::{ApiError, ErrorCode};

/// A reply that has begun cannot be refused, so the queue may hold up to this many times its limit
/// until such replies end. The last of those is only for keys that stay within their share.
const MOST_OVERFILL: usize = 3;

#[derive(Clone, Copy, Default)]
struct Holding {
    weight: f64,
    places: usize,
    share: usize,
}

impl Holding {
    fn is_over(&self) -> bool {
        self.places > self.share
    }
}

impl Queue {
    /// A request that is larger than the queue takes all of it, and one that has ended still takes a
    /// place until its client has read it.
    fn places_of(&self, request: &InFlight) -> usize {
        request.open_sequences.clamp(1, self.limits.places)
    }

    pub(super) fn make_room_for(&mut self, newcomer: &InFlight) -> Result<(), ApiError> {
        let limit = self.limits.places;
        let wanted = self.places_of(newcomer);
        let mut held: usize = self.requests.values().map(|one| self.places_of(one)).sum();
        // One that needs every place would otherwise never get past a trickle of small ones.
        if held + wanted <= limit || wanted == limit && held < limit / 4 {
            return Ok(());
        }
        let mut holdings = self.holdings_with(newcomer);
        let own = holdings[&newcomer.arrival.owner()];
        let is_entitled = own.places == 0 || own.places + wanted <= own.share;
        let is_crowded_out = holdings.values().any(Holding::is_over);
        let overfill = MOST_OVERFILL - usize::from(wanted > own.share);
        if !is_entitled || !is_crowded_out || held + wanted > overfill * limit {
            return Err(self.queue_full(held, wanted));
        }
        let mut refusal = None;
        while held + wanted.min(own.share) > limit
            && let Some(key) = self.next_to_displace(&holdings)
        {
            let request = &self.requests[&key];
            let places = self.places_of(request);
            held -= places;
            holdings
                .entry(request.arrival.owner())
                .and_modify(|holding| holding.places -= places);
            let refusal = refusal.get_or_insert_with(|| self.over_share());
            self.fail(key, Outcome::Refused, refusal.clone());
        }
        Ok(())
    }

    fn holdings_with(&self, newcomer: &InFlight) -> BTreeMap<u64, Holding> {
        let mut holdings = BTreeMap::<_, Holding>::new();
        let held = self.requests.values().map(|one| (one, self.places_of(one)));
        for (request, places) in held.chain([(newcomer, 0)]) {
            let holding = holdings.entry(request.arrival.owner()).or_default();
            holding.weight = request.arrival.weight();
            holding.places += places;
        }
        let weights: f64 = holdings.values().map(|holding| holding.weight).sum();
        for holding in holdings.values_mut() {
            holding.share = (self.limits.places as f64 * holding.weight / weights).ceil() as usize;
        }
        holdings
    }

    /// Of the key that is furthest over its share, the request that would have started last.
    fn next_to_displace(&self, holdings: &BTreeMap<u64, Holding>) -> Option<RequestKey> {
        let waiting = self.requests.iter().filter(|(_, one)| !one.has_started());
        let candidates = waiting.filter_map(|(key, request)| {
            let holding = holdings[&request.arrival.owner()];
            let excess = holding.places.saturating_sub(holding.share);
            (excess > 0).then_some((excess, request.priority, *key))
        });
        candidates.max().map(|(.., key)| key)
    }

    fn queue_full(&self, held: usize, wanted: usize) -> ApiError {
        let id = &self.model_id;
        let limit = self.limits.places;
        self.refusal(match wanted {
            1 if held == self.len() => format!("{id} already holds {held} requests"),
            _ => format!(
                "{id} already holds {held} of {limit} choices and prompts, and this request needs \
                 room for {wanted}"
            ),
        })
    }

    fn over_share(&self) -> ApiError {
        let id = &self.model_id;
        self.refusal(format!(
            "the queue of {id} is full, and this key holds more than its share of it"
        ))
    }

    fn refusal(&self, why: String) -> ApiError {
        let seconds = self.seconds_of_work_ahead();
        let message = format!("{why}; retry in {seconds} s, or raise -max-queue");
        ApiError::new(ErrorCode::QueueFull, message).retry_after(seconds)
    }
}
