//! Sample requests as `shaders/sample.wgsl` reads them, and its results.

use jitllm_model::{Alternative, Output, SampleRequest, SampledToken};
use jitllm_planner::gpu::{MAX_ALTERNATIVES, REQUEST_WORDS};

const NONE: u32 = u32::MAX;

fn alternatives(request: &SampleRequest, vocab_size: usize) -> Option<usize> {
    let count = request.params.logprobs? as usize;
    Some(count.min(MAX_ALTERNATIVES).min(vocab_size))
}

/// Fills the empty `words` with as many requests as fit in `room`, and then their edits and masks.
/// Each comes with its random number. Returns how many that is.
pub fn write_requests<'a>(
    requests: impl ExactSizeIterator<Item = (&'a SampleRequest<'a>, f64)>,
    vocab_size: usize,
    room: usize,
    words: &mut Vec<u32>,
) -> usize {
    let count = requests.len();
    words.resize(count * REQUEST_WORDS, 0);
    for (index, (request, uniform)) in requests.enumerate() {
        let before = words.len();
        let record = encode(request, uniform, vocab_size, words);
        if words.len() > room {
            words.truncate(before);
            return index;
        }
        words[index * REQUEST_WORDS..][..REQUEST_WORDS].copy_from_slice(&record);
    }
    count
}

/// Appends what the record points to.
fn encode(
    request: &SampleRequest,
    uniform: f64,
    vocab_size: usize,
    words: &mut Vec<u32>,
) -> [u32; REQUEST_WORDS] {
    let first_edit = words.len() as u32;
    let mut edits = 0;
    let mut mask = NONE;
    if let Some(processor) = request.processor.filter(|_| request.given.is_none()) {
        processor.edits(request.position, &mut |edit| {
            if (edit.id as usize) < vocab_size {
                words.extend([edit.id, edit.repetition.to_bits(), edit.shift.to_bits()]);
                edits += 1;
            }
        });
        if let Some(allowed) = processor.allowed(request.position) {
            mask = words.len() as u32;
            let padded = allowed.iter().chain(std::iter::repeat(&0));
            words.extend(padded.take(vocab_size.div_ceil(32)));
        }
    }
    let params = request.params;
    let temperature = if params.is_greedy() {
        0.0
    } else {
        params.temperature
    };
    [
        temperature.to_bits(),
        params.top_k,
        params.top_p.to_bits(),
        params.min_p.to_bits(),
        (uniform as f32).min(1f32.next_down()).to_bits(),
        alternatives(request, vocab_size).map_or(NONE, |count| count as u32),
        request.given.unwrap_or(NONE),
        first_edit,
        edits,
        mask,
    ]
}

/// A result is the token and then its alternatives. An id outside the vocabulary ends it.
pub fn decode_result(request: &SampleRequest, vocab_size: usize, result: &[u8]) -> Output {
    let words = result.as_chunks::<4>().0;
    let pairs = words.as_chunks().0.iter().map(|[id, logprob]| Alternative {
        id: u32::from_le_bytes(*id),
        logprob: f32::from_le_bytes(*logprob),
    });
    let mut pairs = pairs.take_while(|pair| (pair.id as usize) < vocab_size);
    let Some(Alternative { id, logprob }) = pairs.next() else {
        return Output::NotFinite;
    };
    let alternatives = pairs
        .take(alternatives(request, vocab_size).unwrap_or(0))
        .collect();
    Output::Token(SampledToken {
        id,
        logprob,
        alternatives,
    })
}
