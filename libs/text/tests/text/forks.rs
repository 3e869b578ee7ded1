//! Tests the places at which the prefix cache is told that conversations fork.

use jitllm_text::{ChatTemplate, Tokenizer};
use serde_json::{Value, json};

use crate::chat::chat;
use crate::vocabularies::*;

/// Like Qwen3.5's, it opens the reasoning itself, and keeps it only since the last question.
const DROPS_REASONING: &str = "{% set ns = namespace(question=0) %}\
    {% for m in messages %}{% if m.role == 'user' %}{% set ns.question = loop.index %}{% endif %}\
    {% endfor %}{% for m in messages %}\
    {{ '<|assistant|>' if m.role == 'assistant' else '<|user|>' }}\
    {% if m.role == 'assistant' and loop.index > ns.question %}\
    <think>{{ m.reasoning_content }}</think>{% endif %}\
    {{ m.content }}<|end|>{% endfor %}\
    {% if add_generation_prompt %}<|assistant|><think>{% endif %}";

/// The prompt, with `¦` at each fork point.
fn forks(source: &str, turns: &[(&str, &str)]) -> String {
    let spec = byte_bpe("qwen2");
    let tokenizer = Tokenizer::new(&spec).unwrap();
    let template = ChatTemplate::new(source, &spec, &tokenizer).unwrap();
    let mut chat = chat(turns);
    let is_reply = |message: &&mut Value| message["role"] == "assistant";
    for reply in chat.messages.iter_mut().filter(is_reply) {
        reply["reasoning_content"] = json!("R");
    }
    let (rendered, _) = template.prompt(chat.clone(), false).unwrap();
    let prompt = tokenizer.encode_chat(&rendered).unwrap();
    let shared = template.shared_with_successors(&chat, &rendered);
    let mut pieces = Vec::new();
    let mut start = 0;
    for point in tokenizer.fork_points(&prompt, &shared) {
        assert!(point as usize > start);
        pieces.push(&prompt.tokens[start..point as usize]);
        start = point as usize;
    }
    pieces.push(&prompt.tokens[start..]);
    let text = |tokens: &[u32]| tokenizer.detokenize(tokens, true, |_| {});
    pieces.into_iter().map(text).collect::<Vec<_>>().join("¦")
}

#[test]
fn a_chat_forks_after_its_system_turn_and_around_its_last_question() {
    let turns = [
        ("system", "S"),
        ("user", "A"),
        ("assistant", "B"),
        ("user", "C"),
    ];
    assert_eq!(
        forks(DROPS_REASONING, &turns),
        "<s><|user|>S<|end|><|user|>¦A<|end|><|assistant|>B<|end|>\
         <|user|>¦C<|end|><|assistant|>¦<think>"
    );
}

#[test]
fn a_tool_step_forks_where_the_next_question_will_drop_reasoning_and_at_its_end() {
    let turns = [("user", "A"), ("assistant", "B"), ("tool", "C")];
    assert_eq!(
        forks(DROPS_REASONING, &turns),
        "<s><|user|>¦A<|end|><|assistant|>¦<think>R</think>B<|end|>\
         <|user|>C<|end|>¦<|assistant|><think>"
    );
}

#[test]
fn a_token_that_could_merge_with_the_next_text_is_left_out() {
    let source = "{% for m in messages %}{{ m.role[0] }}:\n{{ m.content }};{% endfor %}\
        {{ 'a:\n' if add_generation_prompt }}";
    assert_eq!(forks(source, &[("user", "é")]), "<s>u:¦\né;a:¦\n");
}

#[test]
fn a_successor_that_the_template_refuses_gives_no_fork() {
    let source = "{{ raise_exception('one') if messages[1] }}<|user|>{{ messages[0].content }}";
    assert_eq!(forks(source, &[("user", "A")]), "<s><|user|>¦A");
}
