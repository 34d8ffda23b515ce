//! How an object's namespace and name make a key, relative to its reflector's prefix, and back.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// `[<namespace>/]<name>`
    Plain,
    /// `<node>/<namespace>/<name>`
    ByNode,
    /// `<name>[/namespace/<namespace>]`
    Contiv,
    /// `<name>-namespace-<namespace>`
    Sfc,
    /// Whatever an expression gives.
    Free,
}

impl Layout {
    pub fn keys_can_clash(self) -> bool {
        matches!(self, Self::Sfc | Self::Free)
    }

    /// `None` where the key takes more than the names.
    pub fn key(self, namespace: &str, name: &str) -> Option<String> {
        match self {
            Self::ByNode | Self::Free => None,
            _ if namespace.is_empty() => Some(name.to_owned()),
            Self::Plain => Some([namespace, "/", name].concat()),
            Self::Contiv => Some([name, "/namespace/", namespace].concat()),
            Self::Sfc => Some([name, "-namespace-", namespace].concat()),
        }
    }

    /// The namespace and the name.
    pub fn split(self, key: &str) -> (&str, &str) {
        let name_first = |separator| key.rsplit_once(separator).map(|(name, namespace)| (namespace, name));
        let parts = match self {
            Self::Plain => key.split_once('/'),
            Self::ByNode => key.split_once('/').and_then(|(_, rest)| rest.split_once('/')),
            Self::Contiv => name_first("/namespace/"),
            Self::Sfc => name_first("-namespace-"),
            Self::Free => None,
        };
        parts.unwrap_or(("", key))
    }
}
