//! Writes the grammar for a list of keys and values, of which some may be left out.

use super::lark::{define, literal};

pub struct Member {
    /// Matches its key and its value.
    pub rule: String,
    pub is_required: bool,
}

/// The rules for a run of members.
struct Run {
    /// Matches at least one of them, where none came before.
    leading: String,
    /// Matches them after an earlier member, so each has a separator before it.
    following: String,
    has_required: bool,
}

/// Matches the members in their order, with `separator` between those that are present.
pub fn separated(members: &[Member], separator: &str, rules: &mut String) -> String {
    if members.is_empty() {
        return String::new();
    }
    let all = run(members, &literal(separator), rules);
    if all.has_required {
        all.leading
    } else {
        all.leading + "?"
    }
}

/// It halves the list, because llguidance's compiler recurses once for each link of a chain of
/// rules.
fn run(members: &[Member], separator: &str, rules: &mut String) -> Run {
    if let [only] = members {
        let member = define(&only.rule, rules);
        let repeat = if only.is_required { "" } else { "?" };
        return Run {
            following: define(&format!("({separator} {member}){repeat}"), rules),
            leading: member,
            has_required: only.is_required,
        };
    }
    let (first, second) = members.split_at(members.len() / 2);
    let first = run(first, separator, rules);
    let second = run(second, separator, rules);
    let mut leading = format!("{} {}", first.leading, second.following);
    if !first.has_required {
        leading += &format!(" | {}", second.leading);
    }
    Run {
        leading: define(&leading, rules),
        following: define(&format!("{} {}", first.following, second.following), rules),
        has_required: first.has_required || second.has_required,
    }
}
