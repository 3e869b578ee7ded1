//! Ends an editor's completion at the start of a line that it does not want.

use std::time::Instant;

use crate::request::LineLimits;

#[derive(Clone)]
pub struct LineFilter {
    limits: LineLimits,
    first_token_at: Option<Instant>,
    /// The indentation of a line that has nothing else yet. The first line has none.
    indentation: Option<String>,
}

impl LineFilter {
    pub fn new(limits: LineLimits) -> Self {
        Self {
            limits,
            first_token_at: None,
            indentation: None,
        }
    }

    /// Leaves in `text` what may be sent, and returns whether the completion ends with it.
    pub fn cut(&mut self, text: &mut String, is_last: bool) -> bool {
        let began = *self.first_token_at.get_or_insert_with(Instant::now);
        let is_late = self.limits.time.is_some_and(|time| began.elapsed() > time);
        for character in std::mem::take(text).chars() {
            if let Some(indentation) = &mut self.indentation {
                if matches!(character, ' ' | '\t') {
                    indentation.push(character);
                    continue;
                }
                let is_blank = matches!(character, '\n' | '\r');
                if !is_blank && indentation.len() < self.limits.least_indentation {
                    return true;
                }
                text.extend(self.indentation.take());
            }
            text.push(character);
            if character == '\n' && is_late {
                return true;
            } else if character == '\n' {
                self.indentation = Some(String::new());
            }
        }
        text.extend(self.indentation.take_if(|_| is_last));
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_leaves_the_block_ends_the_completion() {
        let mut filter = LineFilter::new(LineLimits {
            least_indentation: 2,
            time: None,
        });
        let mut sent = String::new();
        let ended = ["a\n ", " b\n", "\n\t\tc\n", " ", "d"].map(|piece| {
            let mut text = piece.to_owned();
            let ends = filter.cut(&mut text, false);
            sent += &text;
            ends
        });
        assert_eq!(sent, "a\n  b\n\n\t\tc\n");
        assert_eq!(ended, [false, false, false, false, true]);
    }
}
