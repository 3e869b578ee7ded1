//! Recognises end tokens by their text, since files often name only one of a model's several.

const END_OF_TURN: &[&str] = &[
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<|EOT|>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "<eos>",
    "[e~[",
    "<｜end▁of▁sentence｜>",
];

/// A model that fills in the middle of a file is done when it pads, or starts the next file.
const END_OF_INFILL: &[&str] = &[
    "<|fim_pad|>",
    "<fim-pad>",
    "<fim_pad>",
    "<PAD>",
    "[PAD]",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<REPO>",
    "<reponame>",
    "<|file_sep|>",
];

/// The end tokens of one vocabulary. The same text ends a reply in one family and not in another.
pub(crate) struct EndTokens {
    is_glm: bool,
    is_gemma: bool,
    is_harmony: bool,
}

impl EndTokens {
    /// `has` says whether the vocabulary has a token.
    pub fn of(has: impl Fn(&str) -> bool) -> Self {
        Self {
            is_glm: has("<|observation|>"),
            is_gemma: has("<turn|>") || has("<start_of_turn>") && has("</div>"),
            is_harmony: has("<|return|>") && has("<|call|>")
                || has("<|calls|>") && has("<|flush|>"),
        }
    }

    /// Whether the token ends a reply, and is never plain text.
    pub fn ends_turn(&self, token: &str) -> bool {
        // GLM has no token that closes a turn. It opens the next one.
        let opens_next_turn = self.is_glm && ["<|user|>", "<|observation|>"].contains(&token);
        opens_next_turn || END_OF_TURN.contains(&token) && !self.only_ends_message(token)
    }

    /// Whether the token ends generation, in a chat or not.
    pub fn ends_text(&self, token: &str) -> bool {
        // Gemma has a token for each HTML tag, and `</s>` is one of those.
        self.ends_turn(token) || END_OF_INFILL.contains(&token) || token == "</s>" && !self.is_gemma
    }

    /// In the Harmony format a reply has several messages, and `<|end|>` stands between them.
    pub fn only_ends_message(&self, token: &str) -> bool {
        self.is_harmony && token == "<|end|>"
    }
}
