//! Reads the gateway's source, and checks that its modules depend on each other in one direction.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");

type ModulePath = Vec<String>;

/// Returns the code of each module below `folder`, without comments and inline tests.
fn read_modules(folder: &Path, parent: &[String]) -> Vec<(ModulePath, String)> {
    let mut modules = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let file = entry.unwrap().path();
        let name = file.file_stem().unwrap().to_str().unwrap();
        let mut module = parent.to_vec();
        if name != "mod" {
            module.push(name.into());
        }
        if file.is_dir() {
            modules.extend(read_modules(&file, &module));
        } else if name != "lib" && file.extension().unwrap() == "rs" {
            let text = fs::read_to_string(&file).unwrap();
            let lines = text.lines().take_while(|line| *line != "mod tests {");
            let code = lines.filter(|line| !line.trim_start().starts_with("//"));
            modules.push((module, code.collect::<Vec<_>>().join("\n")));
        }
    }
    modules
}

/// Expands the path or the `{a, b}` group at the start of `text`, and returns the rest.
fn expand<'a>(mut path: ModulePath, text: &'a str, found: &mut Vec<ModulePath>) -> &'a str {
    if let Some(mut rest) = text.strip_prefix('{') {
        loop {
            rest = rest.trim_start_matches([' ', '\n', ',']);
            if let Some(after) = rest.strip_prefix('}') {
                return after;
            }
            rest = expand(path.clone(), rest, found);
        }
    }
    let is_name = |letter: char| letter.is_alphanumeric() || "_*".contains(letter);
    let rest = text.trim_start_matches(is_name);
    match &text[..text.len() - rest.len()] {
        "" => panic!("cannot read the path at `{text:.40}`"),
        "crate" => path.clear(),
        "super" => _ = path.pop(),
        name => path.push(name.into()),
    }
    if let Some(rest) = rest.strip_prefix("::") {
        return expand(path, rest, found);
    }
    found.push(path);
    rest
}

/// Returns each module with each path into this crate that it names.
fn dependencies() -> Vec<(ModulePath, ModulePath)> {
    let mut pairs = Vec::new();
    for (module, code) in read_modules(Path::new(SOURCE), &[]) {
        let has_reexport = code.contains("pub use ") || code.contains(") use ");
        assert!(
            !has_reexport,
            "a re-export in {module:?} could hide a circle"
        );
        let mut found = Vec::new();
        let mut rest = code.as_str();
        while let Some(at) = ["crate::", "super::"]
            .iter()
            .filter_map(|start| rest.find(start))
            .min()
        {
            rest = expand(module.clone(), &rest[at..], &mut found);
        }
        pairs.extend(found.into_iter().map(|path| (module.clone(), path)));
    }
    assert!(pairs.len() > 100, "the imports were not found");
    pairs
}

#[test]
fn each_module_uses_only_those_that_lib_rs_lists_after_it() {
    let lib = fs::read_to_string(Path::new(SOURCE).join("lib.rs")).unwrap();
    let order: Vec<_> = lib
        .lines()
        .filter_map(|line| line.strip_prefix("//! - `")?.split('`').next())
        .collect();
    let rank = |path: &ModulePath| {
        let found = order.iter().position(|name| *name == path[0]);
        found.unwrap_or_else(|| panic!("{path:?} does not start with a module that lib.rs lists"))
    };
    for (module, used) in dependencies() {
        assert!(rank(&module) <= rank(&used), "{module:?} uses {used:?}");
    }
}

#[test]
fn the_modules_of_a_folder_form_no_circle() {
    let mut uses = BTreeMap::<ModulePath, BTreeSet<ModulePath>>::new();
    for (module, used) in dependencies() {
        // The two paths part at a pair of siblings, unless one module lies inside the other.
        if let Some(depth) = module.iter().zip(&used).position(|(a, b)| a != b) {
            let siblings = uses.entry(module[..=depth].to_vec()).or_default();
            siblings.insert(used[..=depth].to_vec());
        }
    }
    // A module that uses none of the remaining ones is in no circle.
    while let Some(leaf) = uses
        .iter()
        .find(|(_, used)| used.iter().all(|one| !uses.contains_key(one)))
        .map(|(module, _)| module.clone())
    {
        uses.remove(&leaf);
    }
    assert!(uses.is_empty(), "there is a circle among {uses:?}");
}
