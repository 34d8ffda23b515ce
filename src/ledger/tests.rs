//! Tests the ledger with short, fixed sequences of events. `model.rs` tests it with random sequences.

use super::*;

const ALL: BatchLimits = BatchLimits { writes: usize::MAX, bytes: usize::MAX };

fn want(ledger: &mut Ledger, key: &str, value: Option<&str>, cause: Cause) {
    ledger.want(&key.as_bytes().into(), value.map(|value| value.as_bytes().into()), cause);
}

fn read(ledger: &mut Ledger, revision: i64, stored: &[(&str, &str)]) {
    ledger.read_started(revision);
    stored.iter().for_each(|(key, value)| ledger.observe(key.as_bytes(), Some(value.as_bytes()), revision));
    ledger.read_finished();
}

fn take_all(ledger: &mut Ledger) -> Vec<Write> {
    ledger.review(|_| Decision::Write);
    ledger.take(ALL)
}

#[test]
fn memory_is_bounded_by_the_live_objects_while_nothing_can_be_written() {
    let mut ledger = Ledger::new(None);
    for index in 0..10_000 {
        let name = index.to_string();
        want(&mut ledger, "busy", Some(&name), Cause::Change);
        want(&mut ledger, &name, Some("short-lived"), Cause::Change);
        want(&mut ledger, &name, None, Cause::Change);
    }
    assert_eq!((ledger.slots.len(), ledger.pending()), (1, 1));
}

#[test]
fn steady_changes_do_not_keep_the_store_from_being_complete() {
    let mut ledger = Ledger::new(None);
    read(&mut ledger, 1, &[]);
    want(&mut ledger, "a", Some("1"), Cause::Missed);
    let first = take_all(&mut ledger);
    want(&mut ledger, "a", Some("2"), Cause::Change);
    assert!(!ledger.is_settled() && ledger.has_missed_updates());
    ledger.committed(&first, 2);
    ledger.review(|_| Decision::Write);
    assert!(ledger.is_settled() && ledger.pending() == 1);
}

#[test]
fn a_read_that_finds_only_pending_changes_finds_no_missed_update() {
    let mut ledger = Ledger::new(None);
    let stored = [("landed", "1"), ("queued", "1"), ("writing", "1")];
    stored.iter().for_each(|(key, value)| want(&mut ledger, key, Some(value), Cause::Missed));
    read(&mut ledger, 1, &stored);
    want(&mut ledger, "landed", None, Cause::Change);
    want(&mut ledger, "writing", None, Cause::Change);
    let writes = take_all(&mut ledger);
    want(&mut ledger, "queued", None, Cause::Change);

    read(&mut ledger, 2, &stored[1..]);
    ledger.review(|_| Decision::Write);
    assert!(ledger.is_settled());
    ledger.committed(&writes[..1], 2);
    assert_eq!((ledger.drift().count, ledger.pending()), (0, 2));
}

#[test]
fn the_stored_value_of_a_key_that_differs_is_known_from_a_read_a_write_or_the_last_wanted_value() {
    let mut ledger = Ledger::new(None).keeping_stored_values();
    want(&mut ledger, "key", Some("first"), Cause::Change);
    read(&mut ledger, 1, &[("key", "earlier leader's")]);
    assert_eq!(ledger.stored_value(b"key"), Some(&b"earlier leader's"[..]));

    let writes = take_all(&mut ledger);
    want(&mut ledger, "key", Some("second"), Cause::Change);
    ledger.committed(&writes, 2);
    assert_eq!(ledger.stored_value(b"key"), Some(&b"first"[..]));

    let writes = take_all(&mut ledger);
    ledger.committed(&writes, 3);
    assert_eq!(ledger.stored_value(b"key"), None);
    want(&mut ledger, "key", Some("third"), Cause::Change);
    ledger.review(|_| Decision::Write);
    assert_eq!(ledger.stored_value(b"key"), Some(&b"second"[..]));
}

#[test]
fn a_queue_with_many_keys_delays_another_queues_key_by_one_turn() {
    let mut ledger = Ledger::new(None);
    read(&mut ledger, 1, &[]);
    let mut want = |namespace: &str, count: usize| {
        for key in (0..count).map(|number| format!("{namespace}/{number}")) {
            ledger.want_in(QueueId::of(namespace), &key.as_bytes().into(), Some([0; 100].into()), Cause::Change);
        }
    };
    want("busy", 1000);
    want("quiet", 2);
    ledger.review(|_| Decision::Write);
    ledger.advance(std::time::Duration::from_secs(5));
    let mut quiet_keys = |limits| ledger.take(limits).iter().filter(|write| write.key.starts_with(b"quiet")).count();
    let one_value = BatchLimits { bytes: 100, ..ALL };
    assert_eq!(quiet_keys(one_value) + quiet_keys(one_value), 1);
    assert_eq!(quiet_keys(BatchLimits { writes: 17, ..ALL }), 1);
    assert_eq!(ledger.unwritten_for().as_secs_f64().round(), 5.0);
}
