//! Finds the regular expression for all that another does not match. A negative look-ahead needs
//! it, since llguidance's JSON has no `not`.

use std::collections::{BTreeMap, BTreeSet};

use regex_automata::hybrid::dfa::DFA;
use regex_automata::{Anchored, Input, MatchKind};
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Repetition};

/// The result may grow exponentially with the states. Real look-aheads have a few.
const MAX_STATES: usize = 64;
const MAX_EDGE_BYTES: usize = 4096;
const ENTRY: usize = usize::MAX - 1;
const EXIT: usize = usize::MAX;

/// What leads from one state to another.
type Edges = BTreeMap<(usize, usize), Hir>;

/// Cuts the characters into ranges that `hir` does not tell apart.
fn alphabet(hir: &Hir) -> Vec<ClassUnicodeRange> {
    // The surrogates are no characters, so they are a range by themselves.
    let mut cuts = BTreeSet::from([0, 0xd800, 0xe000, 0x11_0000]);
    let mut cut_around = |first: char, last: char| cuts.extend([first as u32, last as u32 + 1]);
    let mut unseen = vec![hir];
    while let Some(hir) = unseen.pop() {
        match hir.kind() {
            HirKind::Literal(text) => {
                for character in String::from_utf8_lossy(&text.0).chars() {
                    cut_around(character, character);
                }
            }
            HirKind::Class(Class::Unicode(class)) => {
                for range in class.iter() {
                    cut_around(range.start(), range.end());
                }
            }
            HirKind::Class(Class::Bytes(class)) => {
                for range in class.iter() {
                    cut_around(range.start().into(), range.end().into());
                }
            }
            other => unseen.extend(other.subs()),
        }
    }
    let range = |(first, next): (&u32, &u32)| {
        let last = char::from_u32(next - 1)?;
        Some(ClassUnicodeRange::new(char::from_u32(*first)?, last))
    };
    let pairs = cuts.iter().zip(cuts.iter().skip(1));
    pairs.filter_map(range).collect()
}

/// The automaton of `hir`, in which the states that do not match lead to the exit.
fn inverted_automaton(hir: &Hir) -> Option<(usize, Edges)> {
    let config = DFA::config()
        .match_kind(MatchKind::All)
        .minimum_cache_clear_count(Some(0));
    let dfa = DFA::builder()
        .configure(config)
        .build(&format!("(?:{hir})$"));
    let dfa = dfa.ok()?;
    let mut cache = dfa.create_cache();
    let start = dfa.start_state_forward(&mut cache, &Input::new("").anchored(Anchored::Yes));
    let mut states = vec![start.ok()?];
    let mut edges = Edges::from([((ENTRY, 0), Hir::empty())]);
    let alphabet = alphabet(hir);
    for from in 0..=MAX_STATES {
        let Some(&state) = states.get(from) else {
            return Some((from, edges));
        };
        if !dfa.next_eoi_state(&mut cache, state).ok()?.is_match() {
            edges.insert((from, EXIT), Hir::empty());
        }
        let mut ranges_to = BTreeMap::<usize, Vec<_>>::new();
        for range in &alphabet {
            let mut next = state;
            for byte in range.start().to_string().bytes() {
                next = dfa.next_state(&mut cache, next, byte).ok()?;
            }
            if !states.contains(&next) {
                states.push(next);
            }
            let to = states.iter().position(|known| *known == next)?;
            ranges_to.entry(to).or_default().push(*range);
        }
        for (to, ranges) in ranges_to {
            let class = Class::Unicode(ClassUnicode::new(ranges));
            edges.insert((from, to), Hir::class(class));
        }
    }
    None
}

/// Keeps only the edges from whose end the exit can be reached.
fn prune(edges: &mut Edges) {
    let mut useful = BTreeSet::from([EXIT]);
    while let Some(&(from, _)) = edges
        .keys()
        .find(|(from, to)| useful.contains(to) && !useful.contains(from))
    {
        useful.insert(from);
    }
    edges.retain(|(_, to), _| useful.contains(to));
}

/// Replaces a state by edges that go around it.
fn eliminate(state: usize, edges: &mut Edges) -> Option<()> {
    let repeats = edges.remove(&(state, state)).map_or(Hir::empty(), |edge| {
        Hir::repetition(Repetition {
            min: 0,
            max: None,
            greedy: true,
            sub: Box::new(edge),
        })
    });
    let incoming: Edges = edges.extract_if(.., |(_, to), _| *to == state).collect();
    let outgoing: Edges = edges
        .extract_if(.., |(from, _), _| *from == state)
        .collect();
    for ((from, _), before) in &incoming {
        for ((_, to), after) in &outgoing {
            let around = Hir::concat(vec![before.clone(), repeats.clone(), after.clone()]);
            let ways = edges.remove(&(*from, *to)).into_iter().chain([around]);
            let edge = Hir::alternation(ways.collect());
            if edge.to_string().len() > MAX_EDGE_BYTES {
                return None;
            }
            edges.insert((*from, *to), edge);
        }
    }
    Some(())
}

/// `hir` matches whole strings, and so does the result. `None` if that would be too large.
pub fn complement(hir: &Hir) -> Option<Hir> {
    let (states, mut edges) = inverted_automaton(hir)?;
    prune(&mut edges);
    for state in (0..states).rev() {
        eliminate(state, &mut edges)?;
    }
    edges.remove(&(ENTRY, EXIT))
}
