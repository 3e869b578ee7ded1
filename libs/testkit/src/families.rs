//! The tiny checkpoints that transformers made of each family.

use std::fs;
use std::path::{Path, PathBuf};

pub fn families_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../integration-tests/families")
}

fn copy(from: &Path, to: &Path) {
    if from.is_file() {
        return fs::copy(from, to).map(drop).unwrap();
    }
    fs::create_dir_all(to).unwrap();
    from.read_dir()
        .unwrap()
        .flatten()
        .for_each(|entry| copy(&entry.path(), &to.join(entry.file_name())));
}

/// With the tokenizer that most of them share, unless it has its own.
pub fn copy_family(name: &str, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        copy(
            &families_folder().join("../reference/llama-bpe").join(file),
            &to.join(file),
        );
    }
    copy(&families_folder().join(name), to);
}
