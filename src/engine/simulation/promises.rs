//! Two replicas reflect one cluster through two reflectors, and must keep the promises of `docs/guarantees.md`.

use fastrand::Rng;

use super::cluster::{NAMES, NAMESPACES, Name, Object, RESOURCES};
use super::instance::Instance;
use super::oracle::{JUNK, Oracle};
use super::reflectors::Shape;
use super::store::Change;
use super::world::Disturbance::{self, *};
use super::world::{Driver, Installation, Scenario, Step, World};

pub struct Promises {
    /// If this is true, each namespace has its own inputs.
    is_split: bool,
    /// There is one for each reflector. A step's instance also picks one of these.
    oracles: Vec<Oracle>,
}

pub fn run(mut world: World) {
    let is_split = world.random.u8(..4) > 0;
    let shapes = world.random.choose_multiple(Shape::ALL, 2);
    let oracles: Vec<_> = shapes.into_iter().map(|shape| Oracle::new(shape, shape.reflector(is_split))).collect();
    world.max_operations = world.random.choice([3, 4, 128, 128]).unwrap();
    world.install(oracles.iter().map(|oracle| oracle.reflector.clone()).collect(), 2);
    Driver { world, scenario: Promises { is_split, oracles } }.run();
}

impl Scenario for Promises {
    const ROUNDS: usize = 3;
    const ROUTINE: &[Disturbance] =
        &[PutObject, PutObject, PutObject, DeleteObject, DeleteObject, BreakObject, Bookmark, PeriodicResync, BackUp];

    fn pick_object(&self, random: &mut Rng, instance: usize) -> (Name, u8) {
        let resource = random.choice(self.oracles[instance].shape.resources()).unwrap();
        let namespace = random.choice(NAMESPACES).unwrap();
        (Name { resource, namespace, name: random.choice(NAMES).unwrap() }, random.u8(..3))
    }

    /// Another writer overwrites, deletes or adds a key.
    fn tamper(&mut self, world: &mut World, step: &Step) -> Option<Change> {
        let oracle = &mut self.oracles[step.instance];
        let key = oracle.shape.key(&Object::at(step.name, world.random.u8(1..3)))?;
        let key = format!("{}{key}", oracle.reflector.storage.prefix);
        oracle.tampered.insert(key.clone());
        Some((key, world.random.bool().then(|| JUNK.to_vec())))
    }

    /// Notes which reflectors the step can affect. What happens to a standby affects none.
    fn before_step(&mut self, world: &World, &Step { disturbance, instance: number, input, name, .. }: &Step) {
        let Installation { cluster, election, .. } = &world.installations[0];
        let instance = &world.instances[number];
        let leads = election.leader.is_none_or(|leader| leader == instance.process);
        let watched = instance.feeds[input].selection.target.plural();
        for (reflector, Oracle { shape, excuses, .. }) in self.oracles.iter_mut().enumerate() {
            let hits_its_input = leads && shape.resources().contains(&watched);
            excuses.differed |= match disturbance {
                PutObject | DeleteObject | BreakObject => shape.resources().contains(&name.resource),
                Tamper => reflector == number,
                _ => matches!(disturbance, Wipe | Restore),
            };
            excuses.missed |= match disturbance {
                BreakRequest => hits_its_input,
                ExpireVersions => hits_its_input || excuses.paused,
                // Its next watch may find that its version has expired.
                EndWatch => hits_its_input && cluster.compacted > 0,
                ForcedResync | DenyWrite | LoseEtcd | Crash | Stop => leads,
                Tamper => reflector == number,
                _ => matches!(disturbance, LosePermission | EndLease | Wipe | Restore),
            };
            excuses.paused |= disturbance == EndWatch && hits_its_input;
            excuses.restored |= disturbance == Restore;
        }
        if matches!(disturbance, Wipe | Restore) {
            self.oracles.iter_mut().for_each(Oracle::forget);
        }
    }

    /// An input that has been behind since an earlier hand-over closes its watch to list again.
    fn after_engine_step(&mut self, Instance { feeds, engine, .. }: &Instance) {
        let mut inputs = feeds.iter().zip(&engine.router.inputs.states);
        if inputs.any(|(feed, input)| feed.is_relist_wanted && input.is_behind()) {
            self.oracles.iter_mut().for_each(|oracle| oracle.excuses.missed = true);
        }
    }

    fn check_write(&mut self, world: &World, _: usize, (key, value): &Change) {
        let oracle = self.oracles.iter_mut().find(|oracle| oracle.owns(key));
        let oracle = oracle.unwrap_or_else(|| panic!("promise 3: {key} is not ksr's"));
        oracle.check_write(key, value.as_ref(), &world.installations[0].cluster, &world.store);
    }

    fn check_settled(&mut self, world: &World) {
        self.check_live(world);
        if !world.has_lost_permission() {
            self.check_resynced(world);
        }
        let cluster = &world.installations[0].cluster;
        self.oracles.iter_mut().for_each(|oracle| oracle.check_settled(cluster, &world.store, self.is_split));
    }

    /// Checks promise 7: nothing is remembered of objects and keys that are gone.
    fn check_resynced(&self, world: &World) {
        for instance in world.instances.iter().filter(|instance| !instance.is_stopped) {
            let router = &instance.engine.router;
            for (reconciler, oracle) in router.reconcilers.iter().zip(&self.oracles) {
                let names = world.installations[0].cluster.objects.keys();
                let objects = names.filter(|name| oracle.shape.resources().contains(&name.resource)).count();
                assert_eq!(reconciler.object_count(&router.inputs), objects, "promise 7: objects");
                if instance.session.is_some() {
                    // A delete of a key that someone else had deleted is remembered until the next resync.
                    let keys = world.store.under(&oracle.reflector.storage.prefix).count() + oracle.tampered.len();
                    let kept = reconciler.skipped_objects();
                    assert!(reconciler.objects.slot_count() <= keys + kept, "promise 7: {:?}", oracle.shape);
                    let records = reconciler.ownership.records().map_or(0, |records| records.slot_count());
                    assert!(records <= objects + kept * RESOURCES.len(), "promise 7: owner records");
                }
            }
        }
    }
}

impl Promises {
    /// The marker `live` must be absent while the leader has an input that is not watched.
    fn check_live(&self, world: &World) {
        let leader = world.instances.iter().find(|instance| instance.session.is_some()).expect("nobody leads");
        for Oracle { shape, reflector, .. } in &self.oracles {
            let mut unwatched = leader.feeds.iter().filter(|feed| !feed.is_watching());
            if unwatched.any(|feed| shape.resources().contains(&feed.selection.target.plural())) {
                let mut markers = reflector.storage.markers.iter().flat_map(|prefix| world.store.under(prefix));
                assert!(markers.all(|(name, _)| name != "live"), "{shape:?} is marked live while it is stuck");
            }
        }
    }
}
