//! Checks that the reference pages in docs/ name everything that the programs have, and nothing
//! else.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::harness::*;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn read(name: impl AsRef<Path>) -> String {
    fs::read_to_string(root().join(name)).unwrap()
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                files(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c))
        .filter(|word| !word.is_empty())
}

fn is_flag(word: &&str) -> bool {
    word.starts_with('-')
        && word
            .trim_start_matches('-')
            .starts_with(|c: char| c.is_ascii_lowercase())
}

/// The verbs and flags of `command` and of everything below it.
fn vocabulary(sandbox: &Sandbox, command: &str, found: &mut BTreeSet<String>) {
    let help = sandbox.run(&format!("{command} -help")).ok();
    let flags = help
        .lines()
        .filter_map(|line| words(line).take(2).find(|word| word.starts_with("--")));
    found.extend(flags.map(|flag| flag[1..].to_owned()));
    let verbs = help
        .split("Commands:\n")
        .nth(1)
        .unwrap_or_default()
        .split("\n\n")
        .next()
        .unwrap();
    for verb in verbs
        .lines()
        .filter(|line| !line.starts_with("   "))
        .filter_map(|line| words(line).next())
    {
        if verb != "help" {
            found.insert(verb.into());
            vocabulary(sandbox, &format!("{command} {verb}"), found);
        }
    }
}

#[test]
fn every_verb_and_flag_is_documented_and_every_documented_flag_exists() {
    let sandbox = Sandbox::new();
    let mut real = BTreeSet::new();
    let page = read("docs/commands.md");
    for program in ["jitllm", "jitllmd", "jitllm-cli"] {
        vocabulary(&sandbox, program, &mut real);
    }
    let documented: BTreeSet<_> = words(&page).map(|word| word.replace("--", "-")).collect();
    assert_eq!(
        real.difference(&documented).collect::<Vec<_>>(),
        [""; 0],
        "missing from docs/commands.md"
    );
    let invented = documented
        .difference(&real)
        .map(String::as_str)
        .filter(is_flag);
    assert_eq!(
        invented.collect::<Vec<_>>(),
        [""; 0],
        "only in docs/commands.md"
    );
}

/// `a/{b,c}` stands for `a/b` and `a/c`.
fn expand(route: &str) -> Vec<String> {
    match route
        .strip_suffix('}')
        .and_then(|route| route.split_once('{'))
    {
        Some((start, ends)) => ends.split(',').map(|end| format!("{start}{end}")).collect(),
        None => vec![route.replace("/ID", "/{id}")],
    }
}

#[test]
fn the_router_the_openapi_document_and_the_api_page_have_the_same_routes() {
    let server = Server::tiny("");
    let document = server.get("/openapi.json").ok();
    let mut described: BTreeSet<_> = document["paths"]
        .as_object()
        .unwrap()
        .keys()
        .cloned()
        .collect();
    described.extend(["/".into(), "/openapi.json".into()]);

    let source = read("gateway/src/http/mod.rs");
    let routers = source.split("Router::new()").skip(1);
    let routes = |source: &str, start: &str| -> Vec<_> {
        let paths = source
            .split(".route(\"")
            .skip(1)
            .map(|rest| rest.split('"').next().unwrap());
        paths
            .map(|path| format!("{start}{}", path.replace('*', "")))
            .collect()
    };
    let prefixed = routers.zip(["/jitllm/v1", "/api", ""]);
    let routed = prefixed.flat_map(|(source, prefix)| routes(source, prefix));
    assert_eq!(described, routed.collect());

    let page = read("docs/api.md");
    let cells = page
        .split("\n## ")
        .next()
        .unwrap()
        .lines()
        .filter_map(|line| line.split('|').nth(1));
    let paths = cells
        .flat_map(|cell| cell.split(['`', ' ', '[', '?']))
        .filter(|word| word.starts_with('/'));
    assert_eq!(described, paths.flat_map(expand).collect());
}

#[test]
fn every_error_code_reply_field_and_metric_is_documented() {
    let server = Server::tiny("-revision one");
    let reply = server.generate(&greedy(ids(1, 4), 4));
    let api = read("docs/api.md");
    let monitoring = read("docs/monitoring.md");
    let metrics = server.get("/metrics").text();
    let source: String = files(&root().join("gateway/src"))
        .iter()
        .map(read)
        .collect();
    // A code follows its status wherever an error is made.
    let codes: Vec<_> = (source.split("StatusCode::").skip(1))
        .filter_map(|rest| {
            rest.split_once(',')?
                .1
                .trim_start()
                .strip_prefix('"')?
                .split('"')
                .next()
        })
        .filter(|code| code.chars().all(|c| c == '_' || c.is_ascii_lowercase()))
        .collect();
    let metrics: Vec<_> = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE jitllm_")?.split(' ').next())
        .collect();
    let fields = reply["jitllm"]
        .as_object()
        .unwrap()
        .keys()
        .map(String::as_str)
        .collect();
    for (names, page) in [(codes, &api), (fields, &api), (metrics, &monitoring)] {
        assert!(names.len() > 10, "{names:?}");
        let missing: Vec<_> = names
            .into_iter()
            .filter(|name| !page.contains(&format!("`{name}`")))
            .collect();
        assert_eq!(missing, [""; 0]);
    }
}

fn anchor(heading: &str) -> String {
    let kept = heading
        .trim_start_matches('#')
        .trim()
        .chars()
        .filter(|c| c.is_alphanumeric() || " -_".contains(*c));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

#[test]
fn links_lead_somewhere_and_the_readme_lists_every_page() {
    let pages = files(&root().join("docs"))
        .into_iter()
        .chain(["README.md", "ARCHITECTURE.md"].map(|name| root().join(name)));
    for page in pages.filter(|path| path.extension().is_some_and(|ending| ending == "md")) {
        let name = page.strip_prefix(root()).unwrap().to_str().unwrap();
        let text = read(&page);
        assert!(
            name == "README.md" || read("README.md").contains(&format!("]({name})")),
            "{name} is not listed"
        );
        let links = text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            let has_section = || {
                read(&target)
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == section)
            };
            assert!(
                target.exists() && (section.is_empty() || has_section()),
                "{name} links to {link}"
            );
        }
    }
}
