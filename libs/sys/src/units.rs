//! Parses and prints sizes and durations as people write them.

use std::time::Duration;

const SIZE_UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

fn split_number(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    Some((number.parse().ok()?, unit.trim().to_ascii_lowercase()))
}

/// `400K`, `1.5G`, `3GiB` or `2gb`, always in powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let parse = || {
        let (number, unit) = split_number(text)?;
        let power = ["", "k", "m", "g", "t"].iter().position(|prefix| {
            unit.strip_prefix(prefix).is_some_and(|rest| {
                matches!(rest, "" | "b") || !prefix.is_empty() && matches!(rest, "i" | "ib")
            })
        })?;
        let bytes = number * 1024f64.powi(power as i32);
        (bytes < 2f64.powi(60)).then_some(bytes as u64)
    };
    parse().ok_or_else(|| "write a size such as 400K, 512M or 1.5G".into())
}

/// `250ms`, `30s`, `5m` or `1h`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let parse = || {
        let (number, unit) = split_number(text)?;
        let seconds = match unit.as_str() {
            "ms" => 0.001,
            "s" => 1.0,
            "m" => 60.0,
            "h" => 3600.0,
            "d" => 86400.0,
            "" if number == 0.0 => 0.0,
            _ => return None,
        };
        // The cap keeps sums of an instant and a duration from overflowing.
        Duration::try_from_secs_f64(number * seconds)
            .ok()
            .filter(|duration| duration.as_secs() < 1 << 32)
    };
    parse().ok_or_else(|| "write a duration such as 250ms, 30s or 5m".into())
}

pub fn size(bytes: u64) -> String {
    match (bytes.max(1).ilog2() as usize / 10).min(SIZE_UNITS.len() - 1) {
        0 => format!("{bytes} B"),
        power => format!(
            "{:.2} {}",
            bytes as f64 / 1024f64.powi(power as i32),
            SIZE_UNITS[power]
        ),
    }
}

/// A size to type after a flag, rounded up so that it is enough.
pub fn size_at_least(bytes: u64) -> String {
    match bytes {
        ..10_485_760 => format!("{}K", bytes.div_ceil(1 << 10)),
        _ => format!("{}M", bytes.div_ceil(1 << 20)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_powers_of_1024_in_any_spelling() {
        for (text, bytes) in [
            ("400K", 400 << 10),
            ("1.5G", 3 << 29),
            ("3GiB", 3 << 30),
            ("2gb", 2 << 30),
            ("7", 7),
        ] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["", "G", "-1G", "1X", "1ib", "1.2.3M", "99999999999T"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
        assert_eq!(size(900 << 10), "900.00 KiB");
    }

    #[test]
    fn durations_need_a_unit() {
        assert_eq!(parse_duration("250ms"), Ok(Duration::from_millis(250)));
        assert_eq!(parse_duration("5m"), Ok(Duration::from_secs(300)));
        assert!(parse_duration("30").is_err());
    }
}
