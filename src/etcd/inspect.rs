//! What the commands other than `run` ask of etcd.

use etcd_client::{Compare, CompareOp, DeleteOptions, GetOptions, TxnOp};

use super::connection::Connection;
use super::error::Error;

pub enum Span {
    Key(String),
    Prefix(String),
}

impl Span {
    fn delete(&self) -> TxnOp {
        match self {
            Self::Key(key) => TxnOp::delete(key.as_str(), None),
            Self::Prefix(prefix) => TxnOp::delete(prefix.as_str(), Some(DeleteOptions::new().with_prefix())),
        }
    }
}

impl Connection {
    pub async fn count(&self, prefix: &str) -> Result<i64, Error> {
        Ok(self
            .call(self.kv.clone().get(prefix, Some(GetOptions::new().with_prefix().with_count_only())))
            .await?
            .count())
    }

    /// Finds out whether the prefix may be read and written, and changes nothing: etcd checks the
    /// permissions of a branch that it does not take.
    pub async fn try_access(&self, prefix: &str) -> Result<(), Error> {
        self.count(prefix).await?;
        let never = Compare::version(prefix, CompareOp::Less, 0);
        self.commit(vec![never], vec![Span::Prefix(prefix.to_owned()).delete()]).await.map(drop)
    }

    /// Deletes unless a key under `election` has a lease, in one transaction. Gives whether it did.
    pub async fn delete_unless_contested(&self, spans: &[Span], election: &str) -> Result<bool, Error> {
        let nobody = Compare::lease(election, CompareOp::Equal, 0).with_prefix();
        Ok(self.commit(vec![nobody], spans.iter().map(Span::delete).collect()).await?.is_some())
    }

    /// etcd's version, and the alarms that it has raised.
    pub async fn health(&self) -> Result<(String, Vec<String>), Error> {
        let status = self.call(self.client.maintenance_client().status()).await?;
        Ok((status.version().to_owned(), status.errors().to_vec()))
    }
}
