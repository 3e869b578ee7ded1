//! Tests each family's published chat template against transformers. See
//! scripts/make-template-references.py for how to run it.

#[path = "text/matcher.rs"]
mod matcher;
#[expect(dead_code, reason = "the other test binary uses the rest")]
#[path = "text/vocabularies.rs"]
mod vocabularies;

use std::sync::LazyLock;

use jitllm_text::{
    Chat, ChatTemplate, EncodeOptions, Fragment, ReplyConstraints, ReplyReader, Tokenizer, Tool,
};
use serde_json::{Value, json};

static REFERENCES: LazyLock<Value> = LazyLock::new(|| {
    let path =
        std::env::var("TEMPLATE_REFERENCES").expect("TEMPLATE_REFERENCES names the references");
    std::fs::read_to_string(path).unwrap().parse().unwrap()
});

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

fn string(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn chat(case: &Value) -> Chat {
    let noon = format!("{}T12:00:00Z", string(&REFERENCES["date"]));
    Chat {
        messages: list(&case["messages"]).into(),
        tools: list(&case["tools"]).into(),
        add_generation_prompt: true,
        variables: case["variables"].as_object().unwrap().clone(),
        now: noon
            .parse::<jiff::Timestamp>()
            .unwrap()
            .to_zoned_datetime(jiff::tz::TimeZone::UTC),
    }
}

/// Calls `check` with each template's name, and each of its cases under `key`.
fn for_each_case(key: &str, check: impl Fn(&str, &ChatTemplate, &Tokenizer, &Value)) {
    assert!(!list(&REFERENCES["templates"]).is_empty());
    for reference in list(&REFERENCES["templates"]) {
        let controls: Vec<_> = list(&reference["controls"]).iter().map(string).collect();
        let spec = vocabularies::with_controls(&controls);
        let tokenizer = Tokenizer::new(&spec).unwrap();
        let template = ChatTemplate::new(string(&reference["source"]), &spec, &tokenizer).unwrap();
        for case in list(&reference[key]) {
            check(string(&reference["name"]), &template, &tokenizer, case);
        }
    }
}

#[test]
fn prompts_have_the_text_and_the_tokens_of_transformers() {
    for_each_case("prompts", |name, template, tokenizer, case| {
        let (rendered, _) = template.prompt(chat(case), false).expect(name);
        assert_eq!(rendered.text, string(&case["text"]), "{name}");
        let options = EncodeOptions {
            add_bos: false,
            parse_control: true,
        };
        let whole = tokenizer.encode(&rendered.text, options).unwrap();
        assert!(
            tokenizer.encode_chat(&rendered).unwrap().tokens == whole,
            "{name}"
        );
    });
}

#[test]
fn the_next_turn_shares_a_fork_point_near_where_it_parts() {
    for_each_case("prompts", |name, template, tokenizer, case| {
        let encode = |chat: &Chat| {
            let (rendered, _) = template.prompt(chat.clone(), false).unwrap();
            let prompt = tokenizer.encode_chat(&rendered).unwrap();
            let shared = template.shared_with_successors(chat, &rendered);
            (tokenizer.fork_points(&prompt, &shared), prompt.tokens)
        };
        let mut chat = chat(case);
        let (points, tokens) = encode(&chat);
        chat.messages
            .push(json!({"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}));
        chat.messages
            .push(json!({"role": "user", "content": "Why?"}));
        let (_, next) = encode(&chat);
        let shared = tokens.iter().zip(&next).take_while(|(a, b)| a == b).count() as u32;
        let is_near = |point: &u32| (shared.saturating_sub(2)..=shared).contains(point);
        assert!(
            points.iter().any(is_near),
            "{name}: {points:?} and {shared}"
        );
    });
}

#[test]
fn a_call_as_the_template_writes_it_is_read_back_and_can_be_forced() {
    for_each_case("replies", |name, template, _, case| {
        let (_, thinking) = template.prompt(chat(case), false).expect(name);
        let format = template.call_format().expect(name);
        let function = &case["tools"][0]["function"];
        let tools = [Tool {
            name: string(&function["name"]).into(),
            parameters: function["parameters"].clone(),
            strict: true,
        }];
        let reply = string(&case["text"]);
        let mut reader = ReplyReader::new(thinking, Some(format), tools.clone().into(), false);
        let mut fragments: Vec<_> = reply
            .split_inclusive(|_| true)
            .flat_map(|piece| reader.push(piece))
            .collect();
        fragments.extend(reader.finish(false));
        let [mut reasoning, mut content, mut called, mut arguments] = Default::default();
        for fragment in fragments {
            match fragment {
                Fragment::Reasoning(text) => String::push_str(&mut reasoning, &text),
                Fragment::Content(text) => content += &text,
                Fragment::Call(text) => called += &text,
                Fragment::Arguments(text) => arguments += &text,
            }
        }
        let thought = string(&case["turn"]["reasoning_content"]);
        let thought = if reply.contains(thought) { thought } else { "" };
        assert_eq!([&*reasoning, &*content], [thought, ""], "{name}: {reply}");
        let call = json!({"name": called, "arguments": arguments.parse::<Value>().expect(name)});
        assert_eq!(call, case["turn"]["tool_calls"][0]["function"], "{name}");

        let constraints = ReplyConstraints {
            thinking,
            schema: None,
            calls: Some((format, &tools)),
            must_call: true,
            one_call: false,
        };
        let grammar = matcher::compile(&constraints.grammar(&mut Vec::new()).unwrap().unwrap());
        assert!(matcher::accepts(&grammar, reply), "{name}: {reply}");
    });
}
