//! Counts the work and the memory that one object has cost.

use std::cell::Cell;
use std::fmt::{self, Write};

/// A step is about the work of reading one field.
pub const MAX_STEPS: usize = 4_000_000;
pub const MAX_BYTES: usize = 24 << 20;
/// One step copies or compares this many bytes.
const BYTES_PER_STEP: usize = 32;
const MAX_MESSAGE_BYTES: usize = 200;

/// Says why an expression has no value.
#[derive(Clone, Debug, PartialEq)]
pub struct Fault(pub String);

pub type Outcome<T> = Result<T, Fault>;

impl Fault {
    /// A message can quote a value of any size, so formatting stops at `MAX_MESSAGE_BYTES`.
    pub fn new(message: impl fmt::Display) -> Self {
        struct Short(String);
        impl Write for Short {
            fn write_str(&mut self, text: &str) -> fmt::Result {
                let fits = text.floor_char_boundary(MAX_MESSAGE_BYTES - self.0.len());
                self.0.push_str(&text[..fits]);
                if fits == text.len() { Ok(()) } else { Err(fmt::Error) }
            }
        }
        let mut short = Short(String::new());
        let _ = write!(short, "{message}");
        Self(short.0)
    }
}

#[derive(Clone, Copy)]
enum Limit {
    Work,
    Memory,
}

/// Once a limit is exceeded, every later charge fails too, so `||` and `exists` cannot absorb the error.
#[derive(Default)]
pub struct Budget {
    steps: Cell<usize>,
    bytes: Cell<usize>,
    exceeded: Cell<Option<Limit>>,
}

/// Reserved memory counts against the budget until the reservation is dropped.
pub struct Reservation<'a> {
    pub(super) budget: &'a Budget,
    bytes: usize,
}

impl Budget {
    pub fn spend(&self, steps: usize) -> Outcome<()> {
        self.steps.set(self.steps.get().saturating_add(steps));
        self.note(self.steps.get() > MAX_STEPS, Limit::Work)
    }

    /// Charges for copying or comparing this many bytes.
    pub fn scan(&self, bytes: usize) -> Outcome<()> {
        self.spend(1 + bytes / BYTES_PER_STEP)
    }

    pub(super) fn reserve(&self, bytes: usize) -> Outcome<Reservation<'_>> {
        let mut reservation = Reservation { budget: self, bytes: 0 };
        reservation.grow(bytes).map(|()| reservation)
    }

    /// Fails if a limit has been exceeded.
    pub fn check(&self) -> Outcome<()> {
        match self.exceeded.get() {
            None => Ok(()),
            Some(limit) => Err(limit.fault()),
        }
    }

    fn note(&self, is_exceeded: bool, limit: Limit) -> Outcome<()> {
        if is_exceeded && self.exceeded.get().is_none() {
            self.exceeded.set(Some(limit));
        }
        self.check()
    }

    #[cfg(test)]
    pub fn bytes_held(&self) -> usize {
        self.bytes.get()
    }
}

impl Limit {
    #[cold]
    fn fault(self) -> Fault {
        let limit = match self {
            Self::Work => format!("{MAX_STEPS} steps of work"),
            Self::Memory => format!("{} MiB of memory", MAX_BYTES >> 20),
        };
        Fault(format!("it needs more than {limit}, the limit; make the object smaller or the expression simpler"))
    }
}

impl Reservation<'_> {
    pub fn grow(&mut self, bytes: usize) -> Outcome<()> {
        let total = self.budget.bytes.get().saturating_add(bytes);
        self.budget.note(total > MAX_BYTES, Limit::Memory)?;
        self.budget.bytes.set(total);
        self.bytes += bytes;
        Ok(())
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.budget.bytes.set(self.budget.bytes.get() - self.bytes);
    }
}
