//! CEL within a budget, because whoever can create an object chooses what an expression runs on.
//!
//! The `cel` crate parses, and has the library of functions. Its interpreter counts nothing and copies
//! values freely, so the tree is evaluated here. No verdict depends on a clock or on the order of a hash
//! table, so every replica reaches the same one.
//!
//! ```text
//! text ──▶ compile.rs ──▶ tree.rs ──▶ evaluate.rs ──▶ operators.rs, library.rs, pattern.rs
//! JSON ──▶ json.rs ──▶ value.rs ──────────┘            all pay budget.rs before they work
//! ```

mod budget;
mod compile;
mod evaluate;
mod json;
mod library;
mod operators;
mod pattern;
#[cfg(test)]
mod tests;
mod tree;
mod value;

pub use budget::{Budget, Fault};
pub use compile::Program;
pub use json::{read_object, write_json};
pub use value::{Size, Value};
