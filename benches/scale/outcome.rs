//! Defines the result type of every step.

/// An outcome is a measurement, or the reason why there is none.
pub type Outcome<T> = Result<T, String>;

pub fn text(error: impl ToString) -> String {
    error.to_string()
}
