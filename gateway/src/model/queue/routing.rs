//! Chooses a request's worker: the one that has the most of its prompt, unless waiting there costs
//! more than computing that again. Costs are counted in prompt tokens.

use jitllm_devices::Role;

use super::Queue;
use super::in_flight::{InFlight, Stage};
use super::prefix_index::prefixes_of;
use super::workers::{WorkerId, WorkerView};
use crate::model::events::Job;

/// A prefix that is computed again delays its own request, and the others on that worker.
const RECOMPUTING_COST: usize = 2;
/// Streams share their reads of the weights, so this many of their tokens cost as one of a prompt.
const DECODES_PER_TOKEN: f64 = 4.0;
/// Fewer uncached tokens than this disturb a decode worker less than they would wait elsewhere.
const SHORT_PROMPT: usize = 128;
/// A prefill worker that must compute this many times as much as the decode worker is passed by.
const MOST_DETOUR: usize = 4;
/// A dead worker's successor is waited for, if computing a request again would take this long.
const SUCCESSOR_SECONDS: f64 = 0.5;

pub(super) struct Route {
    pub worker: WorkerId,
    /// The worker that computes the prompt, and the tokens that it need not hand over.
    pub prefill: Option<(WorkerId, usize)>,
}

#[derive(Clone, Copy)]
struct Offer {
    worker: WorkerId,
    cached: usize,
    cost: usize,
}

impl InFlight {
    /// Those of its first prompt, followed by these tokens.
    pub(super) fn prefixes_with(&self, reply: &[u32]) -> Vec<u64> {
        let of_job = |job: &Job| {
            let tokens = job.prompts.first()?.tokens.iter().chain(reply);
            Some(prefixes_of(self.arrival.owner(), &job.submit.tiles, tokens))
        };
        self.job.as_ref().and_then(of_job).unwrap_or_default()
    }

    /// Only text that is generated from one prompt can go on from another worker's state.
    fn can_be_handed_over(&self) -> bool {
        self.job.as_ref().is_some_and(|job| {
            job.prompts.len() == 1 && job.generates_text && !job.submit.score_prompt
        })
    }
}

impl Queue {
    /// `None` while it has to wait for a worker.
    pub(super) fn route(&self, request: &InFlight) -> Option<Route> {
        let direct = |worker| Route {
            worker,
            prefill: None,
        };
        if let Some(id) = request.worker
            && let Some(view) = self.workers.get(&id)
            && (view.is_ready || view.awaits_successor)
        {
            return view.is_ready.then_some(direct(id));
        }
        if self.workers.len() == 1 {
            let (id, view) = self.workers.first_key_value()?;
            return view.takes_requests().then_some(direct(*id));
        }
        let decode = self.best_offer(request, |view| view.role != Role::Prefill);
        let prefill = self.best_offer(request, |view| view.role == Role::Prefill);
        let (Some(decode), Some(prefill)) = (decode, prefill) else {
            return decode.or(prefill).map(|offer| direct(offer.worker));
        };
        let [uncached, detour] =
            [decode, prefill].map(|offer| request.prompt_tokens - offer.cached);
        let is_suspect = request.crashes.should_run_alone();
        Some(
            if uncached < SHORT_PROMPT || detour > MOST_DETOUR * uncached || is_suspect {
                direct(decode.worker)
            } else if request.can_be_handed_over() {
                Route {
                    worker: decode.worker,
                    prefill: Some((prefill.worker, decode.cached)),
                }
            } else {
                direct(prefill.worker)
            },
        )
    }

    /// Of equal offers, that of the worker which has gone longest without a request.
    fn best_offer(
        &self,
        request: &InFlight,
        is_wanted: impl Fn(&WorkerView) -> bool,
    ) -> Option<Offer> {
        let open = self
            .workers
            .iter()
            .filter(|(_, view)| view.takes_requests() && is_wanted(view));
        open.map(|(id, view)| (self.offer(*id, request), view.last_routed))
            .min_by_key(|(offer, last_routed)| (offer.cost, *last_routed))
            .map(|(offer, _)| offer)
    }

    fn offer(&self, worker: WorkerId, request: &InFlight) -> Offer {
        let cached = self.workers[&worker]
            .prefixes
            .cached_tokens(&request.prefixes);
        let own_steps = self.expected_steps_left(request);
        let mut backlog = 0.0;
        for other in self
            .requests
            .values()
            .filter(|other| !std::ptr::eq(*other, request))
        {
            if other.prefill_worker() == Some(worker) {
                backlog += other.uncomputed_tokens() as f64;
            }
            if other.worker == Some(worker) && !other.waits_for_reader() {
                let steps = self.expected_steps_left(other).min(own_steps);
                backlog += steps * other.open_sequences as f64 / DECODES_PER_TOKEN;
            }
        }
        Offer {
            worker,
            cached,
            cost: backlog.ceil() as usize + RECOMPUTING_COST * (request.prompt_tokens - cached),
        }
    }

    /// Notes that the worker is about to have the request's prompt.
    pub(super) fn note_route(&mut self, key: u64, worker: WorkerId) {
        if let Some(request) = self.requests.get_mut(&key)
            && let Some(view) = self.workers.get_mut(&worker)
        {
            request.cached_tokens = view.prefixes.cached_tokens(&request.prefixes);
            view.prefixes.add(&request.prefixes);
            view.last_routed = key;
        }
    }

    /// Whether a request of a dead worker is better off waiting for the successor.
    pub(super) fn is_worth_waiting(
        request: &InFlight,
        view: &WorkerView,
        token_seconds: f64,
    ) -> bool {
        let tokens = request.prefilled_tokens + request.generated_tokens;
        view.awaits_successor && tokens as f64 * token_seconds > SUCCESSOR_SECONDS
    }

    /// Workers share one queue: while one is idle, no request waits behind others for another.
    /// Returns a request that `fits` any worker, and the worker to move it to.
    pub(super) fn find_stealable(
        &self,
        fits: impl Fn(&InFlight) -> bool,
    ) -> Option<(u64, WorkerId)> {
        let is_idle = |id: WorkerId| !self.requests.values().any(|request| request.is_on(id));
        let mut open = self
            .workers
            .iter()
            .filter(|(_, view)| view.takes_requests());
        open.find_map(|(&idle, view)| {
            let mut requests = is_idle(idle).then(|| self.requests.iter())?;
            let (key, _) = requests.find(|(_, request)| {
                let holder = request.worker.filter(|_| request.hand_over.is_none());
                let holder = holder.filter(|id| {
                    self.workers
                        .get(id)
                        .is_some_and(|own| own.role == view.role)
                });
                request.stage == Stage::Queued
                    && fits(request)
                    && holder.is_some_and(|holder| self.gains_by_moving(request, holder, idle))
            })?;
            Some((*key, idle))
        })
    }

    /// Its own prompt is in the holder's index by now, so what was there before counts.
    fn gains_by_moving(&self, request: &InFlight, holder: WorkerId, idle: WorkerId) -> bool {
        let staying = self.offer(holder, request);
        let recomputed = staying.cached.saturating_sub(request.cached_tokens);
        self.offer(idle, request).cost < staying.cost + RECOMPUTING_COST * recomputed
    }
}
