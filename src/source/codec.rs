//! Decodes objects and watch events from protobuf or JSON. If an object's name can be read but the rest cannot be
//! decoded, its [`Item`] carries the error, so that the object does not hold up other objects.

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::event::{Event, Item, Json, LazyObject};
use super::failure::{Failure, malformed};
use super::json_list::JsonListFrames;
use super::resource::{Served, Target};
use super::version::Version;
use super::wire::{Frames, ListFrames, ListPiece, MAGIC, WatchFrames, WireError};
use super::{repair, slim};

pub const JSON: &str = "application/json";

pub struct ApiStatus {
    pub code: u16,
    pub message: Option<String>,
    pub retry_after: Option<Duration>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct JsonMetadata {
    name: String,
    namespace: String,
    creation_timestamp: Option<String>,
    resource_version: String,
    r#continue: String,
}

impl From<WireError> for Failure {
    fn from(error: WireError) -> Self {
        malformed(error)
    }
}

impl Served {
    pub fn is_protobuf(&self) -> bool {
        matches!(self.target, Target::BuiltIn(_))
    }

    pub fn media_type(&self) -> &'static str {
        if self.is_protobuf() { "application/vnd.kubernetes.protobuf" } else { JSON }
    }

    pub fn watch_frames(&self) -> WatchFrames {
        if self.is_protobuf() { WatchFrames::length_prefixed() } else { WatchFrames::lines() }
    }

    pub fn list_frames(&self) -> Box<dyn Frames<ListPiece>> {
        if self.is_protobuf() { Box::new(ListFrames::default()) } else { Box::new(JsonListFrames::default()) }
    }

    /// Returns a page's resource version and its continue token, which is empty on the last page.
    pub fn list_metadata(&self, bytes: Bytes) -> Result<(Version, String), Failure> {
        if self.is_protobuf() {
            let list = slim::ListMeta::decode(bytes).map_err(malformed)?;
            return Ok((Version::parse(&list.resource_version)?, list.r#continue));
        }
        let list: JsonMetadata = serde_json::from_slice(&bytes).map_err(malformed)?;
        Ok((Version::parse(&list.resource_version)?, list.r#continue))
    }

    pub fn item(&self, bytes: Bytes) -> Result<Item, Failure> {
        if let Target::BuiltIn(kind) = self.target {
            let header = repair::decode::<slim::Header>(&bytes).map_err(malformed)?.metadata.unwrap_or_default();
            return Ok(Item {
                version: Version::parse(&header.resource_version)?,
                created: header.creation_timestamp.map_or(0, |time| time.seconds),
                namespace: header.namespace,
                name: header.name,
                object: LazyObject::new(move || (kind.decode)(&bytes).map_err(|error| error.to_string())),
            });
        }
        #[derive(Deserialize)]
        struct Header {
            metadata: JsonMetadata,
        }
        let header = serde_json::from_slice::<Header>(&bytes).map_err(malformed)?.metadata;
        let created = header.creation_timestamp.and_then(|time| humantime::parse_rfc3339(&time).ok());
        Ok(Item {
            version: Version::parse(&header.resource_version)?,
            created: created.map_or(0, |time| crate::text::unix_millis(time) / 1000),
            namespace: header.namespace,
            name: header.name,
            object: Ok(Box::new(Json { bytes, api_version: self.api_version.clone(), kind: self.kind.clone() }) as _)
                .into(),
        })
    }

    /// Decodes one event of a watch, and returns it with the resource version that the watch has then reached.
    pub fn change(&self, frame: Bytes) -> Result<(Version, Event), Failure> {
        let (kind, object) = if self.is_protobuf() { protobuf_event(&frame) } else { json_event(&frame) }
            // The server may send a bare Status in place of an event.
            .unwrap_or_else(|| ("ERROR".to_owned(), frame.clone()));
        let event_for = match kind.as_str() {
            "ADDED" | "MODIFIED" => Event::Apply,
            "DELETED" => Event::Delete,
            "BOOKMARK" => |item: Item| Event::Bookmark(item.version.number()),
            _ => return Err(watch_failure(object)),
        };
        let item = self.item(if self.is_protobuf() { unwrap_envelope(&object)? } else { object })?;
        Ok((item.version.clone(), event_for(item)))
    }
}

fn watch_failure(object: Bytes) -> Failure {
    let ApiStatus { code, message, retry_after } = status(object);
    match code {
        0 => malformed("a watch event is neither a change nor a Status"),
        _ => Failure::Status { code, message: message.unwrap_or_default(), retry_after },
    }
}

fn protobuf_event(frame: &Bytes) -> Option<(String, Bytes)> {
    let event = slim::WatchEvent::decode(frame.clone()).ok()?;
    Some((event.r#type, event.object?.raw))
}

fn json_event(frame: &Bytes) -> Option<(String, Bytes)> {
    #[derive(Deserialize)]
    struct WatchEvent<'a> {
        r#type: String,
        #[serde(borrow)]
        object: &'a RawValue,
    }
    let event: WatchEvent = serde_json::from_slice(frame).ok()?;
    Some((event.r#type, frame.slice_ref(event.object.get().as_bytes())))
}

fn unwrap_envelope(bytes: &Bytes) -> Result<Bytes, Failure> {
    if !bytes.starts_with(MAGIC) {
        return Err(WireError::Garbled.into());
    }
    Ok(slim::Envelope::decode(bytes.slice(MAGIC.len()..)).map_err(malformed)?.raw)
}

/// Reads a Status in either encoding. Fields that cannot be read are left empty.
pub fn status(bytes: Bytes) -> ApiStatus {
    let (code, message, seconds) = match unwrap_envelope(&bytes) {
        Ok(raw) => {
            let status = slim::Status::decode(raw).unwrap_or_default();
            (status.code.into(), status.message, status.details.map_or(0, |details| details.retry_after_seconds.into()))
        }
        Err(_) => {
            let status: Value = serde_json::from_slice(&bytes).unwrap_or_default();
            let number = |value: &Value| value.as_i64().unwrap_or(0);
            let message = status["message"].as_str().unwrap_or_default().to_owned();
            (number(&status["code"]), message, number(&status["details"]["retryAfterSeconds"]))
        }
    };
    ApiStatus {
        code: code.try_into().unwrap_or(0),
        message: Some(message).filter(|message| !message.is_empty()),
        retry_after: u64::try_from(seconds).ok().filter(|seconds| *seconds > 0).map(Duration::from_secs),
    }
}
