//! Parses the names of models on a hub: `OWNER/REPO[:QUANT][@REVISION]`, `OWNER/REPO/FILE.gguf`,
//! and the addresses of their pages.

use std::fmt;

use percent_encoding::percent_decode_str;

/// A second component that ends like this was meant as a path.
const FILE_ENDINGS: [&str; 5] = [".gguf", ".jlm", ".safetensors", ".bin", ".json"];
const HOSTS: [&str; 3] = ["huggingface.co", "www.huggingface.co", "hf.co"];
const MAIN: &str = "main";

#[derive(Debug, PartialEq)]
pub struct HubName {
    /// `OWNER/REPO`.
    pub(crate) repository: String,
    pub(crate) gguf: Option<String>,
    /// In capitals. A name with a `gguf` has none.
    pub(crate) quant: Option<String>,
    /// A branch, a tag or a commit.
    pub(crate) revision: String,
}

impl HubName {
    /// An address may be Hugging Face's own, or one at `endpoint`.
    pub fn parse(source: &str, endpoint: &str) -> Option<Self> {
        let source = source.trim();
        let address = without_scheme(source);
        let mirror = without_scheme(endpoint).trim_end_matches('/');
        let path = HOSTS.into_iter().chain([mirror]).find_map(|host| {
            let (start, rest) = address.split_at_checked(host.len())?;
            rest.strip_prefix('/')
                .filter(|_| start.eq_ignore_ascii_case(host))
        });
        let name = match path {
            Some(path) => Self::from_address(path),
            None => Self::from_short_form(source.strip_prefix("hf://").unwrap_or(source)),
        };
        name.filter(Self::is_valid)
    }

    fn from_short_form(source: &str) -> Option<Self> {
        let (owner, rest) = source.trim_end_matches('/').split_once('/')?;
        let (repo, rest) = rest.split_at(rest.find(['/', ':', '@']).unwrap_or(rest.len()));
        let mut name = Self {
            repository: format!("{owner}/{repo}"),
            gguf: None,
            quant: None,
            revision: MAIN.into(),
        };
        if let Some(file) = rest.strip_prefix('/') {
            let (file, revision) = match file.rsplit_once('@') {
                Some(parts) if !file.ends_with(".gguf") => parts,
                _ => (file, MAIN),
            };
            name.gguf = Some(file.into());
            name.revision = revision.into();
            return Some(name);
        }
        // The quant and the revision may come in either order.
        let after = |mark, other| Some(rest.split_once(mark)?.1.split(other).next()?.to_owned());
        name.revision = after('@', ':').unwrap_or(name.revision);
        match after(':', '@') {
            Some(tag) if tag.ends_with(".gguf") => name.gguf = Some(tag),
            Some(tag) if !tag.eq_ignore_ascii_case("latest") => {
                name.quant = Some(tag.to_ascii_uppercase())
            }
            _ => {}
        }
        Some(name)
    }

    /// `path` is what follows the host in a browser's address bar, or in `git clone`.
    fn from_address(path: &str) -> Option<Self> {
        let path = path.split('#').next()?;
        let (path, query) = path.split_once('?').unwrap_or((path, ""));
        let path = path.trim_end_matches('/').trim_end_matches(".git");
        let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let parts: Vec<_> = path.split('/').collect();
        let mut name = match parts[..] {
            [
                owner,
                repo,
                view @ ("tree" | "blob" | "resolve"),
                revision,
                ref rest @ ..,
            ] => {
                let mut name = Self::from_short_form(&format!("{owner}/{repo}"))?;
                name.revision = decode(revision);
                match rest {
                    [.., file] if file.ends_with(".gguf") => {
                        name.gguf = Some(decode(&rest.join("/")))
                    }
                    // Each quant of a large model has a folder.
                    [folder] if view == "tree" => name.quant = Some(folder.to_ascii_uppercase()),
                    [] | [_] => {}
                    _ => return None,
                }
                name
            }
            _ => Self::from_short_form(&decode(path))?,
        };
        let shown_file = query
            .split('&')
            .find_map(|pair| pair.strip_prefix("show_file_info="))
            .filter(|file| file.ends_with(".gguf"));
        if let Some(file) = shown_file {
            name.gguf = Some(decode(file));
            name.quant = None;
        }
        Some(name)
    }

    fn is_valid(&self) -> bool {
        let names_a_model = match &self.gguf {
            Some(file) => file.ends_with(".gguf") && stays_inside(file),
            None => !FILE_ENDINGS
                .iter()
                .any(|ending| self.repository.ends_with(ending)),
        };
        names_a_model
            && self.repository.split('/').all(is_identifier)
            && self.quant.as_deref().is_none_or(is_identifier)
            && stays_inside(&self.revision)
    }

    /// Whether it says which of a repository's files or types it means.
    pub fn is_specific(&self) -> bool {
        self.gguf.is_some() || self.quant.is_some()
    }

    pub(crate) fn repo(&self) -> &str {
        self.repository.rsplit('/').next().unwrap_or_default()
    }

    /// `REPO`, `REPO-QUANT`, or the file's stem.
    pub fn model_id(&self) -> String {
        match (&self.gguf, &self.quant) {
            (Some(file), _) => {
                let stem = file.strip_suffix(".gguf").unwrap_or(file);
                stem.rsplit('/').next().unwrap_or(stem).into()
            }
            (None, Some(quant)) => id_with_quant(self.repo(), quant),
            (None, None) => self.repo().into(),
        }
    }
}

impl fmt::Display for HubName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.repository)?;
        if let Some(file) = &self.gguf {
            write!(f, "/{file}")?;
        }
        if let Some(quant) = &self.quant {
            write!(f, ":{quant}")?;
        }
        if self.revision != MAIN {
            write!(f, "@{}", self.revision)?;
        }
        Ok(())
    }
}

/// `Qwen3-8B-GGUF` and `Q4_K_M` give `Qwen3-8B-Q4_K_M`, as publishers name the file itself.
pub fn id_with_quant(repo: &str, quant: &str) -> String {
    let base = ["-GGUF", "-gguf"]
        .iter()
        .find_map(|ending| repo.strip_suffix(ending));
    format!("{}-{quant}", base.unwrap_or(repo))
}

fn without_scheme(address: &str) -> &str {
    address.split_once("://").map_or(address, |(_, rest)| rest)
}

fn is_identifier(part: &str) -> bool {
    (1..=96).contains(&part.len())
        && !part.starts_with(['.', '-'])
        && part
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

/// Whether joining `file` to a folder gives a visible file within that folder.
pub(super) fn stays_inside(file: &str) -> bool {
    file.split('/')
        .all(|part| !part.is_empty() && !part.starts_with('.'))
        && !file.contains(|c: char| c == '\\' || c.is_control())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(source: &str) -> Option<HubName> {
        HubName::parse(source, "https://mirror.example/hub/")
    }

    #[test]
    fn every_spelling_gives_the_same_name() {
        for (source, expected) in [
            (" a/b/\n", "a/b"),
            ("a/b:latest", "a/b"),
            ("a/b@main", "a/b"),
            ("hf://a/b", "a/b"),
            ("hf.co/a/b:q4_k_m", "a/b:Q4_K_M"),
            ("a/b@v1:ud-q4_k_xl", "a/b:UD-Q4_K_XL@v1"),
            ("a/b:q8_0@refs/pr/1", "a/b:Q8_0@refs/pr/1"),
            ("a/b:x.gguf", "a/b/x.gguf"),
            ("a/b/c/x@y.gguf", "a/b/c/x@y.gguf"),
            ("a/b/x.gguf@v1", "a/b/x.gguf@v1"),
            ("https://HuggingFace.co/a/b.git", "a/b"),
            ("https://huggingface.co/a/b?library=x#use", "a/b"),
            ("https://mirror.example/hub/a/b:q8_0", "a/b:Q8_0"),
            ("huggingface.co/a/b/tree/refs%2Fpr%2F1", "a/b@refs/pr/1"),
            ("https://hf.co/a/b/tree/main/Q8_0", "a/b:Q8_0"),
            ("https://hf.co/a/b/blob/main/config.json", "a/b"),
            (
                "https://hf.co/a/b/resolve/v1/c/x.gguf?download=true",
                "a/b/c/x.gguf@v1",
            ),
            (
                "https://hf.co/a/b?show_file_info=c%2Fx.gguf",
                "a/b/c/x.gguf",
            ),
        ] {
            assert_eq!(parse(source).unwrap().to_string(), expected, "{source}");
            assert_eq!(parse(source), parse(expected), "{source}");
        }
    }

    #[test]
    fn other_text_is_no_name() {
        for source in [
            "llama3:8b",
            "a/b:",
            "a/b@",
            "a/b:../c",
            "a/b@../c",
            "hf.co/a",
            "https://other.example/a/b",
            "https://hf.co/datasets/a/b",
            "https://hf.co/a/b/blob/main/%2E%2E/x.gguf",
        ] {
            assert_eq!(parse(source), None, "{source}");
        }
    }
}
