//! A reply as a list of blocks, which is how Anthropic's and the Responses API see it.

use jitllm_text::Fragment;

use super::reply::new_id;
use crate::{Delta, Finish};

#[derive(PartialEq)]
pub enum Kind {
    Reasoning,
    Content,
    /// With the tool's name.
    Call(String),
}

pub struct Block {
    pub kind: Kind,
    /// Without a prefix, which differs among APIs.
    pub id: String,
    pub text: String,
}

/// What happened to the block with this index.
pub enum Change {
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
}

#[derive(Default)]
pub struct Blocks {
    pub all: Vec<Block>,
    pub finish: Option<Finish>,
}

impl Blocks {
    /// A reply ends with at least one block.
    pub fn take(&mut self, delta: Delta) -> Vec<Change> {
        let mut changes = Vec::new();
        for fragment in delta.fragments {
            let (kind, text) = match fragment {
                Fragment::Reasoning(text) => (Some(Kind::Reasoning), text),
                Fragment::Content(text) => (Some(Kind::Content), text),
                Fragment::Call(name) => (Some(Kind::Call(name)), String::new()),
                Fragment::Arguments(text) => (None, text),
            };
            let is_new = |kind: &Kind| {
                matches!(kind, Kind::Call(_))
                    || self.all.last().is_none_or(|last| last.kind != *kind)
            };
            if let Some(kind) = kind.filter(is_new) {
                self.open(kind, &mut changes);
            }
            if let Some(last) = self.all.last_mut().filter(|_| !text.is_empty()) {
                last.text += &text;
                changes.push(Change::Grew(self.all.len() - 1, text));
            }
        }
        self.finish = delta.finish;
        if self.finish.is_some() {
            if self.all.is_empty() {
                self.open(Kind::Content, &mut changes);
            }
            changes.push(Change::Closed(self.all.len() - 1));
        }
        changes
    }

    fn open(&mut self, kind: Kind, changes: &mut Vec<Change>) {
        changes.extend(self.all.len().checked_sub(1).map(Change::Closed));
        changes.push(Change::Opened(self.all.len()));
        self.all.push(Block {
            kind,
            id: new_id(""),
            text: String::new(),
        });
    }
}
