//! Fits the bounds and steps of numbers.

use serde_json::{Value, json};

use super::{Fitter, Keywords, compiles};

/// llguidance reads a bound as a 64-bit integer, and libraries write those of floats.
const LARGEST: f64 = 9e18;

/// The inclusive and the exclusive keyword of each side, and the direction away from the range.
const SIDES: [(&str, &str, f64); 2] = [
    ("minimum", "exclusiveMinimum", -1.0),
    ("maximum", "exclusiveMaximum", 1.0),
];

fn number(keywords: &Keywords, keyword: &str) -> Option<f64> {
    keywords.get(keyword).and_then(Value::as_f64)
}

/// llguidance lets a whole exclusive bound through if the range ends before the next whole number.
fn close_narrow_range(keywords: &mut Keywords) {
    let bound =
        |(inclusive, exclusive, _)| number(keywords, exclusive).or(number(keywords, inclusive));
    let [Some(low), Some(high)] = SIDES.map(bound) else {
        return;
    };
    let width = high - low;
    if width <= 0.0 || width >= 1.0 {
        return;
    }
    let margin = 10f64.powi(width.log10().floor() as i32 - 6);
    for (inclusive, exclusive, outwards) in SIDES {
        if let Some(bound) = number(keywords, exclusive).filter(|bound| bound.fract() == 0.0) {
            let inner = bound - outwards * margin;
            let given = number(keywords, inclusive);
            let tighter = given.filter(|given| given * outwards < inner * outwards);
            keywords.insert(inclusive.into(), tighter.unwrap_or(inner).into());
            keywords.shift_remove(exclusive);
        }
    }
}

impl Fitter<'_> {
    pub(super) fn fit_number(&mut self, keywords: &mut Keywords, path: &str) {
        for (inclusive, exclusive, outwards) in SIDES {
            for keyword in [inclusive, exclusive] {
                let reach = number(keywords, keyword).unwrap_or_default() * outwards;
                if reach > LARGEST {
                    keywords.insert(keyword.into(), ((outwards * LARGEST) as i64).into());
                } else if reach < -LARGEST {
                    self.leave_out(keywords, path, keyword, "is beyond 64-bit integers");
                }
            }
        }
        close_narrow_range(keywords);
        if let Some(step) = keywords.get("multipleOf")
            && !compiles(json!({"type": "number", "multipleOf": step}))
        {
            self.leave_out(keywords, path, "multipleOf", "has too many digits");
        }
    }
}
