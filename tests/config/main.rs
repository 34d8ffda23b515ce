//! Tests flags, variables and files. No API server is needed, because `/status` shows what took effect.

mod bad_input;
mod examples;
mod file_forms;
mod kubeconfig;
mod logs;
mod precedence;
mod secrets;
mod support;
