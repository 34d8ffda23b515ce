//! Suggests the name that was probably meant.

/// The cure for a name that is not among `known`.
pub fn suggestion(name: &str, known: &[&str]) -> String {
    let likeness = |other: &&&str| (strsim::jaro_winkler(name, other) * 1000.0) as u32;
    match known.iter().max_by_key(likeness).filter(|nearest| likeness(nearest) > 750) {
        Some(nearest) => format!("did you mean `{nearest}`?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}
