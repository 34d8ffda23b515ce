//! Prints the seeded histories for the Go client's tests, one on each line.

fn main() {
    harness::histories::all().for_each(|history| println!("{history}"));
}
