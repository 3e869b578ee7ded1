//! Parses the names of models on a hub: `OWNER/REPO` and `OWNER/REPO/FILE.gguf`.

/// A second component that ends like this was meant as a path.
const FILE_ENDINGS: [&str; 5] = [".gguf", ".jlm", ".safetensors", ".bin", ".json"];

pub(crate) struct HubName {
    /// `OWNER/REPO`.
    pub repository: String,
    pub gguf: Option<String>,
}

impl HubName {
    pub fn parse(source: &str) -> Option<Self> {
        let mut parts = source.splitn(3, '/');
        let owner = parts.next()?;
        let repo = parts.next()?;
        let gguf = parts.next();
        let valid = is_identifier(owner)
            && is_identifier(repo)
            && match gguf {
                Some(file) => file.ends_with(".gguf") && stays_inside(file),
                None => !FILE_ENDINGS.iter().any(|ending| repo.ends_with(ending)),
            };
        valid.then(|| Self {
            repository: format!("{owner}/{repo}"),
            gguf: gguf.map(str::to_owned),
        })
    }

    pub fn model_id(&self) -> &str {
        let path = self.gguf.as_ref().map_or(&*self.repository, |file| {
            file.strip_suffix(".gguf").unwrap_or(file)
        });
        path.rsplit('/').next().unwrap_or(path)
    }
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
