//! Supplies the bearer token of a kubeconfig or a service account. As in kubectl, the last good contents of `tokenFile`
//! take precedence over `token`.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use http::HeaderValue;

use crate::tls;

/// Reading the file this often is enough, because a service account's token is replaced well before it expires.
const READ_EVERY: Duration = Duration::from_secs(60);

pub struct Token {
    file: Option<PathBuf>,
    latest: RefCell<(HeaderValue, Instant)>,
}

impl Token {
    pub fn new(given: Option<&str>, file: Option<PathBuf>) -> Result<Option<Self>, String> {
        let header = match (file.as_deref().map(read), given) {
            (Some(Ok(header)), _) => header,
            (_, Some(given)) => header("token", given)?,
            (Some(Err(why)), None) => return Err(why),
            (None, None) => return Ok(None),
        };
        Ok(Some(Self { file, latest: RefCell::new((header, Instant::now())) }))
    }

    /// Returns the value of the `Authorization` header.
    pub fn header(&self) -> HeaderValue {
        let (header, read_at) = &mut *self.latest.borrow_mut();
        if let Some(file) = self.file.as_ref().filter(|_| read_at.elapsed() >= READ_EVERY) {
            *header = read(file).unwrap_or_else(|_| header.clone());
            *read_at = Instant::now();
        }
        header.clone()
    }
}

fn read(file: &Path) -> Result<HeaderValue, String> {
    header(&format!("tokenFile: {}", file.display()), &String::from_utf8_lossy(&tls::read("tokenFile", file)?))
}

fn header(origin: &str, text: &str) -> Result<HeaderValue, String> {
    // A long token may have been wrapped over several lines. White space at the ends of a line is never part of a
    // token.
    let token: String = text.lines().map(str::trim).collect();
    if token.is_empty() {
        return Err(format!("{origin} is empty"));
    }
    let mut header =
        HeaderValue::try_from(format!("Bearer {token}")).map_err(|_| format!("{origin} holds a control character"))?;
    header.set_sensitive(true);
    Ok(header)
}
