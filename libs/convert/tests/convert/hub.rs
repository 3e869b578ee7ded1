//! Downloads from a mock hub.

use std::fs;
use std::time::{Duration, Instant};

use jitllm_convert::{Error, HubSettings, Report, convert_with, repository_name};
use jitllm_testkit::{Fault, GgufValue, MockHub, Tensor, TinyModel};
use serde_json::json;

use crate::support::{Scratch, edit_header, patch, shard, small, unpack};

struct Served {
    scratch: Scratch,
    hub: MockHub,
    settings: HubSettings,
}

impl Served {
    /// A repository with a checkpoint and a GGUF.
    fn new() -> Self {
        let scratch = Scratch::new();
        let folder = scratch.checkpoint(&small());
        small().write_gguf(&folder.join("tiny-f32.gguf"));
        let hub = MockHub::serve("acme/tiny", &folder);
        let settings = HubSettings {
            retry_pause: Duration::ZERO,
            ..HubSettings::new(hub.endpoint())
        };
        Self {
            scratch,
            hub,
            settings,
        }
    }

    fn pull(&self, source: &str) -> Result<Report, Error> {
        convert_with(
            source,
            &self.scratch.destination(),
            None,
            &(),
            &self.settings,
        )
    }

    fn failure(&self, source: &str) -> String {
        self.pull(source).unwrap_err().to_string()
    }

    /// What followed `file` in each request for it.
    fn requests_for(&self, file: &str) -> Vec<String> {
        self.hub
            .requests()
            .iter()
            .filter_map(|request| Some(request.split_once(file)?.1.to_owned()))
            .collect()
    }
}

#[test]
fn a_repository_converts_as_its_folder_does() {
    let served = Served::new();
    shard(&served.scratch.path("tiny"));
    assert_eq!(served.pull("acme/tiny").unwrap().spec.name, "tiny");
    assert_eq!(served.scratch.outputs(), ["model.jlm"]);
    assert!(served.requests_for(".gguf").is_empty());
    assert!(
        unpack(&served.scratch.output())
            == unpack(&served.scratch.convert(&served.scratch.path("tiny")))
    );
}

#[test]
fn one_gguf_is_fetched_alone() {
    let served = Served::new();
    served.pull("acme/tiny/tiny-f32.gguf").unwrap();
    assert_eq!(served.hub.requests().len(), 2);
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let served = Served::new();
    patch(
        &served.scratch.path("tiny/config.json"),
        json!({"model_type": "gpt2"}),
    );
    assert!(
        served
            .failure("acme/tiny")
            .starts_with("acme/tiny/config.json: architecture not supported")
    );
    assert_eq!(
        (served.hub.requests().len(), served.scratch.outputs().len()),
        (2, 0)
    );
}

#[test]
fn a_large_gguf_is_judged_by_its_header_and_then_resumed() {
    let scratch = Scratch::new();
    let folder = scratch.checkpoint(&small());
    let mut gguf = TinyModel {
        width: 512,
        ffn_width: 1024,
        ..small()
    }
    .gguf();
    gguf.write(&folder.join("good.gguf"));
    gguf.set("general.architecture", GgufValue::Text("mamba".into()));
    gguf.write(&folder.join("bad.gguf"));
    let hub = MockHub::serve("acme/tiny", &folder);
    let served = Served {
        settings: HubSettings::new(hub.endpoint()),
        scratch,
        hub,
    };
    assert!(
        served
            .failure("acme/tiny/bad.gguf")
            .starts_with("acme/tiny/bad.gguf: architecture not supported")
    );
    served.pull("acme/tiny/good.gguf").unwrap();
    assert_eq!(
        ["bad.gguf", "good.gguf"].map(|file| served.requests_for(file).len()),
        [1, 2]
    );
    assert_eq!(served.scratch.outputs(), ["model.jlm"]);
}

#[test]
fn a_reranker_that_only_its_tensors_give_away_is_refused_from_its_headers() {
    let served = Served::new();
    let large = TinyModel {
        width: 512,
        ffn_width: 1024,
        ..small()
    };
    let folder = served.scratch.checkpoint(&large);
    let weights = folder.join("model.safetensors");
    edit_header(&weights, &weights, |header| {
        header.insert("score.weight".into(), header["model.norm.weight"].clone());
    });
    let mut gguf = large.gguf();
    let mut head = gguf.tensors[0].clone();
    head.name = "cls.output.weight".into();
    gguf.tensors.push(head);
    gguf.write(&folder.join("ranker.gguf"));
    for (source, file, tensor) in [
        ("acme/tiny", "model.safetensors", "score.weight"),
        ("acme/tiny/ranker.gguf", "ranker.gguf", "cls.output.weight"),
    ] {
        // The rest of the file would take a second request.
        served.hub.inject([Fault::CutAfter(3 << 20)]);
        let message = served.failure(source);
        assert!(
            message.contains(tensor) && message.contains("not supported"),
            "{message}"
        );
        assert_eq!(served.requests_for(file), [""]);
        assert!(served.scratch.outputs().is_empty());
    }
}

#[test]
fn a_setting_that_lies_behind_the_weights_does_not_stop_a_download() {
    let served = Served::new();
    let mut gguf = TinyModel {
        ffn_width: 4096,
        ..small()
    }
    .gguf();
    gguf.tensors
        .push(Tensor::vector("rope_freqs.weight", &[1.0, 1.0, 3.0, 8.0]));
    gguf.write(&served.scratch.path("tiny/late.gguf"));
    let report = served.pull("acme/tiny/late.gguf").unwrap();
    assert_eq!(report.spec.ropes[0].divisors, [1.0, 1.0, 3.0, 8.0]);
    assert_eq!(served.requests_for("late.gguf").len(), 2);
}

#[test]
fn a_busy_hub_is_waited_for_as_long_as_it_asks() {
    let served = Served::new();
    let past = Fault::Throttle("retry-after: Sun, 06 Nov 1994 08:49:37 GMT");
    served.hub.inject(vec![past; 6]);
    served
        .hub
        .inject(["retry-after: 1", r#"ratelimit: "resolvers";r=0;t=1"#].map(Fault::Throttle));
    let began = Instant::now();
    served.pull("acme/tiny").unwrap();
    assert!(began.elapsed() >= Duration::from_secs(2));

    served.hub.inject([Fault::Throttle("retry-after: 86400")]);
    assert!(
        served
            .failure("acme/tiny")
            .contains("86400 s; run this again later")
    );
}

#[test]
fn the_hubs_own_cache_spares_downloads_and_serves_offline() {
    let mut served = Served::new();
    let digest = served
        .pull("acme/tiny")
        .map(|_| served.scratch.output().digest())
        .unwrap();
    let seen = served.hub.requests();
    let commit = seen[1]
        .split("resolve/")
        .nth(1)
        .unwrap()
        .split('/')
        .next()
        .unwrap();
    let cached = served.scratch.path("cache/models--acme--tiny");
    small().write_checkpoint(&cached.join("snapshots").join(commit));
    served.settings.cache = Some(served.scratch.path("cache"));
    served.pull("acme/tiny").unwrap();
    assert_eq!(served.hub.requests().len(), seen.len() + 1);

    served.settings.offline = true;
    assert!(served.failure("acme/tiny").contains("HF_HUB_OFFLINE"));
    fs::create_dir(cached.join("refs"))
        .and_then(|()| fs::write(cached.join("refs/main"), commit))
        .unwrap();
    served.pull("acme/tiny").unwrap();
    assert_eq!(
        (
            served.scratch.output().digest(),
            served.hub.requests().len()
        ),
        (digest, seen.len() + 1)
    );
}

#[test]
fn cuts_stalls_and_server_errors_are_resumed() {
    let mut served = Served::new();
    served.settings.stall_timeout = Duration::from_secs(2);
    served.hub.inject([
        Fault::CutAfter(1000),
        Fault::Status(503),
        Fault::StallAfter(500),
        Fault::IgnoreRange,
    ]);
    served.pull("acme/tiny").unwrap();
    assert_eq!(
        served.requests_for("model.safetensors"),
        ["", " from=1000", " from=1000", " from=1500"]
    );
}

#[test]
fn a_second_run_resumes_what_the_first_left() {
    let served = Served::new();
    served.hub.inject(
        [Fault::CutAfter(1000)]
            .into_iter()
            .chain(vec![Fault::Status(502); 4]),
    );
    assert!(served.failure("acme/tiny").contains("502"));
    assert_eq!(served.scratch.outputs(), [".model.jlm.download"]);
    served.pull("acme/tiny").unwrap();
    assert_eq!(
        served.requests_for("model.safetensors").last().unwrap(),
        " from=1000"
    );
    assert_eq!(served.requests_for("tokenizer.json").len(), 1);
    assert_eq!(served.scratch.outputs(), ["model.jlm"]);
}

#[test]
fn a_corrupt_download_is_discarded() {
    let served = Served::new();
    served.hub.inject([Fault::Corrupt]);
    assert!(
        served
            .failure("acme/tiny")
            .contains("model.safetensors: the download fails its SHA-256")
    );
    served.pull("acme/tiny").unwrap();
    assert_eq!(served.requests_for("model.safetensors"), ["", ""]);
}

#[test]
fn a_mirror_that_lists_only_names_is_still_verified() {
    let served = Served::new();
    served.hub.list_only_names();
    served.hub.inject([Fault::Corrupt]);
    assert!(served.failure("acme/tiny").contains("fails its SHA-256"));
    served.pull("acme/tiny").unwrap();
}

#[test]
fn a_gated_repository_needs_the_right_token() {
    let mut served = Served::new();
    served.hub.gate("right");
    let message = served.failure("acme/tiny");
    assert!(
        ["401", "is restricted", "HF_TOKEN"]
            .iter()
            .all(|part| message.contains(part)),
        "{message}"
    );
    served.settings.token = Some("wrong".into());
    assert!(served.failure("acme/tiny").contains("accept its terms"));
    served.settings.token = Some("right".into());
    served.pull("acme/tiny").unwrap();
}

#[test]
fn the_token_does_not_follow_a_redirect_to_storage() {
    let mut served = Served::new();
    let storage = MockHub::serve("acme/tiny", &served.scratch.path("tiny"));
    served.settings.token = Some("secret".into());
    served.hub.inject([Fault::RedirectTo(storage.endpoint())]);
    storage.inject([Fault::RedirectTo(storage.endpoint())]);
    served.pull("acme/tiny").unwrap();
    assert_eq!(served.requests_for("model.safetensors"), [" token=secret"]);
    assert_eq!(
        storage
            .requests()
            .iter()
            .map(|request| request.contains("token"))
            .collect::<Vec<_>>(),
        [false; 2]
    );
}

#[test]
fn wrong_names_are_explained() {
    let served = Served::new();
    assert!(
        served
            .failure("acme/tyni")
            .contains(r#"404 Not Found ("Repository not found"); check the spelling"#)
    );
    assert!(
        served
            .failure("acme/tiny/other.gguf")
            .ends_with("tiny-f32.gguf")
    );
    fs::remove_file(served.scratch.path("tiny/model.safetensors")).unwrap();
    assert!(
        served
            .failure("acme/tiny")
            .ends_with("acme/tiny/FILE: tiny-f32.gguf")
    );
    assert!(served.scratch.outputs().is_empty());
}

#[test]
fn hub_names_give_model_ids() {
    assert_eq!(
        repository_name("acme/Tiny-1.5B").as_deref(),
        Some("Tiny-1.5B")
    );
    assert_eq!(
        repository_name("acme/tiny/q8/tiny.Q8_0.gguf").as_deref(),
        Some("tiny.Q8_0")
    );
    for source in [
        "tiny",
        "acme/",
        "../tiny",
        "models/x.gguf",
        "acme/tiny/x.bin",
        "acme/tiny/../x.gguf",
        "a b/c",
    ] {
        assert_eq!(repository_name(source), None, "{source}");
    }
}
