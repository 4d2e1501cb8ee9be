//! Numbers and words as messages show them.

use serde_json::Value;

/// Three significant digits, without an exponent or trailing zeros.
pub fn figure(value: f64) -> String {
    significant(value, 3).to_string()
}

/// Rounds to `digits` significant digits; digits before the point are all kept.
pub fn significant(value: f64, digits: i32) -> f64 {
    if value == 0.0 || !value.is_finite() {
        return value;
    }
    let scale = 10f64.powi((digits - 1 - value.abs().log10().floor() as i32).max(0));
    (value * scale).round() / scale
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        s if s < 1.0 => format!("{} ms", figure(s * 1e3)),
        s if s < 120.0 => format!("{} s", figure(s)),
        s if s < 7200.0 => format!("{} min", figure(s / 60.0)),
        s => format!("{} h", figure(s / 3600.0)),
    }
}

pub fn bytes(count: u64) -> String {
    match count as f64 / f64::from(1 << 20) {
        mib if mib < 1024.0 => format!("{} MiB", figure(mib)),
        mib => format!("{} GiB", figure(mib / 1024.0)),
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The start of someone else's text on one line, without secrets or control characters that a terminal would obey.
pub fn excerpt(text: &str, max_chars: usize) -> String {
    let text = super::mask::masked(text);
    let line = text
        .split(|c: char| c.is_whitespace() || c.is_control())
        .filter(|word| !word.is_empty());
    let line = line.collect::<Vec<_>>().join(" ");
    match line.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}...", &line[..end]),
        None => line,
    }
}

/// A message without its figures, by which repeats of one warning are known.
pub fn gist(message: &str) -> String {
    message
        .chars()
        .filter(|c| !c.is_ascii_digit() && *c != '.')
        .collect()
}

/// Words joined so that a POSIX shell reads them back unchanged. No word of a command can hold a NUL.
pub fn shell_line<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    shlex::Quoter::new()
        .allow_nul(true)
        .join(words)
        .unwrap_or_default()
}

/// How deep things lie inside each other, where `steps` are 1 for each that opens and -1 for each that closes. Parsers that
/// recurse are not given more than they can hold.
pub fn nesting(steps: impl Iterator<Item = isize>) -> usize {
    let depths = steps.scan(0usize, |depth, step| {
        *depth = depth.saturating_add_signed(step);
        Some(*depth)
    });
    depths.max().unwrap_or(0)
}

/// The known word that a mistyped one most resembles, if any is close.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored = known
        .into_iter()
        .map(|word| (strsim::jaro_winkler(typed, word), word));
    scored
        .filter(|(score, _)| *score > 0.7)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, word)| word)
}

/// Seconds since the Unix epoch, in RFC 3339.
pub fn date(epoch_s: f64) -> String {
    jiff::Timestamp::from_second(epoch_s as i64)
        .unwrap_or_default()
        .to_string()
}

/// A whole number as vLLM and our own keys read it: `8k` is 8,000 and `8K` is 8,192.
pub fn size(text: &str) -> Option<u64> {
    let text = text.trim();
    let (number, suffix) =
        text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let power = ["k", "m", "g"]
        .iter()
        .position(|unit| unit.eq_ignore_ascii_case(suffix))
        .map(|index| index as u32 + 1);
    match power {
        None if suffix.is_empty() => number.parse().ok(),
        None => None,
        Some(power) if suffix.chars().all(char::is_uppercase) => number
            .trim()
            .parse::<u64>()
            .ok()?
            .checked_mul(1024u64.pow(power)),
        Some(power) => {
            let scaled = number.trim().parse::<f64>().ok()? * 1000f64.powi(power as i32);
            (0.0..1e18)
                .contains(&scaled)
                .then_some(scaled.round() as u64)
        }
    }
}

/// A value as one word of a command line or one cell of a table.
pub fn word(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => "default".to_owned(),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_follow_vllm() {
        let read = ["8k", "8K", "1.5k", "1.5K", "2M", "12", "k", "8kb", "-1"].map(size);
        assert_eq!(
            read,
            [
                Some(8000),
                Some(8192),
                Some(1500),
                None,
                Some(2 << 20),
                Some(12),
                None,
                None,
                None
            ]
        );
    }
}
