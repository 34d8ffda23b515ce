//! A command's verdict, which becomes its exit code.

/// What a command found, when it could find out.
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
