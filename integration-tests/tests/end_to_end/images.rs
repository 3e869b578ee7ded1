//! Tests images: every API's spelling, the caches, crashes, the limits, and URLs.

use std::io::{BufRead, BufReader, Cursor, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use base64::Engine;
use image::{ImageFormat, RgbImage};

use crate::harness::family::sandbox_of;
use crate::harness::*;

fn serve(family: &str, flags: &str) -> Server {
    sandbox_of(family, json!({})).serve(&format!("-load tiny {flags}"))
}

/// For a reply that must still be running when the test acts on it.
fn serve_long(family: &str, flags: &str) -> Server {
    let path = format!(
        "{}/families/{family}/config.json",
        env!("CARGO_MANIFEST_DIR")
    );
    let config: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let text = with(
        &config["text_config"],
        json!({"max_position_embeddings": 1 << 15}),
    );
    let sandbox = sandbox_of(family, json!({"text_config": text}));
    sandbox.serve(&format!("-load tiny -max-seq 32768 {flags}"))
}

fn picture(seed: u64, format: ImageFormat) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    let image = RgbImage::from_fn(64, 40, |_, _| [(); 3].map(|()| random.u8(..)).into());
    let mut file = Cursor::new(Vec::new());
    image.write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn png(seed: u64) -> Vec<u8> {
    picture(seed, ImageFormat::Png)
}

fn base64(file: &[u8]) -> String {
    base64::prelude::BASE64_STANDARD.encode(file)
}

fn at(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn inline(file: &[u8]) -> Value {
    at(&format!("data:image/png;base64,{}", base64(file)))
}

fn words(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn scored(messages: Value) -> Value {
    with(
        &chat(messages),
        json!({"logprobs": true, "ignore_eos": true}),
    )
}

fn about(image: Value) -> Value {
    scored(user(json!([image, words("What is it?")])))
}

fn logprobs(reply: &Value) -> &[Value] {
    list(&reply["choices"][0]["logprobs"]["content"])
}

fn figure(reply: &Value, name: &str) -> f64 {
    number(&reply["jitllm"][name])
}

#[test]
fn every_api_takes_an_image_and_counts_its_tokens() {
    let server = serve("smolvlm", "");
    let data = base64(&png(1));
    let url = format!("data:image/png;base64,{data}");
    let question = "What is it?";
    let first = server.generate(&about(at(&url)));
    let tokens = &first["usage"]["prompt_tokens"];
    let stages = [
        "upload", "load", "tokenize", "queued", "image", "prefill", "decode",
    ];
    let times = stages.map(|stage| figure(&first, &format!("{stage}_ms")));
    assert!(
        times[4] > 0.0 && figure(&first, "image_tokens") > 0.0,
        "{first}"
    );
    assert!((times.iter().sum::<f64>() - figure(&first, "total_ms")).abs() < 0.01);
    assert_eq!(
        server.post_to("/tokenize", &about(at(&url))).ok()["count"],
        *tokens
    );

    let block = json!({"type": "image", "source": {"type": "base64", "data": data}});
    let anthropic = chat(user(json!([block, words(question)])));
    let counted = server.post_to("/v1/messages/count_tokens", &anthropic).ok();
    assert_eq!(counted["input_tokens"], *tokens);
    let input = user(json!([{"type": "input_image", "image_url": url}, words(question)]));
    let ollama = json!({"model": "tiny", "stream": false, "options": {"num_predict": 1}});
    let message = json!({"role": "user", "content": question, "images": [data]});
    for (route, body) in [
        ("/v1/messages", anthropic),
        (
            "/v1/responses",
            json!({"model": "tiny", "input": input, "max_output_tokens": 1}),
        ),
        ("/api/chat", with(&ollama, json!({"messages": [message]}))),
        (
            "/api/generate",
            with(&ollama, json!({"prompt": question, "images": [data]})),
        ),
    ] {
        // Only the very same prompt and image are cached up to the last token.
        let reply = server.post_to(route, &body).ok();
        assert_eq!(
            figure(&reply, "restored_tokens"),
            number(tokens) - 1.0,
            "{route}"
        );
        assert_eq!(
            figure(&reply, "image_tokens"),
            figure(&first, "image_tokens")
        );
    }
    let shown = server.post_to("/api/show", &json!({"model": "tiny"})).ok();
    assert!(list(&shown["capabilities"]).contains(&json!("vision")));
    let low = json!({"type": "image_url", "image_url": {"url": url, "detail": "low"}});
    let warned = server.generate(&about(low));
    assert_contains(string(&warned["jitllm"]["warnings"][0]), &["`detail`"]);
    let spelled = server.generate(&scored(user("<image>")));
    assert_eq!(figure(&spelled, "image_tokens"), 0.0);
    let system = json!([{"role": "system", "content": [at(&url)]}]);
    server
        .post(&chat(system))
        .error(400, &["messages[0].content[0]", "users' turns"]);
}

#[test]
fn a_tools_image_is_seen_or_else_becomes_a_note() {
    let server = serve("qwen3-vl", "");
    let result = |part: Value| {
        let messages =
            json!([user("Look.")[0], {"role": "tool", "content": [words("Here"), part]}]);
        server.generate(&scored(messages))
    };
    let seen = result(inline(&png(1)));
    assert!(figure(&seen, "image_tokens") > 0.0);
    assert_ne!(logprobs(&seen), logprobs(&result(inline(&png(2)))));
    let image = json!({"type": "image", "source": {"type": "base64", "data": base64(&png(1))}});
    let block =
        json!({"type": "tool_result", "tool_use_id": "c", "content": [words("Here"), image]});
    let body = chat(json!([user("Look.")[0], user(json!([block]))[0]]));
    let same = server.post_to("/v1/messages", &body).ok();
    assert_eq!(
        figure(&same, "restored_tokens") + 1.0,
        number(&seen["usage"]["prompt_tokens"])
    );
    let cut = result(inline(&png(1)[..200]));
    assert_eq!(figure(&cut, "image_tokens"), 0.0);
    assert_contains(
        string(&cut["jitllm"]["warnings"][0]),
        &["became a note", "cut short"],
    );
}

#[test]
fn images_share_cached_tokens_only_with_themselves() {
    for family in [
        "smolvlm",
        "gemma3-vision",
        "gemma4-vision",
        "qwen3-vl",
        "qwen35-vision",
    ] {
        let server = serve(family, "");
        let uncached = server.sandbox.serve("-no-prefix-cache");
        let first = server.generate(&about(inline(&png(1))));
        let other = server.generate(&about(inline(&png(2))));
        let tokens = list(&first["choices"][0]["prompt_token_ids"]);
        assert_eq!(other["choices"][0]["prompt_token_ids"], json!(tokens));
        let run = tokens
            .windows(4)
            .position(|run| run.iter().all(|id| *id == run[0]));
        assert!(restored(&other) <= run.unwrap(), "{family}");
        assert_ne!(other["jitllm"]["prefix_cache"]["ended"], "evicted");
        assert_ne!(logprobs(&first), logprobs(&other), "{family}");

        let later = scored(json!([
            about(inline(&png(1)))["messages"][0],
            {"role": "assistant", "content": "A boat."},
            {"role": "user", "content": "Which colour?"},
        ]));
        let reply = server.generate(&later);
        assert_eq!(figure(&reply, "image_ms"), 0.0, "{family}");
        assert!(
            restored(&reply) as f64 > figure(&first, "image_tokens"),
            "{family}"
        );
        assert_eq!(
            logprobs(&reply),
            logprobs(&uncached.generate(&later)),
            "{family}"
        );
    }
}

#[test]
fn a_request_with_images_survives_its_worker() {
    let server = serve_long("smolvlm", "-speculate off");
    let images = user(json!([inline(&png(1)), words("and"), inline(&png(2))]));
    let body = with(&scored(images), json!({"n": 2, "max_tokens": 5000}));
    let undisturbed = server.sandbox.serve("-max-seq 32768").generate(&body);
    let call = server.send_until("seen", &body, "decode");
    signal(server.worker_pid(), Signal::SIGKILL);
    let reply = call.reply().ok();
    assert_eq!(reply["jitllm"]["worker_restarts"], 1);
    assert!(reply["choices"] == undisturbed["choices"]);
}

#[test]
fn each_new_image_goes_to_the_prefill_worker_and_keeps_its_bits() {
    let split = serve("smolvlm", crate::workers::SPLIT);
    let one = split.sandbox.serve("");
    for seed in 1..3 {
        let question = words(&"What is it? ".repeat(40));
        let body = scored(user(json!([inline(&png(seed)), question])));
        let reply = split.generate(&body);
        assert_eq!(reply["jitllm"]["prefill_worker"], "prefill-0");
        assert_eq!(logprobs(&reply), logprobs(&one.generate(&body)));
    }
}

#[test]
fn an_image_gives_the_same_bits_beside_a_stream_and_under_a_tight_budget() {
    for family in ["smolvlm", "gemma3-vision", "gemma4-vision", "qwen3-vl"] {
        let server = serve_long(family, "-no-prefix-cache");
        let body = about(inline(&png(1)));
        server.generate(&scored(user("Hello")));
        let for_text = number(&server.stats()["resident_bytes"]);
        let alone = server.generate(&body);
        assert!(
            number(&server.stats()["resident_bytes"]) > for_text,
            "{family}"
        );

        let _streams = server.send_until("stream", &endless(), "decode");
        assert_eq!(
            logprobs(&server.generate(&body)),
            logprobs(&alone),
            "{family}"
        );

        let least = server.sandbox.info("tiny", "least_bytes");
        let paged = server.sandbox.serve(&format!("-maxmem {least}"));
        assert_eq!(
            logprobs(&paged.generate(&body)),
            logprobs(&alone),
            "{family}"
        );
    }
}

#[test]
fn an_image_comes_back_from_the_disk_cache() {
    let server = serve("gemma4-vision", "-kv-cache kv");
    let sandbox = server.sandbox.clone();
    let body = about(inline(&png(1)));
    let first = server.generate(&body);
    let blocks = (number(&first["usage"]["prompt_tokens"]) as usize).div_ceil(32);
    wait_for(
        || sandbox.run("find kv -name *.kv").ok(),
        |files| files.lines().count() >= blocks,
    );
    server.stop();
    let again = sandbox.serve("-kv-cache kv").generate(&body);
    assert_eq!(figure(&again, "image_ms"), 0.0);
    assert_eq!(logprobs(&again), logprobs(&first));
}

fn peak_kib(server: &Server) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.pid())).unwrap();
    let mut words = status
        .split_whitespace()
        .skip_while(|word| *word != "VmHWM:");
    words.nth(1).unwrap().parse().unwrap()
}

/// A JPEG whose header has this width and height.
fn claiming(side: u16) -> Vec<u8> {
    let mut file = picture(1, ImageFormat::Jpeg);
    let frame = file
        .windows(2)
        .position(|marker| marker == [0xff, 0xc0])
        .unwrap();
    file[frame + 5..][..4].copy_from_slice(&side.to_be_bytes().repeat(2));
    file
}

#[test]
fn what_is_beyond_a_limit_is_refused_before_it_is_decoded() {
    let server = serve("smolvlm", "-max-seq 256");
    server.generate(&about(inline(&png(1))));
    let before = peak_kib(&server);
    let large = claiming(7000);
    let many = |file: &[u8], count| chat(user(vec![inline(file); count]));
    for (body, words) in [
        (
            many(&claiming(60_000), 1),
            &["messages[0].content[0]", "60000 x 60000"][..],
        ),
        (many(&large[..large.len() - 100], 1), &["cut short"]),
        (many(&png(1)[..300], 1), &["cut short"]),
        (many(&large, 40), &["maximum context length"]),
        (many(&large[..100], 101), &["101 images", "at most 100"]),
        (many(b"%PDF-1.7", 1), &["not a PNG, JPEG, WebP or GIF"]),
        (about(at("data:image/png;base64,%%%%")), &["not base64"]),
        (
            about(json!({"type": "image_url"})),
            &["content[0].image_url", "missing"],
        ),
    ] {
        let began = Instant::now();
        server.post(&body).error(400, words);
        assert!(began.elapsed() < Duration::from_secs(1), "{words:?}");
    }
    assert!(peak_kib(&server) < before + 8 * 1024);
}

/// Serves a picture, a file that is too large, and redirects. Also counts its requests.
fn image_host() -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let requests = Arc::new(AtomicUsize::new(0));
    let counted = requests.clone();
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            counted.fetch_add(1, Ordering::SeqCst);
            let lines = BufReader::new(&socket).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = head[0].split(' ').nth(1).unwrap();
            let (status, body) = match (path, path.strip_prefix("/to?")) {
                (_, Some(target)) => (format!("302 Found\r\nLocation: {target}"), Vec::new()),
                ("/loop", _) => ("302 Found\r\nLocation: /loop".into(), Vec::new()),
                ("/picture", _) => ("200 OK".into(), png(1)),
                ("/large", _) => ("200 OK".into(), vec![0; 21 << 20]),
                _ => ("404 Not Found".into(), Vec::new()),
            };
            let head = format!("HTTP/1.1 {status}\r\nConnection: close\r\n\r\n");
            let _ = socket.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    (address, requests)
}

#[test]
fn a_url_is_fetched_only_from_a_named_host() {
    let (named, _) = image_host();
    let (other, others_requests) = image_host();
    let server = serve("smolvlm", &format!("-allow-image-host {named}"));
    let expected = server.generate(&about(inline(&png(1))));
    for path in ["picture", "to?/picture"] {
        let body = about(at(&format!("http://{named}/{path}")));
        assert_eq!(logprobs(&server.generate(&body)), logprobs(&expected));
        // A large body is served by other threads.
        let padded = with(&body, json!({"padding": " ".repeat(2 << 20)}));
        assert_eq!(logprobs(&server.generate(&padded)), logprobs(&expected));
    }
    let elsewhere = format!("http://{other}/picture");
    for (url, words) in [
        (
            elsewhere.clone(),
            &[other.as_str(), "-allow-image-host"][..],
        ),
        (
            format!("http://{named}/to?{elsewhere}"),
            &["redirects to", &other],
        ),
        (format!("http://{named}/loop"), &["more than 5 times"]),
        (format!("http://{named}/large"), &["larger than 20 MiB"]),
        (format!("http://{named}/absent"), &["404"]),
        ("file:///picture.png".into(), &["no HTTP URL"]),
    ] {
        server.post(&about(at(&url))).error(400, words);
    }
    let closed = server.sandbox.serve("");
    closed
        .post_to("/tokenize", &about(at(&elsewhere)))
        .error(400, &["-allow-image-host"]);
    assert_eq!(others_requests.load(Ordering::SeqCst), 0);
    server
        .sandbox
        .try_serve("-allow-image-host *")
        .fails(2, &["is no host"]);
}
