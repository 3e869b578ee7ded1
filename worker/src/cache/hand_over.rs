//! Moves a sequence's state from one worker to another, a step's worth at a time.

use jitllm_model::{BLOCK_TOKENS, GroupBlock, NO_BLOCK, StateSpec};

use super::CacheManager;
use super::store::{BlockStore, Prefix, Restored};

/// The state that one step has added to a sequence.
#[derive(Clone, Default)]
pub struct Parcel {
    /// With it, the state covers so many tokens.
    pub end: usize,
    /// By group, and then by index.
    pub pieces: Vec<Piece>,
    pub is_last: bool,
}

impl Parcel {
    /// Ends a hand-over early.
    pub const NO_MORE: Self = Self {
        end: 0,
        pieces: Vec::new(),
        is_last: true,
    };
}

/// One KV block, and where it lies between the two workers.
#[derive(Clone, Copy)]
pub struct Piece {
    pub group: usize,
    /// In the group's table, or in its recurrent state.
    pub index: usize,
    pub offset: u64,
    pub checksum: u64,
}

impl CacheManager {
    /// The blocks, each with its index, that take a receiver from `have` tokens to the `end` of a
    /// step that has run and is not yet committed.
    pub fn blocks_to_send(&self, id: u64, have: usize, end: usize) -> Vec<(usize, GroupBlock)> {
        let Some(state) = self.sequences.get(&id) else {
            return Vec::new();
        };
        let has_state = end == state.len || state.checkpoints.contains(&end);
        let mut blocks = Vec::new();
        for (group, table) in state.tables.iter().enumerate() {
            let (first, own) = match self.layout.groups()[group].state {
                StateSpec::Recurrent(_) if has_state => (0, &table[table.len() / 2..]),
                StateSpec::Recurrent(_) => continue,
                _ => (have / BLOCK_TOKENS, &table[..end.div_ceil(BLOCK_TOKENS)]),
            };
            let held = own.iter().enumerate().skip(first);
            let held = held.filter(|(_, block)| **block != NO_BLOCK);
            blocks.extend(held.map(|(index, &block)| (index, GroupBlock { group, block })));
        }
        blocks
    }

    /// Whether a sequence can go on from any token of a cached prefix.
    pub fn can_resume_anywhere(&self) -> bool {
        let mut states = self.layout.groups().iter().map(|group| group.state);
        states.all(|state| matches!(state, StateSpec::Full(_)))
    }

    /// Takes in a parcel for a sequence that has `all` these tokens, from its piece `next` on.
    /// Returns the committed tokens. After a miss, see [`Self::has_its_windows`].
    pub fn receive(
        &mut self,
        id: u64,
        all: Prefix,
        parcel: &Parcel,
        next: &mut usize,
        store: &mut impl BlockStore,
    ) -> Restored {
        let Some(state) = self.sequences.get(&id) else {
            return Restored::Miss;
        };
        let committed = state.committed;
        if parcel.end <= committed {
            return Restored::UpTo(committed);
        }
        if parcel.end >= all.tokens.len() || !self.make_way(id, parcel) {
            return Restored::Miss;
        }
        let paged = self.layout.paged_groups().len();
        while let Some(piece) = parcel.pieces.get(*next) {
            let group = piece.group;
            let table = &self.tables(id)[group];
            let block = match group < paged {
                true if piece.index < committed / BLOCK_TOKENS => None,
                true => Some(table[piece.index]),
                false => Some(table[table.len() / 2 + piece.index]),
            };
            match block.map(|block| store.receive(piece, GroupBlock { group, block })) {
                None | Some(Restored::UpTo(_)) => *next += 1,
                Some(other) => return other,
            }
        }
        let has_state = parcel.pieces.last().is_some_and(|last| last.group >= paged);
        if !has_state && !self.can_cut_steps() {
            self.sequences
                .entry(id)
                .and_modify(|state| state.restored = parcel.end);
            return Restored::UpTo(committed);
        }
        if has_state && self.reuses_prefixes {
            self.add_checkpoint(id, parcel.end);
        }
        self.commit(id, all.first(parcel.end), store);
        self.reserve(id, all.tokens.len());
        Restored::UpTo(parcel.end)
    }

    /// Gives the sequence a block for each piece. False if there is a gap before the parcel, or no
    /// room for it.
    fn make_way(&mut self, id: u64, parcel: &Parcel) -> bool {
        let Some(state) = self.sequences.get_mut(&id) else {
            return false;
        };
        let filled = state.committed.max(state.restored) / BLOCK_TOKENS;
        let groups = self.layout.groups().iter().zip(&mut state.tables);
        for (index, (group, table)) in groups.enumerate() {
            if let StateSpec::Recurrent(_) = group.state {
                if super::recurrent::reserve(&mut self.pool, table) {
                    continue;
                }
                return false;
            }
            let Some(first) = parcel.pieces.iter().find(|piece| piece.group == index) else {
                return false;
            };
            if first.index > filled {
                // The sender started from its cache, and no longer had what the window had left.
                if first.index > group.state.first_block(parcel.end) {
                    return false;
                }
                table.resize(table.len().max(first.index), NO_BLOCK);
                for block in table[..first.index]
                    .iter_mut()
                    .filter(|block| **block != NO_BLOCK)
                {
                    self.pool.release(std::mem::replace(block, NO_BLOCK), true);
                }
            }
            while table.len() * BLOCK_TOKENS < parcel.end {
                let Some(block) = self.pool.allocate() else {
                    return false;
                };
                table.push(block);
            }
        }
        true
    }

    /// False if a window has let go of its blocks for a parcel that then failed to come whole.
    pub fn has_its_windows(&self, id: u64) -> bool {
        let committed = self.sequences.get(&id).map_or(0, |state| state.committed);
        let mut groups = self.layout.paged_groups().iter().zip(self.tables(id));
        groups
            .all(|(group, table)| !table[group.state.first_block(committed)..].contains(&NO_BLOCK))
    }
}
