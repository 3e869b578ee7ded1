//! What a pulled model's file is called.

/// `Qwen3-8B-GGUF` and `Q4_K_M` give `Qwen3-8B-Q4_K_M`, as publishers name the file itself.
pub fn id_with_quant(repo: &str, quant: &str) -> String {
    let base = ["-GGUF", "-gguf"]
        .iter()
        .find_map(|ending| repo.strip_suffix(ending));
    format!("{}-{quant}", base.unwrap_or(repo))
}

/// The name that `[HOST/][OWNER/]REPO[:QUANT]` is pulled under. `None` for what is plainly a path.
pub fn pulled_id(source: &str) -> Option<String> {
    let repo = source
        .rsplit('/')
        .next()
        .filter(|_| !source.starts_with(['.', '/']))?;
    Some(match repo.split_once(':') {
        None => repo.into(),
        Some((repo, "latest")) => repo.into(),
        Some((repo, quant)) => id_with_quant(repo, quant),
    })
}
