//! `diagnose` on a seeded simulation of a server, whose incidents are known.

mod server;
mod traffic;
mod workers;

use fastrand::Rng;
use jitllm_journal::{Change, Diagnosis, Onset, Record, Scope, compare_canary, diagnose};
use server::{serve, time};
use traffic::{CANARY, Fault, Incident, KEYS, Rhythm, STABLE, Traffic, between};

const HOUR: f64 = 3600.0;
const RUNS: u64 = 60;
const OF_LOAD: [&str; 2] = ["queueing", "decode_contention"];

struct Run {
    rng: Rng,
    traffic: Traffic,
    changes: Vec<Change>,
    /// For an incident.
    began: f64,
    key: usize,
}

impl Run {
    /// Set `FIRST_SEED` to try other runs than the usual ones.
    fn new(seed: u64, rhythm: Rhythm) -> Self {
        let first = std::env::var("FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
        let mut rng = Rng::with_seed(first + seed);
        let (seconds, rate) = match rhythm {
            Rhythm::Daily => (4.0 * HOUR, between(&mut rng, 0.4, 1.0)),
            _ => (HOUR, between(&mut rng, 0.6, 1.2)),
        };
        Self {
            began: seconds * between(&mut rng, 0.4, 0.7),
            key: rng.usize(..KEYS.len()),
            traffic: Traffic {
                rhythm,
                seconds,
                rate,
                incidents: Vec::new(),
            },
            changes: Vec::new(),
            rng,
        }
    }

    fn add(&mut self, fault: Fault, key: Option<usize>) {
        let began = self.began;
        self.traffic.incidents.push(Incident { fault, key, began });
    }

    fn note_change(&mut self, seconds: f64, kind: &str, model: &str) {
        self.changes.push(Change {
            at: time(seconds),
            kind: kind.into(),
            model: model.into(),
            setting: kind.into(),
            ..Change::default()
        });
    }

    fn log(&mut self) -> Vec<Record> {
        let requests = self.traffic.requests(&mut self.rng);
        serve(&requests, self.traffic.seconds, &mut self.rng)
    }

    fn diagnose(&mut self) -> Diagnosis {
        diagnose(self.log(), &self.changes, None)
    }

    fn key_scope(&self) -> Scope {
        Scope {
            key: Some(KEYS[self.key].into()),
            ..Scope::default()
        }
    }

    /// The diagnosis has just this cause, in this scope, and dates it to within `slack` seconds.
    fn expect(&mut self, causes: &[&str], scope: Scope, slack: f64) -> Result<Diagnosis, String> {
        let found = self.diagnose();
        let late = found.split.unwrap().duration_since(time(self.began));
        let is_right = causes.contains(&&found.cause[..])
            && found.causes.len() == 1
            && found.scope == scope
            && found.ongoing
            && late.as_secs_f64().abs() <= slack;
        check(is_right, &found).map(|()| found)
    }
}

fn check(is_right: bool, found: &Diagnosis) -> Result<(), String> {
    is_right.then_some(()).ok_or(found.verdict.clone())
}

/// At least 95% of the runs must be right. Every other one has bursts.
fn mostly<T>(test: impl Fn(&mut Run) -> Result<T, String>) {
    let run = |seed: u64| {
        let mut run = Run::new(seed, [Rhythm::Steady, Rhythm::Bursty][seed as usize % 2]);
        let why = test(&mut run).err()?;
        Some(format!("{seed}: {:?}\n    {why}", run.traffic.incidents))
    };
    let wrong: Vec<_> = (0..RUNS).filter_map(run).collect();
    println!("{} of {RUNS} wrong\n{}", wrong.len(), wrong.join("\n"));
    assert!(20 * wrong.len() as u64 <= RUNS);
}

fn in_one_key(fault: Fault, causes: &[&str]) {
    mostly(|run| {
        run.add(fault, Some(run.key));
        run.expect(causes, run.key_scope(), 240.0)
    });
}

#[test]
fn one_key_breaks_its_prefix() {
    in_one_key(Fault::BrokenPrefix, &["prefix_cache_broken"]);
}

#[test]
fn one_key_sends_longer_prompts() {
    in_one_key(Fault::LongerPrompts(2.5), &["longer_prompts"]);
}

#[test]
fn one_key_floods() {
    in_one_key(Fault::Flood, &OF_LOAD);
}

#[test]
fn one_key_uploads_slowly() {
    in_one_key(Fault::SlowUpload, &["slow_upload"]);
}

#[test]
fn a_canary_has_a_bad_template() {
    mostly(|run| {
        run.add(Fault::Canary { is_bad: true }, None);
        run.note_change(run.began, "model_added", CANARY);
        let found = run.expect(&["prefix_cache_broken"], Scope::of_model(CANARY), 120.0)?;
        check(found.next.contains("reload that added canary"), &found)
    });
}

#[test]
fn a_canary_is_worse_only_if_it_is_bad() {
    mostly(|run| {
        let is_bad = run.rng.bool();
        run.add(Fault::Canary { is_bad }, None);
        let found = compare_canary(run.log(), STABLE, CANARY);
        let is_explained = !is_bad || found.causes[0].cause == "prefix_cache_broken";
        (found.worse == Some(is_bad) && is_explained)
            .then_some(())
            .ok_or(found.next)
    });
}

#[test]
fn two_causes_get_their_shares() {
    let faults = [
        (Fault::BrokenPrefix, &["prefix_cache_broken"][..]),
        (Fault::LongerPrompts(2.5), &["longer_prompts"]),
        (Fault::LongerOutputs(2.0), &["longer_outputs"]),
        (Fault::SlowUpload, &["slow_upload"]),
    ];
    mostly(|run| {
        let first = run.rng.usize(..faults.len());
        let second = (first + run.rng.usize(1..faults.len())) % faults.len();
        let mut expected = vec![(faults[first].1, run.key_scope())];
        run.add(faults[first].0, Some(run.key));
        run.began += between(&mut run.rng, -200.0, 200.0);
        if run.rng.bool() {
            run.add(faults[second].0, None);
            expected.push((faults[second].1, Scope::default()));
        } else {
            run.key = (run.key + 1) % KEYS.len();
            run.add(Fault::Flood, Some(run.key));
            expected.push((&OF_LOAD, run.key_scope()));
        }
        let found = run.diagnose();
        let is_named = |(names, scope): &(&[&str], Scope)| {
            let mut causes = found.causes.iter();
            causes.any(|one| names.contains(&&one.cause[..]) && one.scope == *scope)
        };
        let shares: Vec<_> = found.causes.iter().map(|one| one.share).collect();
        let adds_up = matches!(shares[..], [a, b] if a >= b && (a + b - 1.0).abs() < 0.01);
        check(expected.iter().all(is_named) && adds_up, &found)
    });
}

#[test]
fn prompts_or_outputs_grow_by_a_quarter() {
    mostly(|run| {
        let factor = between(&mut run.rng, 1.25, 1.35);
        let (fault, cause) = match run.rng.bool() {
            true => (Fault::LongerPrompts(factor), "longer_prompts"),
            false => (Fault::LongerOutputs(factor), "longer_outputs"),
        };
        run.add(fault, None);
        let found = run.expect(&[cause], Scope::default(), 300.0)?;
        check(found.onset == Some(Onset::Step), &found)
    });
}

#[test]
fn prompts_double_over_a_day() {
    mostly(|run| {
        *run = Run::new(run.rng.u64(..1 << 32), Rhythm::Daily);
        run.began = run.traffic.seconds * between(&mut run.rng, 0.0, 0.3);
        run.add(Fault::DriftingPrompts, None);
        let found = run.expect(&["longer_prompts"], Scope::default(), 1.5 * HOUR)?;
        check(found.onset == Some(Onset::Gradual), &found)
    });
}

#[test]
fn a_restart_does_not_date_an_incident() {
    mostly(|run| {
        let restart = between(&mut run.rng, run.began + 400.0, HOUR - 200.0);
        run.note_change(restart, "start", "");
        match run.rng.bool() {
            true => {
                run.add(Fault::BrokenPrefix, None);
                run.expect(&["prefix_cache_broken"], Scope::default(), 30.0)
            }
            false => {
                run.add(Fault::Flood, Some(run.key));
                run.expect(&OF_LOAD, run.key_scope(), 240.0)
            }
        }
    });
}

#[test]
fn quiet_periods_raise_no_alarm() {
    let rhythms = [Rhythm::Steady, Rhythm::Bursty, Rhythm::Daily];
    let alarm = |seed: u64| {
        let mut run = Run::new(seed, rhythms[seed as usize % 3]);
        // Harmless changes, which must not be blamed for the next burst.
        match seed % 4 {
            0 => run.note_change(run.began, "start", ""),
            1 => {
                run.add(Fault::Canary { is_bad: false }, None);
                run.note_change(run.began, "model_added", CANARY);
            }
            _ => {}
        }
        let found = run.diagnose();
        let rhythm = run.traffic.rhythm;
        found
            .is_incident()
            .then(|| format!("{seed} {rhythm:?}: {:?} {}", found.requests, found.verdict))
    };
    let alarms: Vec<_> = (0..300).filter_map(alarm).collect();
    println!("{} of 300 alarms\n{}", alarms.len(), alarms.join("\n"));
    assert!(alarms.len() <= 3);
}
