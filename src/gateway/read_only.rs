//! Tells the calls that only read from all others. A call that is not listed here is refused, so one that a later etcd
//! adds is refused too.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use prost::Message;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tonic::Status;
use tonic::body::Body;

pub const WATCH: &str = "/etcdserverpb.Watch/Watch";
const TRANSACTION: &str = "/etcdserverpb.KV/Txn";
const ALARM: &str = "/etcdserverpb.Maintenance/Alarm";
/// These calls change nothing, whatever their requests hold.
const READS: [&str; 6] = [
    "/etcdserverpb.KV/Range",
    WATCH,
    "/etcdserverpb.Lease/LeaseTimeToLive",
    "/etcdserverpb.Maintenance/Status",
    "/etcdserverpb.Cluster/MemberList",
    // A client that has a password goes on when etcd answers that it has no users.
    "/etcdserverpb.Auth/Authenticate",
];
/// This is etcd's own default limit.
const MAX_REQUEST_BYTES: usize = 1536 << 10;
/// A request is held in memory until it is whole, so only a few large ones are read at a time. ksr's clients seldom send one.
const LARGE_REQUEST_BYTES: usize = 48 << 10;
const MAX_LARGE_REQUESTS: usize = 8;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// A gRPC message starts with a byte that says whether it is compressed, and four bytes of length.
const FRAME_HEADER_BYTES: usize = 5;

/// This is etcd's `TxnRequest`, without the fields that could write.
#[derive(Message)]
struct Transaction {
    #[prost(bytes = "vec", repeated, tag = "1")]
    compare: Vec<Vec<u8>>,
    #[prost(message, repeated, tag = "2")]
    success: Vec<Operation>,
    #[prost(message, repeated, tag = "3")]
    failure: Vec<Operation>,
}

#[derive(Message)]
struct Operation {
    #[prost(bytes = "vec", optional, tag = "1")]
    range: Option<Vec<u8>>,
}

/// This is etcd's `AlarmRequest`, without its action. The default action lists the alarms.
#[derive(Message)]
struct AlarmQuery {
    #[prost(uint64, tag = "2")]
    member: u64,
    #[prost(int32, tag = "3")]
    alarm: i32,
}

/// Returns the request's body to pass on to etcd, or `None` if the call might change something.
pub async fn checked_body(method: &str, body: Incoming) -> Result<Option<Body>, Status> {
    let check = match method {
        TRANSACTION => encode_again::<Transaction>,
        ALARM => encode_again::<AlarmQuery>,
        _ => return Ok(READS.contains(&method).then(|| Body::new(body))),
    };
    let frame = timeout(REQUEST_TIMEOUT, read_whole(body))
        .await
        .map_err(|_| Status::unavailable("the request took too long"))??;
    Ok(check(&frame).map(|frame| Body::new(Full::new(frame))))
}

async fn read_whole(mut body: Incoming) -> Result<Vec<u8>, Status> {
    static LARGE_REQUESTS: Semaphore = Semaphore::const_new(MAX_LARGE_REQUESTS);
    let mut bytes = Vec::new();
    let mut turn = None;
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| Status::cancelled(error.to_string()))?;
        bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
        if bytes.len() > MAX_REQUEST_BYTES {
            return Err(Status::invalid_argument("etcdserver: request is too large"));
        }
        if bytes.len() > LARGE_REQUEST_BYTES && turn.is_none() {
            turn = Some(LARGE_REQUESTS.acquire().await);
        }
    }
    Ok(bytes)
}

/// Decodes a request as a type that cannot express a write, and encodes it again. So etcd gets no write even if it would
/// have read the original differently. A request that loses a field on the way is refused.
fn encode_again<M: Message + Default>(frame: &[u8]) -> Option<Bytes> {
    let (header, original) = frame.split_at_checked(FRAME_HEADER_BYTES)?;
    let message = M::decode(original).ok()?.encode_to_vec();
    let new_header = [&[0][..], &u32::try_from(message.len()).ok()?.to_be_bytes()].concat();
    (new_header == header && message.len() == original.len()).then(|| [new_header, message].concat().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const RANGE: u8 = 1;
    const WRITES: [u8; 3] = [2, 3, 4];

    fn field(number: u8, contents: &[u8]) -> Vec<u8> {
        [&[number << 3 | 2, contents.len() as u8], contents].concat()
    }

    fn frame(message: &[u8]) -> Vec<u8> {
        [&[0, 0, 0, 0, message.len() as u8], message].concat()
    }

    #[test]
    fn a_transaction_passes_only_if_every_operation_reads() {
        let key = field(1, b"/key");
        let read = field(RANGE, &key);
        let reads = frame(&[field(1, &key), field(2, &read), field(3, &read)].concat());
        assert_eq!(encode_again::<Transaction>(&reads).unwrap(), reads);
        for write in WRITES.map(|number| field(number, &key)) {
            // Of two fields in one operation, etcd takes the last.
            for operation in [write.clone(), [&read[..], &write].concat(), [&write[..], &read].concat()] {
                for branch in [2, 3] {
                    let request = frame(&[field(2, &read), field(branch, &operation)].concat());
                    assert_eq!(encode_again::<Transaction>(&request), None, "{request:?}");
                }
            }
        }
    }

    #[test]
    fn a_request_must_be_one_plain_message() {
        let reads = frame(&field(2, &field(RANGE, b"")));
        let compressed = [&[1], &reads[1..]].concat();
        let followed_by_a_read = [&reads[..], &reads[FRAME_HEADER_BYTES..]].concat();
        for request in [&compressed, &followed_by_a_read, &reads.repeat(2), &reads[..6], &reads[..3], &[][..]] {
            assert_eq!(encode_again::<Transaction>(request), None, "{request:?}");
        }
    }

    #[test]
    fn alarms_can_only_be_listed() {
        assert!(encode_again::<AlarmQuery>(&frame(&[])).is_some());
        for action in [1, 2] {
            assert_eq!(encode_again::<AlarmQuery>(&frame(&[1 << 3, action, 3 << 3, 1])), None);
        }
    }
}
