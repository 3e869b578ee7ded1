//! A chat before and after a template has rendered it.

use std::ops::Range;

use serde_json::{Map, Value};

use crate::parts::Part;

#[derive(Clone, Debug)]
pub struct Chat {
    /// Objects with a string `role`, a string `content` and maybe other fields. A content with
    /// images is a list of `{type: text, text}` and `{type: image}`.
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub add_generation_prompt: bool,
    /// Further template variables, such as `enable_thinking`. Their strings are client text too.
    pub variables: Map<String, Value>,
    /// The time that `strftime_now` reports.
    pub now: jiff::ZonedDateTime,
}

#[derive(Clone, Debug, Default)]
pub struct Rendered {
    /// Text appended here is encoded as client text. Any other edit invalidates the spans.
    pub text: String,
    /// The control tokens that the template wrote, in order.
    pub(crate) controls: Vec<Range<usize>>,
    /// Where in the text each message and the tools were found.
    pub(crate) parts: Vec<(Range<usize>, Part)>,
    /// The anchor that the template wrote for each image, and the image's number in the chat.
    pub(crate) images: Vec<(Range<usize>, usize)>,
}

impl Rendered {
    /// Whether these bytes lie within a control token that the template wrote, and not the client.
    pub(crate) fn template_wrote(&self, bytes: Range<usize>) -> bool {
        let index = self
            .controls
            .partition_point(|control| control.end <= bytes.start);
        self.controls
            .get(index)
            .is_some_and(|control| control.start <= bytes.start && bytes.end <= control.end)
    }
}
