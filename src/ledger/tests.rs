use super::*;

const ALL: BatchLimits = BatchLimits { writes: usize::MAX, bytes: usize::MAX };

fn give(ledger: &mut Ledger, created: i64, id: &str, key: &str, value: &str) {
    ledger.apply(0, &Owner { created, id: id.into() }, vec![(key.to_owned(), Some(value.into()))]);
}

fn read(ledger: &mut Ledger, stored: &[(&str, &str)]) {
    ledger.read_started(1);
    stored.iter().for_each(|(key, value)| ledger.observe(key.as_bytes(), Some(value.as_bytes()), 1));
    ledger.read_finished();
}

#[test]
fn memory_follows_the_objects_while_nothing_can_be_written() {
    let mut ledger = Ledger::new(1, false, None);
    for index in 0..10_000 {
        let name = index.to_string();
        give(&mut ledger, 0, "busy", "busy", &name);
        give(&mut ledger, 0, &name, &name, "short-lived");
        ledger.remove(&name);
    }
    assert_eq!((ledger.object_count(), ledger.pending()), (1, 1));
    assert!(ledger.slots.len() < 100 && ledger.queue.len() < 100);
}

#[test]
fn the_loser_of_a_clash_does_not_overwrite_the_winner_during_a_list() {
    let mut ledger = Ledger::new(1, true, None);
    read(&mut ledger, &[("key", "old")]);
    ledger.list_started(0, 1);
    give(&mut ledger, 2, "a-young", "key", "young");
    assert!(ledger.take(ALL).is_empty());
    give(&mut ledger, 1, "z-old", "key", "old");
    ledger.list_finished(0);
    assert!(ledger.take(ALL).is_empty() && ledger.is_whole());

    ledger.remove("z-old");
    assert_eq!(ledger.take(ALL)[0].value.as_deref(), Some(&b"young"[..]));
}

#[test]
fn one_namespace_that_cannot_be_listed_stops_the_sweep_but_not_the_others_deletes() {
    let mut ledger = Ledger::new(2, false, None);
    read(&mut ledger, &[("listed", "1"), ("unlisted", "1")]);
    ledger.list_started(0, 1);
    give(&mut ledger, 0, "listed", "listed", "1");
    ledger.list_finished(0);
    ledger.remove("listed");
    let writes: Vec<_> = ledger.take(ALL).into_iter().map(|write| (write.key.to_vec(), write.change)).collect();
    assert_eq!(writes, [(b"listed".to_vec(), Change::Delete)]);
}

#[test]
fn a_term_that_ends_before_catching_up_passes_on_what_it_inherited() {
    let mut ledger = Ledger::new(1, false, None);
    ledger.list_started(0, 5);
    ledger.list_finished(0);
    ledger.inherit(u64::MAX);
    ledger.inherit(0);
    assert!(ledger.is_behind());
    ledger.list_requested(0);
    ledger.list_started(0, 6);
    ledger.list_finished(0);
    ledger.inherit(6);
    assert!(!ledger.is_behind());
}

#[test]
fn steady_changes_do_not_keep_the_store_from_being_whole() {
    let mut ledger = Ledger::new(1, false, None);
    read(&mut ledger, &[]);
    ledger.list_started(0, 1);
    give(&mut ledger, 0, "a", "a", "1");
    ledger.list_finished(0);
    let first = ledger.take(ALL);
    give(&mut ledger, 0, "a", "a", "2");
    assert!(!ledger.is_whole() && ledger.has_gaps());
    ledger.committed(&first, 2);
    assert!(ledger.is_whole() && ledger.pending() == 1);
}
