//! Builds a reply as a list of content blocks, which is how Anthropic's and the Responses API see
//! it.

use jitllm_text::Fragment;

use super::reply::new_id;
use crate::generation::Delta;
use crate::generation::choice::Finish;

#[derive(PartialEq)]
pub enum BlockKind {
    Reasoning,
    Content,
    /// This has the tool's name.
    Call(String),
}

pub struct ContentBlock {
    pub kind: BlockKind,
    /// Each API adds its own prefix to this.
    pub id: String,
    pub text: String,
}

/// This says what happened to the content block with this index.
pub enum BlockChange {
    Opened(usize),
    Grew(usize, String),
    Closed(usize),
}

#[derive(Default)]
pub struct ContentBlocks {
    pub all: Vec<ContentBlock>,
    pub finish: Option<Finish>,
}

impl ContentBlocks {
    /// A reply ends with at least one block.
    pub fn push(&mut self, delta: Delta) -> Vec<BlockChange> {
        let mut changes = Vec::new();
        for fragment in delta.fragments {
            let (kind, text) = match fragment {
                Fragment::Reasoning(text) => (Some(BlockKind::Reasoning), text),
                Fragment::Content(text) => (Some(BlockKind::Content), text),
                Fragment::Call(name) => (Some(BlockKind::Call(name)), String::new()),
                Fragment::Arguments(text) => (None, text),
            };
            let is_new = |kind: &BlockKind| {
                matches!(kind, BlockKind::Call(_))
                    || self.all.last().is_none_or(|last| last.kind != *kind)
            };
            if let Some(kind) = kind.filter(is_new) {
                self.open(kind, &mut changes);
            }
            if let Some(last) = self.all.last_mut().filter(|_| !text.is_empty()) {
                last.text += &text;
                changes.push(BlockChange::Grew(self.all.len() - 1, text));
            }
        }
        self.finish = delta.finish;
        if self.finish.is_some() {
            if self.all.is_empty() {
                self.open(BlockKind::Content, &mut changes);
            }
            changes.push(BlockChange::Closed(self.all.len() - 1));
        }
        changes
    }

    fn open(&mut self, kind: BlockKind, changes: &mut Vec<BlockChange>) {
        changes.extend(self.all.len().checked_sub(1).map(BlockChange::Closed));
        changes.push(BlockChange::Opened(self.all.len()));
        self.all.push(ContentBlock {
            kind,
            id: new_id(""),
            text: String::new(),
        });
    }
}
