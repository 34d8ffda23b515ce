//! Defines the answer of a command, which becomes its exit code.

/// An `Answer` is the result of a command that ran to its end. A command that cannot answer returns an error instead.
#[derive(Clone, Copy)]
pub enum Answer {
    Yes,
    No,
}

impl From<bool> for Answer {
    fn from(yes: bool) -> Self {
        if yes { Self::Yes } else { Self::No }
    }
}
