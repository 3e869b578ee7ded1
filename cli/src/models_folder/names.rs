//! The names of models, and the ways in which people type them.

/// With its endings, a longer name would pass the limit on a file's name.
const MAX_NAME_BYTES: usize = 200;
const MAX_LISTED: usize = 20;

fn plain(typed: &str) -> &str {
    let name = typed.trim();
    let name = name.strip_suffix(":latest").unwrap_or(name);
    name.strip_suffix(".jlm").unwrap_or(name)
}

/// Parses the name for a new model, which becomes that of a file.
pub fn parse_new(typed: &str) -> Result<String, String> {
    let name = plain(typed);
    let is_usable = (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.starts_with(['.', '-'])
        && !name.contains(|c: char| c == '/' || c.is_control());
    is_usable.then(|| name.to_owned()).ok_or_else(|| {
        format!("a name has 1 to {MAX_NAME_BYTES} bytes, has no /, and does not begin with . or -")
    })
}

/// The known name that `typed` means. It may end in `:latest` or `.jlm`, may be `REPO:QUANT`, and
/// may be in another letter case if that leaves no doubt.
pub fn choose<'a>(
    typed: &str,
    known: impl Iterator<Item = &'a String> + Clone,
) -> Option<&'a String> {
    let name = plain(typed);
    let with_quant = name
        .rsplit_once(':')
        .map(|(repo, quant)| jitllm_container::naming::id_with_quant(repo, quant));
    let spellings = [typed, name].into_iter().chain(with_quant.as_deref());
    let exact = |spelling| known.clone().find(|name| *name == spelling);
    let any_case = |spelling| {
        only(
            known
                .clone()
                .filter(|name| name.eq_ignore_ascii_case(spelling)),
        )
    };
    (spellings.clone().find_map(exact)).or_else(|| spellings.clone().find_map(any_case))
}

pub fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}

/// For a message.
pub fn list<'a>(names: impl Iterator<Item = &'a String>) -> String {
    let names: Vec<_> = names.map(String::as_str).collect();
    match names.len() {
        0 => "no model".into(),
        1..=MAX_LISTED => names.join(", "),
        count => format!("{count} models"),
    }
}
