//! Small helpers for what people read.

use std::error::Error;

/// An error and its causes on one line, without the causes that it already quotes.
pub fn error_chain(error: &(dyn Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| (*cause).source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// Errors quote paths, so a key or token that was pasted in place of one must stop here.
pub fn check_is_path(field: &str, path: &std::path::Path) -> Result<(), String> {
    let text = path.to_string_lossy();
    if text.contains(['\n', '{']) && !path.exists() || text.contains("-----BEGIN") {
        return Err(format!("{field}: it holds a file's contents; save them in a file, and give the file's path"));
    }
    Ok(())
}

/// Escapes whatever could move a terminal's cursor, forge a line, or reverse the reading order.
#[cfg(feature = "reflector")]
pub fn printable(text: impl AsRef<[u8]>) -> String {
    let mut safe = String::new();
    for char in String::from_utf8_lossy(text.as_ref()).chars() {
        if acts_on_terminal(char) {
            safe.extend(char.escape_default());
        } else {
            safe.push(char);
        }
    }
    safe
}

/// JSON's own escaping lets C1 controls and marks of direction through to a terminal.
#[cfg(feature = "reflector")]
pub fn printable_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for char in json.chars() {
        if char > '~' && acts_on_terminal(char) {
            safe += &format!("\\u{:04x}", u32::from(char));
        } else {
            safe.push(char);
        }
    }
    safe
}

#[cfg(feature = "reflector")]
fn acts_on_terminal(char: char) -> bool {
    char.is_control() || matches!(char, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The cure for a name that is not among `known`.
#[cfg(feature = "reflector")]
pub fn suggestion(name: &str, known: &[&str]) -> String {
    let likeness = |other: &&&str| (strsim::jaro_winkler(name, other) * 1000.0) as u32;
    match known.iter().max_by_key(likeness).filter(|nearest| likeness(nearest) > 750) {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}

#[cfg(feature = "reflector")]
pub fn unix_millis(time: std::time::SystemTime) -> i64 {
    time.duration_since(std::time::UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}
