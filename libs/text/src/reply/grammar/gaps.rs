//! Collects the keywords that a format of calls cannot enforce, while its grammar is written.

use std::collections::HashMap;

use serde_json::Value;

use super::error::Gap;
use super::schema::{child_path, other_keywords};

const NOT_JSON: &str = "cannot be enforced in this model's calls, which are not JSON";

/// A writer follows references and keeps no path, so each part is known by its address.
#[derive(Default)]
pub struct FormatGaps(HashMap<*const Value, Vec<String>>);

impl FormatGaps {
    pub fn add(&mut self, schema: &Value, keyword: &str) {
        let keywords = self.0.entry(schema).or_default();
        if !keywords.iter().any(|known| known == keyword) {
            keywords.push(keyword.into());
        }
    }

    /// Adds each keyword that limits values and is not among the `known` ones.
    pub fn add_others(&mut self, schema: &Value, known: &[&str]) {
        for keyword in other_keywords(schema, known) {
            self.add(schema, keyword);
        }
    }

    /// `root` is the schema that the parts belong to.
    pub fn with_paths(mut self, root: &Value) -> Vec<Gap> {
        let mut gaps = Vec::new();
        let mut unseen = vec![(root, "#".to_owned())];
        while let Some((value, path)) = unseen.pop().filter(|_| !self.0.is_empty()) {
            let keywords = self.0.remove(&std::ptr::from_ref(value));
            gaps.extend(keywords.into_iter().flatten().map(|keyword| Gap {
                keyword,
                path: path.clone(),
                why: NOT_JSON.into(),
            }));
            for (key, field) in value.as_object().into_iter().flatten().rev() {
                unseen.push((field, child_path(&path, key)));
            }
            let items = value.as_array().map_or(&[][..], Vec::as_slice);
            for (index, item) in items.iter().enumerate().rev() {
                unseen.push((item, format!("{path}/{index}")));
            }
        }
        gaps
    }
}
