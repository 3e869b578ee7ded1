//! KV pages: who holds them, and which tokens each one's keys and values stand for.
//!
//! Each owner's written pages form a tree, in which a page's parent holds the 32 tokens before its own. Full pages
//! are shared. A page that matches only in part is copied, which makes reuse exact to the token.

use std::collections::{BTreeMap, BTreeSet};

use jitllm_cpu::attention::PAGE_TOKENS;

use super::Prefix;

const NO_TOKEN: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Parent {
    Root { owner: u64 },
    Page(u32),
}

impl Parent {
    fn after(owner: u64, ancestors: &[u32]) -> Self {
        ancestors
            .last()
            .map_or(Self::Root { owner }, |page| Self::Page(*page))
    }
}

/// In this order, the page that shares the most with some tokens is a neighbour of their own label.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Label {
    parent: Parent,
    tokens: [u32; PAGE_TOKENS],
    page: u32,
}

impl Label {
    fn new(parent: Parent, tokens: &[u32], page: u32) -> Self {
        Self {
            parent,
            tokens: std::array::from_fn(|i| tokens.get(i).copied().unwrap_or(NO_TOKEN)),
            page,
        }
    }

    fn tokens(&self) -> &[u32] {
        &self.tokens[..self.tokens.partition_point(|token| *token != NO_TOKEN)]
    }
}

#[derive(Clone, Default)]
struct Page {
    holders: u32,
    label: Option<Label>,
    /// The page's key in `unheld`, while it has no holder.
    released_at: u64,
}

/// The longest known start of some tokens.
#[derive(Default)]
pub struct Match {
    pub full: Vec<u32>,
    /// A further page, and how many of its tokens match.
    pub partial: Option<(u32, usize)>,
}

impl Match {
    pub fn tokens(&self) -> usize {
        self.full.len() * PAGE_TOKENS + self.partial.map_or(0, |(_, len)| len)
    }
}

#[derive(Default)]
pub struct Pages {
    pages: Vec<Page>,
    free: Vec<u32>,
    /// Kept only for reuse, least recently used first. A page always comes before its parent.
    unheld: BTreeMap<u64, u32>,
    labels: BTreeSet<Label>,
    clock: u64,
}

pub fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

impl Pages {
    pub fn grow(&mut self, count: usize) {
        let old = self.pages.len();
        self.pages.resize(old + count, Page::default());
        // Last in line, so that memory that was touched before is used first.
        self.free
            .splice(..0, (old as u32..(old + count) as u32).rev());
    }

    /// Keeps the first `count` pages, and what they cache without the others. No page may be held.
    pub fn truncate(&mut self, count: usize) {
        let is_cut = |page: u32| page as usize >= count;
        for (key, page) in std::mem::take(&mut self.unheld).into_iter().rev() {
            let parent = self.pages[page as usize].label.map(|label| label.parent);
            if is_cut(page)
                || matches!(parent, Some(Parent::Page(parent)) if self.pages[parent as usize].label.is_none())
            {
                self.unlabel(page);
                self.free.push(page);
            } else {
                self.unheld.insert(key, page);
            }
        }
        self.free.retain(|page| !is_cut(*page));
        self.pages.truncate(count);
    }

    /// A pool of just the pages that these chains hold, numbered afresh. Also returns their old numbers.
    pub fn of_chains<'a>(chains: impl Iterator<Item = &'a mut Vec<u32>>) -> (Self, Vec<u32>) {
        let mut pool = Self::default();
        let mut old = Vec::new();
        let mut new = BTreeMap::new();
        for page in chains.flatten() {
            *page = *new.entry(*page).or_insert_with(|| {
                old.push(*page);
                pool.pages.push(Page::default());
                old.len() as u32 - 1
            });
            pool.pages[*page as usize].holders += 1;
        }
        (pool, old)
    }

    pub fn total(&self) -> usize {
        self.pages.len()
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn cached(&self) -> usize {
        self.unheld.len()
    }

    pub fn available(&self) -> usize {
        self.free() + self.cached()
    }

    pub fn holders(&self, page: u32) -> u32 {
        self.pages[page as usize].holders
    }

    pub fn find(&self, Prefix { owner, tokens }: Prefix) -> Match {
        let mut found = Match::default();
        for tokens in tokens.chunks(PAGE_TOKENS) {
            match self.closest(Parent::after(owner, &found.full), tokens) {
                Some((page, PAGE_TOKENS)) => found.full.push(page),
                partial => return Match { partial, ..found },
            }
        }
        found
    }

    fn closest(&self, parent: Parent, tokens: &[u32]) -> Option<(u32, usize)> {
        let probe = Label::new(parent, tokens, 0);
        let neighbours = self
            .labels
            .range(..probe)
            .next_back()
            .into_iter()
            .chain(self.labels.range(probe..).next());
        let shared = neighbours
            .filter(|label| label.parent == parent)
            .map(|l| (l.page, common_prefix(&l.tokens, tokens)));
        shared
            .filter(|(_, len)| *len > 0)
            .max_by_key(|(_, len)| *len)
    }

    /// Its ancestors must be held already.
    pub fn hold(&mut self, page: u32) {
        let entry = &mut self.pages[page as usize];
        if entry.holders == 0 {
            self.unheld.remove(&entry.released_at);
        }
        entry.holders += 1;
    }

    /// A page to write to, evicting the least recently used if none is free.
    pub fn allocate(&mut self) -> Option<u32> {
        let page = self
            .free
            .pop()
            .or_else(|| Some(self.unheld.pop_first()?.1))?;
        self.unlabel(page);
        self.pages[page as usize].holders = 1;
        Some(page)
    }

    /// Records that the last page of `chain` now stands for `tokens`. If that makes it the twin of
    /// another full page, the chain takes that one, whose bits are the same, so that the tree has one branch.
    pub fn publish(&mut self, owner: u64, chain: &mut [u32], tokens: &[u32]) {
        let Some((page, ancestors)) = chain.split_last_mut() else {
            return;
        };
        let parent = Parent::after(owner, ancestors);
        self.unlabel(*page);
        if tokens.len() == PAGE_TOKENS
            && let Some((twin, PAGE_TOKENS)) = self.closest(parent, tokens)
        {
            self.hold(twin);
            self.release(&[std::mem::replace(page, twin)]);
        } else {
            let label = Label::new(parent, tokens, *page);
            self.labels.insert(label);
            self.pages[*page as usize].label = Some(label);
        }
    }

    /// Gives up a chain. From its end, so that no page is evicted before its descendants.
    pub fn release(&mut self, chain: &[u32]) {
        for &page in chain.iter().rev() {
            self.pages[page as usize].holders -= 1;
            if self.holders(page) > 0 {
                continue;
            }
            let Some(label) = self.unlabel(page) else {
                self.free.push(page);
                continue;
            };
            match self.closest(label.parent, label.tokens()) {
                // A sibling has all that this page has, so that one counts as just used.
                Some((sibling, len)) if len == label.tokens().len() => {
                    self.free.push(page);
                    self.mark_used(sibling);
                }
                _ => {
                    self.labels.insert(label);
                    self.pages[page as usize].label = Some(label);
                    self.mark_used(page);
                }
            }
        }
    }

    fn mark_used(&mut self, page: u32) {
        let entry = &mut self.pages[page as usize];
        if entry.holders == 0 {
            self.clock += 1;
            self.unheld
                .remove(&std::mem::replace(&mut entry.released_at, self.clock));
            self.unheld.insert(self.clock, page);
        }
    }

    fn unlabel(&mut self, page: u32) -> Option<Label> {
        self.pages[page as usize]
            .label
            .take()
            .inspect(|label| _ = self.labels.remove(label))
    }
}
