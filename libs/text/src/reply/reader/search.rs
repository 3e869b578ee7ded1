//! Looks for markers in text whose end has not arrived yet.

/// Finds the first of `markers` and its offset. Without one, the offset is that of a marker that
/// may have begun at the end of the text, or else the text's length.
pub fn find<'a>(text: &str, markers: &[&'a str]) -> (usize, Option<&'a str>) {
    let whole = markers
        .iter()
        .filter_map(|marker| Some((text.find(marker)?, Some(*marker))))
        .min();
    let begun = |marker: &&str| {
        (1..marker.len())
            .rfind(|len| {
                marker
                    .get(..*len)
                    .is_some_and(|start| text.ends_with(start))
            })
            .map(|len| text.len() - len)
    };
    whole.unwrap_or_else(|| {
        let undecided_from = markers.iter().filter_map(begun).min();
        (undecided_from.unwrap_or(text.len()), None)
    })
}

/// Why a text does not start as expected.
#[derive(Clone, Copy, PartialEq)]
pub enum Mismatch {
    /// More text may still make it so.
    SoFar,
    ForGood,
}

/// The text after the one of `markers` that it starts with.
pub fn after_any<'a>(text: &'a str, markers: &[&str]) -> Result<&'a str, Mismatch> {
    match markers.iter().find_map(|marker| text.strip_prefix(marker)) {
        Some(rest) => Ok(rest),
        None if markers.iter().any(|marker| marker.starts_with(text)) => Err(Mismatch::SoFar),
        None => Err(Mismatch::ForGood),
    }
}
