//! Holds small functions for the text that people read, such as errors and terminal output.

use std::error::Error;

/// Returns an error and its causes on one line, without repeating a cause that the text already quotes.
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

/// Rejects a key or token that was pasted in place of a path, because later errors would quote it.
pub fn check_is_path(field: &str, path: &std::path::Path) -> Result<(), String> {
    let text = path.to_string_lossy();
    if text.contains(['\n', '{']) && !path.exists() || text.contains("-----BEGIN") {
        return Err(format!("{field}: it holds a file's contents; save them in a file, and give the file's path"));
    }
    Ok(())
}

/// Escapes whatever could move a terminal's cursor, forge a line, or reverse the reading order.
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

/// Escapes the C1 controls and text direction marks that JSON's own escaping would let through to a terminal.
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

fn acts_on_terminal(char: char) -> bool {
    char.is_control() || matches!(char, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub fn unix_millis(time: std::time::SystemTime) -> i64 {
    time.duration_since(std::time::UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}
