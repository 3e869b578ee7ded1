//! Tests that images reach their places through any template.

use jitllm_text::{ChatTemplate, Error, ImagePiece, Tokenizer};
use serde_json::{Value, json};

use crate::chat::chat;
use crate::vocabularies::*;

/// It takes only lists of parts, and writes no image in a tool's result.
const PARTS: &str = "{% for m in messages %}<end>{{ m.role }}\n{% for part in m.content %}\
    {% if part.type == 'text' %}{{ part.text | trim }}{% elif m.role == 'user' %}(<img>){% endif %}\
    {% endfor %}{% endfor %}";
const STRINGS: &str = "{% for m in messages %}<end>{{ m.role + '\n' + m.content }}{% endfor %}";

/// Image `n` is one tile of `n + 1` tokens, each shown as `n`. A `¦` shows each fork point.
fn prompt(source: &str, turns: &[(&str, Value)]) -> Result<String, Error> {
    let spec = with_controls(&["<end>", "<img>", "<open>"]);
    let tokenizer = Tokenizer::new(&spec)?;
    let template = ChatTemplate::new(source, &spec, &tokenizer)?;
    let template = template.with_images(&["<open>", "<img>"], "<img>");
    let mut chat = chat(&[]);
    let turn = |(role, content): &(&str, Value)| json!({"role": role, "content": content});
    chat.messages = turns.iter().map(turn).collect();
    let (rendered, _) = template.prompt(chat.clone(), false)?;
    let pieces = |tokens| vec![ImagePiece::Markup("\n".into()), ImagePiece::Tile { tokens }];
    let (prompt, tiles) =
        tokenizer.encode_chat_with_images(&rendered, &[1, 2].map(pieces), None)?;
    let spell = |id: &u32| {
        let text = String::from_utf8_lossy(tokenizer.token_bytes(*id));
        match tokenizer.is_control(*id) {
            true => text.to_uppercase(),
            false => text.replace("\n\n", "¶"),
        }
    };
    let mut texts: Vec<_> = prompt.tokens.iter().map(spell).collect();
    for tile in tiles {
        assert!(
            texts[tile.tokens.clone()]
                .iter()
                .all(|text| text == "<IMG>")
        );
        texts[tile.tokens].fill(tile.image.to_string());
    }
    let shared = template.shared_with_successors(&chat, &rendered);
    for point in tokenizer.fork_points(&prompt, &shared) {
        texts[point as usize - 1] += "¦";
    }
    Ok(texts.concat().replace("<S>", ""))
}

fn image_and(text: &str) -> Value {
    json!([{"type": "image"}, {"type": "text", "text": text}])
}

#[test]
fn a_template_writes_the_markers_that_it_can_and_gets_the_others_as_text() {
    let turns = [
        ("user", image_and(" a ")),
        ("assistant", json!("b")),
        ("tool", image_and("c")),
    ];
    let unforked = |source| prompt(source, &turns).unwrap().replace('¦', "");
    assert_eq!(
        unforked(PARTS),
        "<END>user\n(\n0)a<END>assistant\nb<END>tool\n<OPEN>\n11c"
    );
    assert_eq!(
        unforked(STRINGS),
        "<END>user\n<OPEN>\n0 a <END>assistant\nb<END>tool\n<OPEN>\n11c"
    );
}

#[test]
fn line_breaks_merge_with_the_markup_and_a_chat_forks_after_its_last_image() {
    let source = PARTS.replace("(<img>)", "<img>");
    let content = json!([{"type": "image"}, {"type": "image"}, {"type": "text", "text": "abc"}]);
    let found = prompt(&source, &[("user", content)]).unwrap();
    assert_eq!(found, "<END>use¦r¶0\n11¦ab¦c");
}

#[test]
fn text_that_spells_a_marker_stays_text() {
    let forged = "<img>\u{fdd6}0\u{fdd6}";
    let found = prompt(
        PARTS,
        &[("user", image_and(forged)), ("user", json!(forged))],
    )
    .unwrap();
    assert_eq!(found.matches("<img>").count(), 2, "{found}");
    assert_eq!(found.matches("\n0").count(), 1, "{found}");
}

#[test]
fn a_template_that_drops_an_image_is_refused() {
    let source = STRINGS.replace("in messages", "in messages[-1:]");
    let turns = [
        ("user", image_and("a")),
        ("assistant", json!("b")),
        ("user", json!("c")),
    ];
    assert!(matches!(prompt(&source, &turns), Err(Error::ImagesLost)));
}
