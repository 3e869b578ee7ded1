//! Sets up Mesa's software Vulkan driver, which stands in for GPUs.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{Reply, Sandbox, Server, list, number, with};

/// Limits the loader to the drivers that it names.
pub const DRIVERS: &str = "VK_ICD_FILENAMES";

fn software_driver() -> PathBuf {
    let names = [
        format!("lvp_icd.{}.json", std::env::consts::ARCH),
        "lvp_icd.json".into(),
    ];
    let found = names
        .into_iter()
        .map(|name| Path::new("/usr/share/vulkan/icd.d").join(name))
        .find(|path| path.exists());
    found.expect("Mesa's software Vulkan driver; scripts/test installs it")
}

impl Sandbox {
    /// The same folder, with one adapter that passes for a discrete GPU. `card.c` says how to make
    /// it fail.
    pub fn with_card(&self) -> Self {
        fs::write(self.path("card.c"), include_str!("card.c")).unwrap();
        self.run("cc -shared -fPIC -o card.so card.c -ldl").ok();
        let mut manifest: Value =
            serde_json::from_slice(&fs::read(software_driver()).unwrap()).unwrap();
        let real = std::mem::replace(
            &mut manifest["ICD"]["library_path"],
            json!(self.path("card.so")),
        );
        let sandbox = self
            .with_adapters(1)
            .env("REAL_DRIVER", real.as_str().unwrap());
        fs::write(self.path("driver-0.json"), manifest.to_string()).unwrap();
        sandbox
    }

    /// The same folder, with one adapter that has cooperative matrices and uses them.
    pub fn with_coop_adapter(&self) -> Option<Self> {
        let Ok(driver) = std::env::var("JITLLM_TEST_NEW_DRIVER") else {
            super::skip("there is no driver with cooperative matrices; scripts/test installs one");
            return None;
        };
        let sandbox = self.with_adapters(1).env(DRIVERS, &driver);
        Some(sandbox.env("JITLLM_GPU_FEATURES", "+coop"))
    }

    /// The same folder, with so many adapters. The loader shows a driver once for each file that
    /// names it.
    pub fn with_adapters(&self, count: usize) -> Self {
        let driver = software_driver();
        let copy = |index| {
            let path = self.path(&format!("driver-{index}.json"));
            fs::copy(&driver, &path)
                .map(|_| path.to_str().unwrap().to_owned())
                .unwrap()
        };
        let drivers = (0..count).map(copy).collect::<Vec<_>>().join(":");
        // With one cache, shaders are compiled and checked once for all tests.
        let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("shaders");
        self.env(DRIVERS, &drivers)
            .env("XDG_CACHE_HOME", cache.to_str().unwrap())
            .env("MESA_SHADER_CACHE_DIR", cache.to_str().unwrap())
    }
}

/// Those on a GPU, and those on the host.
pub fn layer_split(place: &Value) -> (u64, u64) {
    (
        number(&place["device_blocks"]) as u64,
        number(&place["host_blocks"]) as u64,
    )
}

impl Server {
    /// The largest difference from the log-probabilities of `expected`, which answers the greedy
    /// `body`, on the same tokens. Where this server picks another token, it is put back on the
    /// track.
    pub fn difference_from(&self, body: &Value, expected: &Value) -> f64 {
        let choice = &expected["choices"][0];
        let tokens = list(&choice["token_ids"]);
        let logprobs = list(&choice["logprobs"]["token_logprobs"]);
        let mut done = 0;
        let mut largest = 0f64;
        while done < tokens.len() {
            let prompt = [list(&choice["prompt_token_ids"]), &tokens[..done]].concat();
            let reply = self.generate(&with(
                body,
                json!({"prompt": prompt, "max_tokens": tokens.len() - done}),
            ));
            let found = &reply["choices"][0];
            for (token, logprob) in list(&found["token_ids"])
                .iter()
                .zip(list(&found["logprobs"]["token_logprobs"]))
            {
                largest = largest.max((number(logprob) - number(&logprobs[done])).abs());
                done += 1;
                if *token != tokens[done - 1] {
                    break;
                }
            }
        }
        largest
    }
}

impl Reply {
    /// Reads a stream until it has had `count` tokens, as a reply for [`Server::difference_from`].
    pub fn completion_so_far(&mut self, prompt: impl Into<Value>, count: usize) -> Value {
        let mut tokens = Vec::new();
        let mut logprobs = Vec::new();
        while tokens.len() < count {
            let choice = &self.event().expect("a stream that goes on")["choices"][0];
            tokens.extend_from_slice(list(&choice["token_ids"]));
            logprobs.extend_from_slice(list(&choice["logprobs"]["token_logprobs"]));
        }
        json!({"choices": [{
            "prompt_token_ids": prompt.into(), "token_ids": tokens, "logprobs": {"token_logprobs": logprobs},
        }]})
    }
}
