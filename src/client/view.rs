//! A view follows several kinds on one connection, and delivers one state and then batches of changes.

use std::any::{Any, type_name};
use std::fmt::Debug;
use std::future::poll_fn;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::Stream;

use super::addresses::Addresses;
use super::applied::Applied;
use super::batch::Batch;
use super::error::Error;
use super::firewall::Firewall;
use super::metrics::{Instruments, Metrics};
use super::resource::{Namespaced, Resource, decode_object};
use super::scope::Scope;
use super::session::{Session, Source};
use super::state::State;
use super::table::{Decode, ValueTable};
use crate::etcd::KeyRange;
use crate::keyspace::{ADDRESSES, PODS_BY_NODE, is_dns_name, overlap};
use crate::messages::v1;

/// The builder selects what a [`View`] holds. [`Client::view`](super::Client::view) returns a builder.
#[derive(Debug)]
#[must_use]
pub struct ViewBuilder {
    source: Source,
    scopes: Vec<Scope>,
    pub(super) state: State,
    file: Option<PathBuf>,
    metrics: Option<(Metrics, String)>,
    /// `start` returns this error, which is from the first invalid call.
    error: Option<String>,
}

/// A view holds a state that follows etcd, and yields the batches that change the state. It runs until it is dropped.
#[derive(Debug)]
pub struct View {
    session: Session,
    state: State,
    instruments: Arc<Instruments>,
}

impl ViewBuilder {
    pub(crate) fn new(source: Source) -> Self {
        Self { source, scopes: Vec::new(), state: State::default(), file: None, metrics: None, error: None }
    }

    /// Adds every object of a kind.
    pub fn all<R: Resource>(self) -> Self {
        let scope = Scope::under(&self.source.cluster_prefix, R::PLURAL, "");
        self.objects::<R>(scope)
    }

    /// Adds the objects of a kind in one namespace. Call this method once for each namespace.
    pub fn in_namespace<R: Namespaced>(self, namespace: &str) -> Self {
        let scope = Scope::under(&self.source.cluster_prefix, R::PLURAL, &format!("{namespace}/"));
        self.check_name("namespace", namespace).objects::<R>(scope)
    }

    /// Adds the pods of one node. The view can hold no other pods, and the reflector must have `pods-by-node` turned
    /// on.
    pub fn pods_on_node(self, node: &str) -> Self {
        let scope = Scope::under(&self.source.cluster_prefix, PODS_BY_NODE, &format!("{node}/")).of_node(node);
        let prefix_len = scope.key_range.start().len();
        if self.scopes.iter().any(|other| other.writers == scope.writers && other.key_range != scope.key_range) {
            return self.refuse("a view holds the pods of one node; start another for the second".to_owned());
        }
        self.check_name("node", node).add(scope, prefix_len, decode_object::<v1::Pod>)
    }

    /// Adds one `Node` object.
    pub fn node(self, node: &str) -> Self {
        let key_range = KeyRange::Key(self.source.cluster_prefix.objects(v1::Node::PLURAL) + node);
        let scope = Scope { key_range, ..Scope::under(&self.source.cluster_prefix, v1::Node::PLURAL, node) };
        self.check_name("node", node).objects::<v1::Node>(scope.of_node(node))
    }

    /// Adds what [`Backends`](super::Backends) needs: all services, all endpoint slices, and the node itself for its
    /// zone.
    pub fn backends(self, node: &str) -> Self {
        self.all::<v1::Service>().all::<v1::EndpointSlice>().node(node)
    }

    /// Adds one node's pods with their rules, and the sets that the rules name. The reflector must have `firewall`
    /// turned on.
    pub fn firewall(mut self, node: &str) -> Self {
        if self.state.table::<Firewall>().is_some() {
            return self.refuse("a view holds the firewall of one node; start another for the second".to_owned());
        }
        let firewall = Firewall::new(&self.source.cluster_prefix, node);
        self.scopes.push(firewall.scope(&self.source.cluster_prefix).of_node(node));
        self.state.tables.push(Box::new(firewall));
        self.check_name("node", node)
    }

    /// Adds the owner of every address in the cluster. The reflector must have `addresses` turned on.
    pub fn addresses(mut self) -> Self {
        if self.state.table::<Addresses>().is_none() {
            self.scopes.push(Scope { is_paged: true, ..Scope::under(&self.source.cluster_prefix, ADDRESSES, "") });
            self.state.tables.push(Box::new(Addresses::new(self.source.cluster_prefix.objects(ADDRESSES))));
        }
        self
    }

    /// Adds the keys under `prefix`, which the custom reflector `name` writes. Call this method for every reflector
    /// that shares the prefix, or else the other reflectors' keys will seem deleted after a wipe. Name a reflector of
    /// another cluster as `cluster/name`.
    pub fn custom(self, name: &str, prefix: &str) -> Self {
        let (cluster, name) = name.split_once('/').unwrap_or((self.source.cluster_prefix.cluster(), name));
        let cluster_prefix = match self.source.cluster_prefix.sibling(cluster) {
            Ok(cluster_prefix) => cluster_prefix,
            Err(why) => return self.refuse(why),
        };
        if overlap(prefix, self.source.cluster_prefix.siblings()) {
            let reserved = self.source.cluster_prefix.siblings().to_owned();
            return self
                .refuse(format!("the prefix {prefix:?} overlaps {reserved}; give the custom reflector's own prefix"));
        }
        if name.is_empty() || name.contains('/') {
            return self.refuse(format!("{name:?} is not a custom reflector's name; give its `name` setting"));
        }
        let scope = Scope::new(KeyRange::Prefix(prefix.to_owned()), [(cluster_prefix, format!("custom/{name}"))]);
        self.add(scope, 0, |_, value| Ok(value))
    }

    /// Makes the view save its state in this file, and start from it. Each view needs a file of its own, in a folder that
    /// exists. A state from the file comes as [`Saved`](super::Stale::Saved), and is stale until etcd has confirmed it.
    pub fn state_file(self, file: impl Into<PathBuf>) -> Self {
        Self { file: Some(file.into()), ..self }
    }

    /// Adds the view to `metrics`, with `name` as its label `view`. Call [`Batch::mark_applied`] for each batch.
    pub fn metrics(self, metrics: &Metrics, name: &str) -> Self {
        Self { metrics: Some((metrics.clone(), name.to_owned())), ..self }
    }

    /// Starts the view, which connects in the background. This method must be called within a tokio runtime.
    pub fn start(self) -> Result<View, Error> {
        if let Some(error) = self.error {
            return Err(Error(error));
        }
        if self.scopes.is_empty() {
            return Err(Error("the view is empty; name a kind, such as with all::<Service>()".to_owned()));
        }
        let session = match &self.file {
            Some(file) => Session::start_from(file, self.source, self.scopes).map_err(Error)?,
            None => Session::start(self.source, self.scopes),
        };
        let instruments = Arc::new(Instruments { mailbox: session.mailbox.clone(), applied: Applied::default() });
        if let Some((metrics, name)) = &self.metrics {
            metrics.register(name, &instruments).map_err(Error)?;
        }
        Ok(View { session, state: self.state, instruments })
    }

    fn objects<R: Resource>(self, scope: Scope) -> Self {
        let prefix_len = self.source.cluster_prefix.objects(R::PLURAL).len();
        self.add(scope, prefix_len, decode_object::<R>)
    }

    fn add<T: Debug + PartialEq + Send + Sync + 'static>(
        mut self,
        scope: Scope,
        prefix_len: usize,
        decode: Decode<T>,
    ) -> Self {
        let mut tables = self.state.tables.iter_mut();
        match tables.find_map(|table| (table.as_mut() as &mut dyn Any).downcast_mut::<ValueTable<T>>()) {
            Some(table) if table.prefix_len == prefix_len => table.key_ranges.push(scope.key_range.clone()),
            Some(_) => {
                let kind = type_name::<T>();
                return self.refuse(format!("a view has {kind} either by node or by namespace; start another view"));
            }
            None => self.state.tables.push(Box::new(ValueTable::new(scope.key_range.clone(), prefix_len, decode))),
        }
        self.scopes.push(scope);
        self
    }

    /// Rejects a name that no object can have, because the view would otherwise stay current and empty for ever.
    fn check_name(self, what: &str, name: &str) -> Self {
        match is_dns_name(name) {
            true => self,
            false => self.refuse(format!("no {what} can be called {name:?}; give its name as kubectl shows it")),
        }
    }

    fn refuse(mut self, error: String) -> Self {
        self.error.get_or_insert(error);
        self
    }
}

impl View {
    /// Waits for a change, and applies it to the state. An agent that calls less often gets larger batches. The future
    /// is safe to cancel, so it can be a branch of `tokio::select!`.
    pub async fn next(&mut self) -> Batch {
        poll_fn(|context| self.poll_batch(context)).await
    }

    /// Returns the state as of the last batch. The result is `None` until every kind has been complete, so an empty
    /// state really means that there are no objects.
    pub fn state(&self) -> Option<&State> {
        self.state.revision.map(|_| &self.state)
    }

    /// Returns how often the view has begun to read all its keys. The benchmark reports this number.
    #[doc(hidden)]
    pub fn full_reads(&self) -> u64 {
        self.session.mailbox.status().full_reads
    }

    fn poll_batch(&mut self, context: &mut Context) -> Poll<Batch> {
        loop {
            let batch = self.state.apply(ready!(self.session.poll_update(context)));
            let has_changes = batch.as_ref().is_some_and(|batch| batch.is_first_state || !batch.changes.is_empty());
            let receipt = self.instruments.applied.deliver(has_changes, self.state.current_until());
            if let Some(batch) = batch {
                for value in &batch.undecodable {
                    self.session.mailbox.log.problem(&format!("cannot decode {}: {}", value.key, value.reason));
                }
                return Poll::Ready(Batch { receipt: Some(receipt), ..batch });
            }
        }
    }
}

impl Stream for View {
    type Item = Batch;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Batch>> {
        self.get_mut().poll_batch(context).map(Some)
    }
}
