//! Models in several files named `NAME-00001-of-00003.gguf`. The first holds the metadata.

use std::path::Path;

use super::header::Header;
use crate::Error;

/// The names of all shards, if `name` is that of one.
pub(crate) fn shard_names(name: &str) -> Option<Vec<String>> {
    let number = |digits: &str| {
        digits
            .parse::<u16>()
            .ok()
            .filter(|number| *number > 0 && digits.len() == 5)
    };
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    number(index)?;
    Some(
        (1..=number(count)?)
            .map(|index| format!("{stem}-{index:05}-of-{count}.gguf"))
            .collect(),
    )
}

/// The name without `.gguf`, and without the numbers of a shard.
pub(crate) fn model_stem(name: &str) -> &str {
    let ending = match shard_names(name) {
        Some(_) => "-00001-of-00003.gguf",
        None => ".gguf",
    };
    name.get(..name.len().saturating_sub(ending.len()))
        .unwrap_or(name)
}

/// Reads, in order, every shard of the model that `path` belongs to. There is at least one.
pub(super) fn read_shards(path: &Path) -> Result<Vec<Header>, Error> {
    let named = Header::read(path)?;
    let count = named.metadata.get::<usize>("split.count")?.unwrap_or(1);
    if count <= 1 {
        return Ok(vec![named]);
    }
    let names = path
        .file_name()
        .and_then(|name| shard_names(name.to_str()?))
        .filter(|names| names.len() == count);
    let names = names.ok_or_else(|| {
        let fix = format!("give them back their names, which end like -00001-of-{count:05}.gguf");
        Error::refused(
            path,
            format!("it is one of the {count} files of a split GGUF"),
            fix,
        )
    })?;
    let read = |(index, name): (usize, &String)| {
        let path = path.with_file_name(name);
        if !path.exists() {
            return Err(Error::refused(
                &path,
                "this part of a split GGUF is missing",
                "download it into the same folder",
            ));
        }
        let shard = Header::read(&path)?;
        if shard.metadata.get("split.no")? != Some(index) {
            return Err(Error::damaged(
                &path,
                format!("it is not part {} of {count}", index + 1),
            ));
        }
        Ok(shard)
    };
    names.iter().enumerate().map(read).collect()
}
