//! A request's log-probabilities depend on nothing but the request.

use crate::harness::*;

const PROMPT: usize = 75;
const OUTPUT: usize = 70;

/// A model with a greedy and a seeded request, and what each gives when it is alone.
struct Subject {
    sandbox: Sandbox,
    cases: [(Value, Vec<(Value, Value)>); 2],
}

impl Subject {
    /// A dense model and a mixture of experts.
    fn all() -> [Self; 2] {
        Self::with_prompts_of(PROMPT)
    }

    fn with_prompts_of(len: usize) -> [Self; 2] {
        let dense = TinyModel {
            weights: WeightType::Q4_0,
            ffn_width: 192,
            ..tiny()
        };
        let mixture = TinyModel {
            weights: WeightType::Q8_0,
            ffn_width: 64,
            experts: Some((8, 3)),
            ..tiny()
        };
        [dense, mixture].map(|model| {
            let sandbox = Sandbox::with(&model);
            let server = sandbox.serve("-no-prefix-cache");
            let cases = [greedy(ids(1, len), OUTPUT), seeded(ids(2, len), OUTPUT)]
                .map(|body| (body.clone(), bits(&server.generate(&body))));
            assert_eq!(server.stats()["joint_steps"], 0);
            Self { sandbox, cases }
        })
    }

    /// Sends both requests, and returns how many tokens each restored.
    #[track_caller]
    fn check(&self, server: &Server) -> [usize; 2] {
        let replies = self.cases.each_ref().map(|(body, _)| server.generate(body));
        for (reply, (_, expected)) in replies.iter().zip(&self.cases) {
            assert_eq!(bits(reply), *expected);
        }
        replies.each_ref().map(restored)
    }
}

#[test]
fn in_a_batch() {
    for subject in Subject::all() {
        let server = subject.sandbox.serve("-no-prefix-cache");
        let _crowd = server.send_until(
            "crowd",
            &with(&endless(), json!({"n": 5, "temperature": 1})),
            "decode",
        );
        let replies = server.burst(&subject.cases.clone().map(|(body, _)| body));
        for (reply, (_, expected)) in replies.iter().zip(&subject.cases) {
            assert_eq!(bits(reply), *expected);
        }
        // With one rival, any joint step is a step of the request under test.
        let server = subject.sandbox.serve("-no-prefix-cache -speculate off");
        let _rival = server.send_until("rival", &endless(), "decode");
        subject.check(&server);
        assert!(number(&server.stats()["joint_steps"]) >= (2 * OUTPUT) as f64);
    }
}

#[test]
fn with_any_chunk_size() {
    for subject in Subject::all() {
        for chunk in [1, 3, 16, 33] {
            let flags = format!("-max-batch-tokens {chunk} -speculate off");
            let server = subject.sandbox.serve(&flags);
            subject.check(&server);
            assert_eq!(
                server.stats()["steps"],
                2 * (PROMPT.div_ceil(chunk) + OUTPUT - 1)
            );
        }
    }
}

#[test]
fn on_every_tier_and_on_one_or_two_threads() {
    for subject in Subject::all() {
        for tier in subject.sandbox.cpu_tiers() {
            for threads in [1, 2] {
                let server = subject
                    .sandbox
                    .env("JITLLM_CPU_TIER", &tier)
                    .serve(&format!("-threads {threads}"));
                subject.check(&server);
                let loaded = &server.get("/jitllm/v1/models").ok()["loaded"][0];
                assert_eq!(
                    (&loaded["cpu_tier"], &loaded["threads"]),
                    (&json!(tier), &json!(threads))
                );
            }
        }
    }
}

/// Attention takes a softmax over each 256 positions and merges those. These prompts cross one such
/// boundary and their replies the next. With two threads, a small step gives each span its own
/// task.
#[test]
fn where_attention_merges_spans() {
    const LONG_PROMPT: usize = 480;
    for subject in Subject::with_prompts_of(LONG_PROMPT) {
        for (threads, chunk) in [(1, 1), (2, 1), (2, 7), (1, 255), (2, 257)] {
            subject.check(
                &subject
                    .sandbox
                    .serve(&format!("-threads {threads} -max-batch-tokens {chunk}")),
            );
        }
        for tier in subject.sandbox.cpu_tiers() {
            let server = subject
                .sandbox
                .env("JITLLM_CPU_TIER", &tier)
                .serve("-threads 2");
            assert_eq!(subject.check(&server), [0; 2]);
            let _rival = server.send_until("rival", &endless(), "decode");
            assert_eq!(subject.check(&server), [LONG_PROMPT - 1; 2]);
        }
    }
}

#[test]
fn from_the_memory_cache() {
    for subject in Subject::all() {
        let server = subject.sandbox.serve("");
        assert_eq!(subject.check(&server), [0; 2]);
        assert_eq!(subject.check(&server), [PROMPT - 1; 2]);
    }
}

#[test]
fn from_the_disk_cache_after_a_restart() {
    for subject in Subject::all() {
        for expected in [0, PROMPT - 1] {
            let server = subject.sandbox.serve("-kv-cache cache");
            assert_eq!(subject.check(&server), [expected; 2]);
            server.stop();
        }
    }
}

#[test]
fn after_preemption() {
    for subject in Subject::all() {
        for cache in ["", "-no-prefix-cache"] {
            let pool = subject.sandbox.kv_bytes(256);
            let server = subject
                .sandbox
                .serve(&format!("-load tiny -kv-mem {pool} {cache}"));
            // Both prompts fit in the pool, and both replies do not.
            let rival = with(&greedy(ids(3, PROMPT), 170), json!({"priority": -1}));
            for (body, expected) in &subject.cases {
                let preemptions = || {
                    let reply = &server.burst(&[rival.clone(), body.clone()])[1];
                    assert_eq!(bits(reply), *expected);
                    number(&reply["jitllm"]["preemptions"])
                };
                // On a busy machine, the rival may be far ahead before the worker hears of the
                // other.
                wait_for(preemptions, |count| *count > 0.0);
            }
            assert!(number(&server.idle_stats()["preemptions"]) >= 2.0);
        }
    }
}
