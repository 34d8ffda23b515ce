//! Suggests the name that was probably meant.

/// Returns advice for a name that is not among `known`.
pub fn suggestion(name: &str, known: &[&str]) -> String {
    match nearest(name, known) {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}

/// Returns the known name that is most like `name`, or `None` if no known name is close.
pub fn nearest<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    let likeness = |other: &&str| (strsim::jaro_winkler(name, other) * 1000.0) as u32;
    known.iter().copied().max_by_key(likeness).filter(|nearest| likeness(nearest) > 750)
}
