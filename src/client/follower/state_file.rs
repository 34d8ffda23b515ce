//! Reads and writes the file in which a view keeps its state. `proto/ksr/saved/saved.proto` describes the format.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use openssl::sha::sha256;
use prost::Message;

use crate::messages::saved::State;

const SIGNATURE: &[u8] = b"ksr saved state ";
const HEADER: &[u8] = b"ksr saved state 1\n";

#[derive(Clone, Debug)]
pub struct StateFile {
    /// The path is absolute, because the program may change its working folder.
    pub path: PathBuf,
    folder: PathBuf,
    /// A save goes to a file whose name starts with this, which then replaces the state's file.
    temporary_prefix: OsString,
}

impl StateFile {
    /// Refuses a path that could never be saved to, and removes what saves that were cut short have left behind.
    pub fn open(path: &Path) -> Result<Self, String> {
        let refusal = |why: &str| format!("cannot keep the state in {}: {why}", path.display());
        let absolute = std::path::absolute(path).map_err(|error| refusal(&error.to_string()))?;
        let is_other = fs::metadata(path).is_ok_and(|found| !found.is_file()) || path.to_string_lossy().ends_with('/');
        let (Some(folder), Some(name), false) = (absolute.parent(), absolute.file_name(), is_other) else {
            return Err(refusal("it is not a regular file; give a file's path"));
        };
        let mut temporary_prefix = name.to_owned();
        temporary_prefix.push(".saving-");
        let entries = fs::read_dir(folder).map_err(|error| refusal(&format!("{error}; check its folder")))?;
        for entry in entries.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(temporary_prefix.as_encoded_bytes()) {
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(Self { folder: folder.to_owned(), temporary_prefix, path: absolute })
    }

    /// Returns the state, or `None` if there is no file. An error says why the file is of no use to this scope.
    pub fn read(&self, scope: &[String]) -> Result<Option<State>, String> {
        let bytes = match self.read_if_ours() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            outcome => outcome.map_err(|error| format!("it cannot be read ({error})"))?,
        };
        if bytes.len() == HEADER.len() && bytes != HEADER && bytes.starts_with(SIGNATURE) {
            return Err("it has the format of a later release".to_owned());
        }
        let whole = bytes.split_last_chunk().filter(|(contents, hash)| sha256(contents) == **hash);
        let state = whole.and_then(|(contents, _)| State::decode(contents.strip_prefix(HEADER)?).ok());
        match state.filter(|state| state.revision > 0) {
            None => Err("it is damaged, or is no saved state".to_owned()),
            Some(state) if state.scope != scope => Err("it is from a view of another cluster, node or kind".to_owned()),
            state => Ok(state),
        }
    }

    /// Reads only the start of any other file, which may be huge.
    fn read_if_ours(&self) -> io::Result<Vec<u8>> {
        let file = File::open(&self.path)?;
        let mut bytes = Vec::new();
        (&file).take(HEADER.len() as u64).read_to_end(&mut bytes)?;
        if bytes == HEADER {
            (&file).read_to_end(&mut bytes)?;
        }
        Ok(bytes)
    }

    /// Renames the file, so that the next save does not destroy what someone else may have written.
    pub fn set_aside(&self) -> io::Result<PathBuf> {
        let other = self.path.with_added_extension("ignored");
        fs::rename(&self.path, &other).map(|()| other)
    }

    /// Replaces the file atomically, and returns its size.
    pub fn write(&self, state: &State) -> io::Result<usize> {
        let mut bytes = HEADER.to_vec();
        state.encode(&mut bytes)?;
        bytes.extend(sha256(&bytes));
        let mut temporary = tempfile::Builder::new().prefix(&self.temporary_prefix).tempfile_in(&self.folder)?;
        temporary.as_file_mut().write_all(&bytes)?;
        temporary.as_file().sync_all()?;
        temporary.persist(&self.path)?;
        Ok(bytes.len())
    }
}
