//! Writes a file one page at a time, under a temporary name.

use std::fs::{self, File, TryLockError};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use jitllm_model::ModelSpec;
use xxhash_rust::xxh3::xxh3_64;

use crate::header::Header;
use crate::index::Index;
use crate::{Error, FORMAT_VERSION, Layout, Problem, TensorPlan, TextSpec, layout, page_checksum};

/// Writes a model, and replaces `path` only once all of it is on disk.
///
/// `plans` is [`TensorPlan::all`] with each matrix's type set. `read_rows` is asked for at most a
/// page of one tensor's rows at a time, in order, and fills the buffer with them as GGUF stores
/// that type.
pub fn write_model<E: From<Error>>(
    path: &Path,
    model: &ModelSpec,
    text: &TextSpec,
    plans: &[TensorPlan],
    mut read_rows: impl FnMut(&TensorPlan, Range<usize>, &mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    let failed = |error: io::Error| Problem::Write(error).at(path);
    let index = Index::paginate(model, plans).map_err(|why| Problem::Invalid(why).at(path))?;
    let index_json = serde_json::to_vec(&index).map_err(|e| failed(e.into()))?;
    let text_json = serde_json::to_vec(text).map_err(|e| failed(e.into()))?;
    let mut header = Header {
        version: FORMAT_VERSION,
        page_count: index.pages.len() as u32,
        index_len: index_json.len() as u64,
        text_len: text_json.len() as u64,
        index_sum: 0,
        text_sum: xxh3_64(&text_json),
    };

    let draft = Draft::create(path).map_err(|problem| problem.at(path))?;
    let mut pieces = index.tensors.iter().flat_map(|tensor| {
        let extents = tensor.extents_with_rows();
        extents.map(|(extent, row)| (&tensor.plan, extent, row..row + extent.rows))
    });
    let mut piece = pieces.next();
    let mut tables = Vec::new();
    let mut source = Vec::new();
    let mut offset = header.data_start();
    for (number, page) in index.pages.iter().enumerate() {
        let mut bytes = vec![0; page.len];
        while let Some((plan, extent, rows)) = piece.take_if(|(_, extent, _)| extent.page == number)
        {
            source.resize(rows.len() * plan.ty.row_bytes(plan.cols), 0);
            read_rows(plan, rows, &mut source)?;
            let out = &mut bytes[extent.offset..][..plan.stored_bytes(extent.rows)];
            match plan.layout {
                Layout::Vector => out.copy_from_slice(&source),
                Layout::Panel16 => layout::pack(plan.ty, plan.cols, &source, out),
            }
            piece = pieces.next();
        }
        draft.file.write_all_at(&bytes, offset).map_err(failed)?;
        tables.extend(page_checksum(&bytes).to_le_bytes());
        offset += page.len as u64;
    }
    tables.extend(index_json);
    header.index_sum = xxh3_64(&tables);
    draft
        .file
        .write_all_at(&[header.encode(), tables, text_json].concat(), 0)
        .map_err(failed)?;
    Ok(draft.publish(path).map_err(failed)?)
}

/// The file being written. Its name is fixed, so that the next try reuses what a killed one left.
struct Draft {
    file: File,
    path: Option<PathBuf>,
}

impl Draft {
    fn create(target: &Path) -> Result<Self, Problem> {
        if target.is_dir() {
            return Err(Problem::Write(io::ErrorKind::IsADirectory.into()));
        }
        let path = target.with_added_extension("part");
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)
            .map_err(Problem::Write)?;
        // Where the file system has no locks, write without one.
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(Problem::Busy);
        }
        // Another writer may have published this very file between our open and our lock.
        if path.metadata().map(|m| m.ino()).ok()
            != Some(file.metadata().map_err(Problem::Write)?.ino())
        {
            return Err(Problem::Busy);
        }
        file.set_len(0).map_err(Problem::Write)?;
        Ok(Self {
            file,
            path: Some(path),
        })
    }

    fn publish(mut self, target: &Path) -> io::Result<()> {
        self.file.sync_all()?;
        if let Some(path) = &self.path {
            fs::rename(path, target)?;
        }
        self.path = None;
        let folder = target
            .parent()
            .filter(|parent| !parent.as_os_str().is_empty());
        File::open(folder.unwrap_or(Path::new(".")))?.sync_all()
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            let _ = fs::remove_file(path);
        }
    }
}
