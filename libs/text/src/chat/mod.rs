//! Renders chats with a model's Jinja template, keeping client text apart from control tokens.

mod habits;
mod jinja;
mod locate;
mod marks;
mod probes;
mod tojson;

use std::collections::BTreeSet;
use std::ops::Range;

use jitllm_container::TextSpec;
use serde_json::{Map, Value};

use self::habits::Habits;
use self::jinja::Program;
use crate::{CallFormat, Error, Part, Thinking, Tokenizer};

#[derive(Clone, Debug)]
pub struct Chat {
    /// Objects with a string `role`, a string `content` and maybe other fields.
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub add_generation_prompt: bool,
    /// Further template variables, such as `enable_thinking`. Their strings are client text too.
    pub variables: Map<String, Value>,
    /// The time that `strftime_now` reports.
    pub now: jiff::ZonedDateTime,
}

#[derive(Clone, Debug)]
pub struct Rendered {
    /// Text appended here is encoded as client text. Any other edit invalidates the spans.
    pub text: String,
    /// The control tokens that the template wrote, in order.
    controls: Vec<Range<usize>>,
    pub(crate) parts: Vec<(Range<usize>, Part)>,
}

impl Rendered {
    pub(crate) fn template_wrote(&self, bytes: Range<usize>) -> bool {
        let index = self
            .controls
            .partition_point(|control| control.end <= bytes.start);
        self.controls
            .get(index)
            .is_some_and(|control| control.start <= bytes.start && bytes.end <= control.end)
    }
}

pub struct ChatTemplate {
    program: Program,
    /// Control tokens that the template puts together from pieces, as in `'<|' + role + '|>'`.
    assembled: BTreeSet<String>,
    source: String,
    habits: Habits,
}

impl ChatTemplate {
    pub fn new(source: &str, spec: &TextSpec, tokenizer: &Tokenizer) -> Result<Self, Error> {
        let source = source
            .trim_start_matches('\u{feff}')
            .replace("\r\n", "\n")
            .replace('\r', "\n");
        let source = marks::escape(&source);
        let named_tokens: Vec<_> = [("bos_token", spec.bos), ("eos_token", spec.eos)]
            .into_iter()
            .filter_map(|(name, id)| {
                let text = String::from_utf8_lossy(tokenizer.token_bytes(id?));
                Some((name, marks::mark(&text, tokenizer, &BTreeSet::new())))
            })
            .collect();
        let compile = |assembled: BTreeSet<String>| {
            let program =
                Program::compile(&marks::mark(&source, tokenizer, &assembled), &named_tokens)?;
            Ok::<_, Error>(Self {
                program,
                assembled,
                source: source.to_string(),
                habits: Habits::default(),
            })
        };
        let template = compile(BTreeSet::new())?;
        let assembled = template.find_assembled_tokens(tokenizer);
        let template = if assembled.is_empty() {
            template
        } else {
            compile(assembled)?
        };
        let habits = Habits::of(&source, |chat| {
            template.render(chat).ok().map(|rendered| rendered.text)
        });
        Ok(Self { habits, ..template })
    }

    pub fn call_format(&self) -> Option<CallFormat> {
        self.habits.format
    }

    /// Renders a client's chat so that nothing in it is lost, or refuses it. With `continues`, the prompt ends
    /// within the last message.
    pub fn prompt(&self, mut chat: Chat, continues: bool) -> Result<(Rendered, Thinking), Error> {
        const END: &str = "\u{fdd4}";
        self.habits.adapt(&mut chat)?;
        if let Some(Value::String(last)) = chat
            .messages
            .last_mut()
            .and_then(|last| last.get_mut("content"))
            .filter(|_| continues)
        {
            last.push_str(END);
        }
        let mut rendered = self.render(&chat)?;
        if continues {
            rendered
                .text
                .truncate(rendered.text.rfind(END).ok_or(Error::CannotContinue)?);
        }
        let thinking = Thinking::after(&rendered.text, &self.source);
        Ok((rendered, thinking))
    }

    pub fn render(&self, chat: &Chat) -> Result<Rendered, Error> {
        let (text, controls) = marks::unmark(&self.program.run(chat)?, &self.assembled);
        let mut rendered = Rendered {
            text,
            controls,
            parts: Vec::new(),
        };
        rendered.parts = locate::parts(&rendered, chat);
        Ok(rendered)
    }

    /// Fails if no ordinary chat comes through the template, although it compiles.
    pub fn try_out(&self) -> Result<(), String> {
        let render = |chat: Chat| match self.render(&chat) {
            Ok(rendered) if rendered.text.contains(probes::CONTENT) => Ok(()),
            Ok(_) => Err(
                "the template leaves out what messages say; make it write each one's `content`"
                    .into(),
            ),
            Err(error) => Err(error.to_string()),
        };
        probes::chats()
            .into_iter()
            .map(render)
            .reduce(|earlier, later| later.or(earlier))
            .unwrap_or(Ok(()))
    }

    /// In a harmless chat, a control token without marks can only have been assembled by the template.
    fn find_assembled_tokens(&self, tokenizer: &Tokenizer) -> BTreeSet<String> {
        let mut assembled = BTreeSet::new();
        for rendered in probes::chats()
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
