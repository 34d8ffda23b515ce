//! Reads the cluster and etcd into the ledgers as `ksr run` would, for the commands that write nothing.

use std::rc::Rc;

use anyhow::{Result, bail};

use super::output::Progress;
use crate::config::Settings;
use crate::engine::{Feeds, Folder, Reconciler, Router};
use crate::etcd::{self, Connection, Observation};
use crate::reflector::Reflector;
use crate::source::{Api, Identity, Source};

/// A `Survey` runs the reflectors in memory, to learn which keys they would write.
pub struct Survey {
    feeds: Feeds,
    pub identity: Identity,
    pub router: Router,
    pub progress: Progress,
}

impl Survey {
    /// Lists the cluster, and returns once every reflector has listed its objects or found that its resource is not
    /// served.
    pub async fn new(settings: &Settings, reflectors: &[Rc<Reflector>]) -> Result<Self> {
        let router = Router::new(reflectors, settings.encoding);
        let inputs = router.inputs.selections.len();
        let api = Rc::new(Api::new(settings.kubernetes.clone(), inputs).await?);
        let identity = Identity::read(&api).await?;
        let feeds = Feeds::start(&Source::new(api, identity.clone(), inputs), &router);
        let mut survey = Self { feeds, identity, router, progress: Progress::new() };
        survey.follow(|reconciler| reconciler.is_listed() || reconciler.is_waiting()).await?;
        Ok(survey)
    }

    /// Applies the cluster's events until `done` is true for every reflector.
    pub async fn follow(&mut self, done: impl Fn(&Reconciler) -> bool) -> Result<()> {
        while !self.router.reconcilers.iter().all(&done) {
            self.feeds.wait().await;
            self.feeds.drain().for_each(|(input, event)| self.router.receive(input, &event));
            self.router.relists.drain(..).for_each(|input| self.feeds.relist(input));
            self.router.review();
            let all = &self.router.reconcilers;
            let inputs = &self.router.inputs;
            for reconciler in all {
                if let Some(failure) = reconciler.source_failure(inputs) {
                    bail!("{}: {failure}", reconciler.reflector.name);
                }
            }
            let objects = || all.iter().map(|reconciler| reconciler.object_count(inputs)).sum::<usize>();
            self.progress.show(|| format!("reading the cluster: {} objects", objects()));
        }
        self.router.finish_work();
        Ok(())
    }

    /// Reads the reflectors' keys from etcd, and returns the revision of the read.
    pub async fn read_store(&mut self, connection: &Connection) -> Result<i64> {
        let mut revision = 0;
        let mut read = 0;
        for (id, prefix) in self.router.folders().into_iter().filter(|(id, _)| id.folder != Folder::Markers) {
            let mut observe = async |observation| {
                if let Observation::Keys(keys) = &observation {
                    read += keys.len();
                    self.progress.show(|| format!("reading etcd: {read} keys"));
                }
                self.router.observe(id, &observation);
            };
            revision = etcd::read(connection, &prefix, revision, &mut observe).await?;
        }
        self.router.review();
        Ok(revision)
    }

    pub fn finish(self) -> Router {
        self.router
    }
}
