//! Recurrent layers reuse prefixes through checkpoints, in memory, on the disk and on a GPU.

use std::fs;

use crate::harness::family::*;
use crate::harness::*;

/// Like Qwen's, it keeps reasoning only after the last user turn, and opens it for the model.
const TEMPLATE: &str = "{%- set last = namespace(user=0) %}\
{%- for message in messages %}{% if message.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}\
{%- for message in messages %}<|im_start|>{{ message.role }}\n\
{% if message.role == 'assistant' and loop.index0 > last.user %}<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}\
{{ message.content }}<|im_end|>\n{% endfor %}\
{%- if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}";

fn hybrid() -> Sandbox {
    sandbox_of("qwen35", json!({}))
}

fn all_tokens(reply: &Value) -> Vec<usize> {
    next_turn(reply, &[])
}

#[test]
fn each_turn_of_a_chat_computes_little_more_than_what_changed() {
    let sandbox = hybrid();
    fs::write(sandbox.path("chat.jinja"), TEMPLATE).unwrap();
    let server = sandbox.serve("-chat-template chat.jinja");
    let uncached = sandbox.serve("-chat-template chat.jinja -no-prefix-cache");
    let system = json!({"role": "system", "content": "You are a careful agent. ".repeat(20)});
    let mut messages = vec![system.clone()];
    let mut earlier: Vec<Vec<usize>> = Vec::new();
    let mut ask = |messages: &[Value]| {
        let body = with(
            &chat(json!(messages)),
            json!({"max_tokens": 60, "ignore_eos": true}),
        );
        let reply = server.generate(&body);
        let ids = |reply: &Value| reply["choices"][0]["token_ids"].clone();
        assert_eq!(ids(&reply), ids(&uncached.generate(&body)));
        let prompt = list(&reply["choices"][0]["prompt_token_ids"])
            .iter()
            .map(|id| number(id) as usize);
        let prompt: Vec<_> = prompt.collect();
        let shared =
            |other: &Vec<usize>| prompt.iter().zip(other).take_while(|(a, b)| a == b).count();
        let unchanged = earlier.iter().map(shared).max().unwrap_or(0);
        assert!(
            restored(&reply) + 32 >= unchanged,
            "{} of {unchanged}",
            restored(&reply)
        );
        earlier.push(prompt);
        restored(&reply)
    };
    for turn in 0..10 {
        // Every third turn is the user's, which drops the reasoning of those before it.
        let role = if turn % 3 == 0 { "user" } else { "tool" };
        messages.push(json!({"role": role, "content": format!("Result {turn}. ").repeat(12)}));
        assert_eq!(ask(&messages) > 0, turn > 0);
        messages.push(json!({
            "role": "assistant",
            "reasoning_content": format!("Thought {turn}. ").repeat(9),
            "content": format!("Step {turn}. ").repeat(9),
        }));
    }
    // Another conversation of the same agent.
    assert!(ask(&[system, json!({"role": "user", "content": "Start afresh."})]) > 100);
}

#[test]
fn a_reply_that_comes_back_with_its_call_respelled_is_reused_up_to_the_call() {
    const CALL: usize = 1;
    let sandbox = hybrid();
    let path = sandbox.path("checkpoint/tokenizer.json");
    fs::write(
        &path,
        fs::read_to_string(&path)
            .unwrap()
            .replace("<|im_start|>", "<tool_call>"),
    )
    .unwrap();
    sandbox
        .run("jitllm convert checkpoint models/tiny.jlm")
        .ok();
    let uncached = sandbox.serve("-no-prefix-cache");
    let prompt = tokens(1, 50);
    // The penalty wears the other two down, until the call is the likeliest token.
    let steering =
        json!({"logit_bias": {"40": 100, "41": 100, CALL.to_string(): 40}, "frequency_penalty": 2});
    for flags in ["-speculate off", "-speculate ngram -draft-tokens 5"] {
        let server = sandbox.serve(flags);
        let first =
            all_tokens(&server.generate(&with(&greedy(prompt.clone(), 100), steering.clone())));
        let call = first.iter().position(|token| *token == CALL).unwrap();
        assert!(call > prompt.len() + 40);
        let respelled = seeded([&first[..=call], &tokens(2, 30)].concat(), 5);
        let reused = restored(&generate(&server, &uncached, &respelled));
        assert!(reused + 16 >= call, "{flags}: {reused} of {call}");
    }
}

#[test]
fn a_prompt_goes_on_from_the_last_checkpoint_and_a_miss_is_explained() {
    let sandbox = hybrid();
    let server = sandbox.serve("");
    let uncached = sandbox.serve("-no-prefix-cache");
    let ask = |prompt: Vec<usize>| generate(&server, &uncached, &seeded(prompt, 50));
    let prompt = tokens(1, 900);
    let first = ask(prompt.clone());
    assert_eq!(restored(&ask(next_turn(&first, &tokens(2, 50)))), 949);

    let miss = ask([&prompt[..400], &tokens(4, 100)].concat());
    assert_eq!(restored(&miss), 0);
    assert_eq!(miss["jitllm"]["prefix_cache"]["ended"], "no_checkpoint");
    assert_eq!(
        restored(&ask([&prompt[..400], &tokens(5, 100)].concat())),
        400
    );
}

#[test]
fn checkpoints_outlast_a_worker_on_the_disk_and_a_damaged_one_is_a_miss() {
    for family in ["qwen35", "lfm2", "granite4"] {
        let sandbox = sandbox_of(family, json!({}));
        let uncached = sandbox.serve("-no-prefix-cache");
        let server = sandbox.serve("-kv-cache cache");
        let first = server.generate(&greedy(tokens(1, 500), 30));
        server.stop();
        let body = greedy([all_tokens(&first), tokens(2, 40)].concat(), 20);
        let server = sandbox.serve("-kv-cache cache");
        let second = generate(&server, &uncached, &body);
        assert_eq!(restored(&second), 529, "{family}");
        server.stop();

        // An entry is named by the tokens of its own block.
        let late = all_tokens(&second).split_off(512);
        let late: String = late.iter().map(|token| format!("{token:06x}")).collect();
        let checkpoint_bytes = sandbox.info("tiny", "checkpoint_bytes") as usize;
        for folder in fs::read_dir(sandbox.path("cache")).unwrap().flatten() {
            for file in fs::read_dir(folder.path()).into_iter().flatten().flatten() {
                let mut bytes = fs::read(file.path()).unwrap();
                let name = file.file_name().into_string().unwrap();
                if late.contains(name.trim_end_matches(".kv")) && bytes.len() >= checkpoint_bytes {
                    *bytes.last_mut().unwrap() ^= 1;
                    fs::write(file.path(), bytes).unwrap();
                }
            }
        }
        let reply = generate(&sandbox.serve("-kv-cache cache"), &uncached, &body);
        assert!(restored(&reply) < 529, "{family}");
    }
}

#[test]
fn a_running_sequence_takes_its_state_to_a_gpu_and_back() {
    for family in ["qwen35", "lfm2", "granite4", "gemma4-edge"] {
        let sandbox = sandbox_of(family, json!({}));
        let cpu = sandbox.serve("");
        let on_gpu = sandbox.with_adapters(1).env("JITLLM_GPU_FEATURES", "-f16");
        let server = on_gpu.serve("-load tiny -devices vulkan:0 -gpu-layers 0 -speculate off");
        let body = greedy(tokens(1, 100), 1200);
        let call = server.send_until("moving", &body, "decode");
        // A fast CPU would otherwise finish the reply first.
        let frozen = Frozen::new(server.worker_pid());
        let place = server.cli("place -model tiny -gpu-layers 99");
        server.wait_for_saved_placement();
        drop(frozen);
        place.ok();
        server.cli("place -model tiny -gpu-layers 2").ok();
        let reply = call.reply().ok();
        assert_contains(string(&reply["jitllm"]["warnings"][0]), &["blocks moved"]);
        assert_eq!(reply["jitllm"]["preemptions"], 0);
        assert!(cpu.difference_from(&body, &reply) < 0.02, "{family}");

        let next = greedy(tokens(3, 200), 4);
        server.generate(&next);
        assert!(
            server.difference_from(&next, &cpu.generate(&next)) < 0.01,
            "{family}"
        );
        assert_eq!(restored(&server.generate(&next)), 199);
    }
}
