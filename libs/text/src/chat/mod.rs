//! Renders chats with a model's Jinja template, keeping client text apart from control tokens.

mod adapt;
mod capabilities;
mod content;
mod control_marks;
mod forks;
mod jinja;
mod locate;
mod probe_chats;
mod python;
mod reply_shape;
mod template_file;
mod tojson;
mod tool_text;

use std::collections::BTreeSet;
use std::ops::Range;

use jitllm_container::TextSpec;
use serde_json::{Value, json};

use self::capabilities::Capabilities;
use self::content::ContentShape;
use self::jinja::CompiledTemplate;
pub use self::template_file::TemplateFile;
use crate::error::Error;
use crate::prompt::{Chat, Rendered};
use crate::reply::{CallFormat, Thinking};
use crate::tokenizer::Tokenizer;

/// Follows the text of a message that is to be continued, to show where the prompt must end.
const CONTINUE_HERE: &str = "\u{fdd4}";

pub struct ChatTemplate {
    program: CompiledTemplate,
    /// Control tokens that the template puts together from pieces, as in `'<|' + role + '|>'`.
    assembled: BTreeSet<String>,
    source: String,
    capabilities: Capabilities,
    content: ContentShape,
    /// The token that shows where an image is, if the model sees.
    image_anchor: Option<&'static str>,
}

impl ChatTemplate {
    pub fn new(source: &str, spec: &TextSpec, tokenizer: &Tokenizer) -> Result<Self, Error> {
        let source = source
            .trim_start_matches('\u{feff}')
            .replace("\r\n", "\n")
            .replace('\r', "\n");
        let source = control_marks::escape(&source);
        let named_tokens: Vec<_> = [("bos_token", spec.bos), ("eos_token", spec.eos)]
            .into_iter()
            .filter_map(|(name, id)| {
                let text = String::from_utf8_lossy(tokenizer.token_bytes(id?));
                Some((
                    name,
                    control_marks::mark(&text, tokenizer, &BTreeSet::new()),
                ))
            })
            .collect();
        let compile = |assembled: BTreeSet<String>| {
            let program = CompiledTemplate::compile(
                &control_marks::mark(&source, tokenizer, &assembled),
                &named_tokens,
            )?;
            Ok::<_, Error>(Self {
                content: ContentShape::detect(|chat| program.run(chat).ok()),
                image_anchor: None,
                program,
                assembled,
                source: source.to_string(),
                capabilities: Capabilities::default(),
            })
        };
        let template = compile(BTreeSet::new())?;
        let assembled = template.find_assembled_tokens(tokenizer);
        let template = if assembled.is_empty() {
            template
        } else {
            compile(assembled)?
        };
        let capabilities = Capabilities::detect(&source, |chat| {
            template.render(chat).ok().map(|rendered| rendered.text)
        });
        Ok(Self {
            capabilities,
            ..template
        })
    }

    /// Lets chats hold images. `written` is what the family's own template writes for one, and is
    /// written in this one's stead where it cannot. `anchor` is one of those tokens.
    pub fn with_images(self, written: &[&str], anchor: &'static str) -> Self {
        let run = |chat: &Chat| self.program.run(chat).ok();
        Self {
            content: self.content.with_images(written, anchor, run),
            image_anchor: Some(anchor),
            ..self
        }
    }

    pub fn call_format(&self) -> Option<CallFormat> {
        self.capabilities.call_format
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    pub fn reads_effort(&self) -> bool {
        self.capabilities.effort_variable
    }

    /// Whether a chat with tools can be rendered, and its calls read.
    pub fn takes_tools(&self) -> bool {
        let turn = json!({"role": "user", "content": "a"});
        let chat = probe_chats::chat(vec![turn], vec![probe_chats::tool("f")]);
        self.call_format().is_some() && self.prompt(chat, false).is_ok()
    }

    /// Whether a reply may start with reasoning, if a request asks for that.
    pub fn can_think(&self) -> bool {
        let mut chat = probe_chats::chat(vec![json!({"role": "user", "content": "a"})], vec![]);
        chat.variables.insert("enable_thinking".into(), true.into());
        self.prompt(chat, false)
            .is_ok_and(|(_, thinking)| thinking != Thinking::Off)
    }

    /// Renders a client's chat so that nothing in it is lost, or refuses it. With `continues`, the
    /// prompt ends within the last message, so that the model goes on with that message.
    pub fn prompt(&self, chat: Chat, continues: bool) -> Result<(Rendered, Thinking), Error> {
        let mut rendered = self.render_escaped(&self.adapt(chat, continues)?)?;
        if continues {
            let end = rendered.text.rfind(CONTINUE_HERE);
            let end = end.ok_or(Error::CannotContinue)?;
            if rendered.images.iter().any(|(anchor, _)| anchor.end > end) {
                return Err(Error::CannotContinue);
            }
            rendered.text.truncate(end);
        }
        let thinking = Thinking::after(&rendered.text, continues, &self.source, self.call_format());
        Ok((rendered, thinking))
    }

    fn adapt(&self, mut chat: Chat, continues: bool) -> Result<Chat, Error> {
        control_marks::escape_chat(&mut chat);
        content::flatten(&mut chat);
        self.capabilities.adapt(&mut chat)?;
        if continues
            && let Some(message) = chat.messages.last_mut()
            && let Some(Value::String(last)) = message.get_mut("content")
        {
            last.push_str(CONTINUE_HERE);
        }
        self.capabilities.reply_shape.apply(&mut chat);
        Ok(chat)
    }

    /// How many bytes of `prompt`, which `chat` gave, each of its likely successors starts with: a
    /// new conversation, another last question, the next question, and the next call of a tool.
    /// Another question about the last image is one more.
    pub fn shared_with_successors(&self, chat: &Chat, prompt: &Rendered) -> Vec<usize> {
        let shared = |successor| {
            let marked = self.run(&self.adapt(successor, false).ok()?).ok()?;
            let (text, _) = control_marks::unmark(&marked, &self.assembled);
            Some(forks::shared_bytes(&prompt.text, &text))
        };
        let after_images = prompt.images.last().map(|(anchor, _)| anchor.end);
        let all = forks::likely_successors(chat).filter_map(shared);
        all.chain(after_images).collect()
    }

    /// Renders a chat just as it is, even if the template then drops a part of it.
    pub fn render(&self, chat: &Chat) -> Result<Rendered, Error> {
        let mut chat = chat.clone();
        control_marks::escape_chat(&mut chat);
        self.render_escaped(&chat)
    }

    fn run(&self, chat: &Chat) -> Result<String, Error> {
        self.program.run(&self.content.apply(chat))
    }

    fn render_escaped(&self, chat: &Chat) -> Result<Rendered, Error> {
        let (text, controls) = control_marks::unmark(&self.run(chat)?, &self.assembled);
        let mut rendered = Rendered {
            text,
            controls,
            ..Rendered::default()
        };
        let numbers = content::image_numbers(chat);
        if !numbers.is_empty() {
            let is_anchor =
                |bytes: &&Range<usize>| Some(&rendered.text[(*bytes).clone()]) == self.image_anchor;
            let anchors: Vec<_> = rendered
                .controls
                .iter()
                .filter(is_anchor)
                .cloned()
                .collect();
            if anchors.len() != numbers.len() {
                return Err(Error::ImagesLost);
            }
            rendered.images = anchors.into_iter().zip(numbers).collect();
        }
        rendered.parts = locate::parts(&rendered, chat);
        Ok(rendered)
    }

    /// Fails if no ordinary chat comes through the template, although it compiles.
    pub fn check_renders(&self) -> Result<(), String> {
        let render = |chat: Chat| match self.render(&chat) {
            Ok(rendered) if rendered.text.contains(probe_chats::CONTENT) => Ok(()),
            Ok(_) => Err(
                "the template leaves out what messages say; make it write each one's `content`"
                    .into(),
            ),
            Err(error) => Err(error.to_string()),
        };
        probe_chats::chats()
            .into_iter()
            .map(render)
            .reduce(|earlier, later| later.or(earlier))
            .unwrap_or(Ok(()))
    }

    /// The probe chats hold no control tokens. So an unmarked one in their output can only have
    /// been assembled by the template.
    fn find_assembled_tokens(&self, tokenizer: &Tokenizer) -> BTreeSet<String> {
        let mut assembled = BTreeSet::new();
        for rendered in probe_chats::chats()
            .iter()
            .filter_map(|chat| self.render(chat).ok())
        {
            let controls = tokenizer.find_controls(&rendered.text).into_iter();
            let unmarked = controls.filter(|bytes| !rendered.template_wrote(bytes.clone()));
            assembled.extend(unmarked.map(|bytes| rendered.text[bytes].to_owned()));
        }
        assembled
    }
}
