//! What every step gives.

/// A figure, or why there is none.
pub type Outcome<T> = Result<T, String>;

pub fn text(error: impl ToString) -> String {
    error.to_string()
}
