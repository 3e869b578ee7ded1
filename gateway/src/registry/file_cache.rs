//! Remembers what each model file says of itself, since clients poll the lists of models.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use jitllm_container::{ModelFile, WeightType};
use jitllm_model::ModelSpec;

use crate::model::files::{FileVersion, PageLayout};

pub struct FileSummary {
    pub spec: ModelSpec,
    pub digest: String,
    pub pages: PageLayout,
    pub parameters: usize,
    /// The type that most of the weights have.
    pub weight_type: Option<WeightType>,
}

impl FileSummary {
    fn read(path: &Path) -> Result<Arc<Self>, String> {
        let file = ModelFile::open(path).map_err(|error| error.to_string())?;
        let mut by_type = BTreeMap::new();
        for tensor in file.tensors() {
            *by_type.entry(tensor.plan.ty).or_insert(0) += tensor.plan.rows * tensor.plan.cols;
        }
        let commonest = by_type.iter().max_by_key(|(_, count)| **count);
        Ok(Arc::new(Self {
            spec: file.spec().clone(),
            digest: file.digest().to_string(),
            pages: PageLayout::of(&file),
            parameters: by_type.values().sum(),
            weight_type: commonest.map(|(ty, _)| *ty),
        }))
    }
}

type Summaries = HashMap<PathBuf, (FileVersion, Arc<FileSummary>)>;

#[derive(Clone, Default)]
pub struct FileCache(Arc<Mutex<Summaries>>);

impl FileCache {
    /// It may block. A failure is not remembered, since its cause may pass.
    pub fn summary(&self, path: &Path) -> Result<Arc<FileSummary>, String> {
        let mut summaries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let version = FileVersion::of(path);
        if let Some((known, summary)) = summaries.get(path)
            && Some(known) == version.as_ref()
        {
            return Ok(summary.clone());
        }
        summaries.remove(path);
        let summary = FileSummary::read(path)?;
        summaries.extend(version.map(|version| (path.to_owned(), (version, summary.clone()))));
        Ok(summary)
    }
}
