//! Evaluates CEL within a budget, because whoever can create an object chooses what an expression runs on.
//!
//! The `cel` crate provides the parser and the library of functions. Its interpreter counts no costs and copies values
//! freely, so this module evaluates the tree itself. No result depends on a clock or on the order of a hash table, so
//! every replica reaches the same result.
//!
//! cel-go defines the correct result. Where a function of the crate returns something else, `operators.rs` or
//! `conversions.rs` has its own implementation, and `tests/cel_go.rs` compares ksr with cel-go.
//!
//! ```text
//! text ──▶ compile.rs ──▶ tree.rs ──▶ evaluate.rs ──▶ operators.rs, library.rs, pattern.rs
//! JSON ──▶ json.rs ──▶ value.rs ──────────┘            all charge budget.rs before they work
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
