//! CEL within a budget, because whoever can create an object chooses what an expression runs on.
//!
//! The `cel` crate parses, and has the library of functions. Its interpreter counts nothing and copies
//! values freely, so the tree is evaluated here. No verdict depends on a clock or on the order of a hash
//! table, so every replica reaches the same one.
//!
//! The right value is cel-go's. Where the crate's function gives another, `operators.rs` or `conversions.rs`
//! has its own, and `tests/cel_go.rs` compares the two.
//!
//! ```text
//! text ──▶ compile.rs ──▶ tree.rs ──▶ evaluate.rs ──▶ operators.rs, library.rs, pattern.rs
//! JSON ──▶ json.rs ──▶ value.rs ──────────┘            all pay budget.rs before they work
//! ```

mod budget;
mod compile;
mod conversions;
mod evaluate;
mod functions;
mod json;
mod library;
mod operators;
mod pattern;
mod re2;
#[cfg(test)]
mod tests;
mod time;
mod tree;
mod value;

pub use budget::{Budget, Fault};
pub use compile::Program;
pub use json::{read_object, write_json};
pub use value::{Size, Value};
