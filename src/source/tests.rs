//! Tests the decoding of lists and watches, against a real API server and against damaged input.

use std::fmt::Debug;
use std::rc::Rc;

use bytes::Bytes;
use harness::ApiServer;
use k8s_openapi::api::{core::v1 as core, discovery::v1 as discovery, networking::v1 as networking};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use prost::encoding::encode_varint;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::json_list::JsonListFrames;
use super::wire::{Frames, ListFrames, ListPiece, MAGIC, MAX_FRAME, WatchFrames, WireError};
use super::*;

/// Compares what the watcher decodes from protobuf with the same fields of what `Full` decodes from JSON.
async fn agree<S, Full>(server: &ApiServer, api: &Rc<Api>)
where
    S: Slim + Clone + PartialEq + Debug,
    Full: k8s_openapi::ListableResource + DeserializeOwned + Serialize,
{
    let (events, mut received) = tokio::sync::mpsc::channel(1);
    let selection =
        Selection { target: Target::BuiltIn(S::RESOURCE), scope: Scope::default(), is_first: true, owner: None };
    let source = Source::new(api.clone(), Identity::read(api).await.unwrap(), 1);
    let (_ask, relist) = tokio::sync::watch::channel(());
    let feed = Feed { source, selection, converter: None, relist, tag: (), events, clock: Rc::default() };
    let mut decoded = Vec::new();
    let collect = async {
        loop {
            match received.recv().await.unwrap().1 {
                Event::InitApply(item) => decoded.push(item.object.get().unwrap().downcast_ref::<S>().unwrap().clone()),
                Event::Failed(failure) => panic!("{failure}"),
                Event::InitDone => return true,
                Event::NotServed => return false,
                _ => {}
            }
        }
    };
    let served = tokio::select! { served = collect => served, () = feed.run() => unreachable!() };
    let path = format!("{}/{}", resource::version_path(Full::API_VERSION), Full::URL_PATH_SEGMENT);
    let reply = server.admin.send(http::Method::GET, &path, None).await;
    assert_eq!(served, reply.is_ok(), "{path}");
    let Ok(reply) = reply else { return };
    let list: k8s_openapi::List<Full> = serde_json::from_value(reply).unwrap();
    let slimmed = |full| serde_json::from_str(&serde_json::to_string(full).unwrap()).unwrap();
    assert!(!decoded.is_empty(), "{path}");
    assert_eq!(decoded, list.items.iter().map(slimmed).collect::<Vec<S>>());
}

#[tokio::test]
async fn slim_decoding_agrees_with_k8s_openapi() {
    let server = ApiServer::started().await;
    for file in ["tests/data/contiv/cases.json", "tests/data/slim.json"] {
        let cases: Value = serde_json::from_slice(&std::fs::read(harness::repository().join(file)).unwrap()).unwrap();
        for object in cases["items"].as_array().unwrap() {
            server.admin.create(object).await;
        }
    }
    server.admin.delete(&harness::objects::pod("shop", "leaving")).await;
    let kubeconfig = server.kubeconfig();
    let cluster = Cluster {
        kubeconfig: Some(kubeconfig.clone()),
        last_resort: kubeconfig,
        context: None,
        requests_per_second: None,
        burst: None,
    };
    let api = Rc::new(Api::new(cluster, 1).await.unwrap());
    agree::<slim::Namespace, core::Namespace>(&server, &api).await;
    agree::<slim::Node, core::Node>(&server, &api).await;
    agree::<slim::Pod, core::Pod>(&server, &api).await;
    agree::<slim::Service, core::Service>(&server, &api).await;
    agree::<slim::Endpoints, core::Endpoints>(&server, &api).await;
    agree::<slim::EndpointSlice, discovery::EndpointSlice>(&server, &api).await;
    agree::<slim::NetworkPolicy, networking::NetworkPolicy>(&server, &api).await;
    agree::<slim::ServiceCidr, networking::ServiceCIDR>(&server, &api).await;
}

fn head(number: u64, length: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_varint(number << 3 | 2, &mut bytes);
    encode_varint(length, &mut bytes);
    bytes
}

fn field(number: u64, bytes: &[u8]) -> Vec<u8> {
    [&head(number, bytes.len() as u64), bytes].concat()
}

fn list_of(items: &[Vec<u8>]) -> Vec<u8> {
    let fields: Vec<_> = items.iter().flat_map(|item| field(2, item)).collect();
    [MAGIC, &field(1, b"type"), &field(2, &[field(1, b"metadata"), fields].concat())].concat()
}

fn read<Piece>(mut frames: impl Frames<Piece>, bytes: &[u8], chunk: usize) -> Result<Vec<Piece>, WireError> {
    let mut pieces = Vec::new();
    for chunk in bytes.chunks(chunk) {
        pieces.extend(frames.cut(chunk)?);
    }
    frames.finish().map(|()| pieces)
}

fn read_list(bytes: &[u8], chunk: usize) -> Result<Vec<Bytes>, WireError> {
    let pieces = read(ListFrames::default(), bytes, chunk)?.into_iter();
    Ok(pieces.filter_map(|piece| if let ListPiece::Item(item) = piece { Some(item) } else { None }).collect())
}

pub fn served_pods() -> Served {
    let target = Target::BuiltIn(slim::Pod::RESOURCE);
    Served { target, api_version: "v1".into(), kind: "Pod".into(), namespaced: true }
}

fn items() -> impl Strategy<Value = Vec<Vec<u8>>> {
    prop::collection::vec(prop::collection::vec(any::<u8>(), 1..200), 1..5)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_list_reads_whole_in_any_chunks_and_fails_if_cut_short(items in items(), chunk in 1..300usize, cut: prop::sample::Index) {
        let bytes = list_of(&items);
        prop_assert_eq!(read_list(&bytes, chunk).unwrap(), items);
        prop_assert_eq!(read_list(&bytes[..cut.index(bytes.len())], chunk), Err(WireError::Truncated));
    }

    #[test]
    fn a_watch_reads_whole_in_any_chunks_and_fails_if_cut_short(events in items(), chunk in 1..300usize, cut in 1..5usize) {
        let bytes: Vec<_> = events.iter().flat_map(|event| [&(event.len() as u32).to_be_bytes()[..], event].concat()).collect();
        prop_assert_eq!(read(WatchFrames::length_prefixed(), &bytes, chunk).unwrap(), events);
        prop_assert_eq!(read(WatchFrames::length_prefixed(), &bytes[..bytes.len() - cut], chunk), Err(WireError::Truncated));
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_header(length in MAX_FRAME as u64 + 1.., short in MAX_FRAME as u32 + 1..) {
        prop_assert_eq!(read_list(&[MAGIC, &head(2, u64::MAX), &head(2, length)].concat(), 3), Err(WireError::Oversized));
        prop_assert_eq!(read(WatchFrames::length_prefixed(), &short.to_be_bytes(), 3), Err(WireError::Oversized));
    }

    #[test]
    fn damaged_bytes_give_an_error_or_no_more_than_was_sent(items in items(), at: prop::sample::Index, byte: u8) {
        let mut bytes = list_of(&items);
        *at.get_mut(&mut bytes) = byte;
        prop_assert!(read_list(&bytes, 7).unwrap_or_default().concat().len() < bytes.len());
        let named = Target::Named { group: String::new(), plural: "pods".into(), version: None };
        for served in [served_pods(), Served { target: named, ..served_pods() }] {
            prop_assert!(served.change(items[0].clone().into()).is_err() && served.item(items[0].clone().into()).is_err());
        }
    }
}

#[test]
fn a_json_event_that_never_ends_is_refused() {
    assert_eq!(read(WatchFrames::lines(), &vec![b' '; MAX_FRAME + 1], 1 << 20), Err(WireError::Oversized));
    assert_eq!(read(WatchFrames::lines(), b"{}\n{", 1), Err(WireError::Truncated));
}

#[test]
fn an_object_that_cannot_be_decoded_is_still_named() {
    // The label's value is a number, where a string is expected.
    let label = field(11, &[field(1, b"app"), vec![2 << 3, 1]].concat());
    let pod = field(1, &[field(1, b"web"), field(3, b"shop"), field(6, b"7"), label].concat());
    let item = served_pods().item(pod.into()).unwrap();
    assert_eq!((item.id().as_str(), item.version.number()), ("shop/web", 7));
    assert!(item.object.get().unwrap_err().contains("labels"));
}

#[test]
fn a_json_list_reads_whole_in_any_chunks_and_fails_if_cut_short() {
    let items = [r#"{"a": "}\"]\\", "items": [{"metadata": {}}]}"#, r#"{"b": [[], {}]}"#];
    let metadata = r#"{"continue": "{"}"#;
    let other = r#""kind": "items", "other": [{"metadata": {}}]"#;
    let list = format!(r#" {{{other}, "items": [{}], "metadata" : {metadata}}}"#, items.join(", "));
    let read = |text: &str, chunk| read(JsonListFrames::default(), text.as_bytes(), chunk);
    let pieces =
        [ListPiece::Item(items[0].into()), ListPiece::Item(items[1].into()), ListPiece::Metadata(metadata.into())];
    for length in 1..list.len() {
        assert_eq!(read(&list, length).unwrap(), pieces);
        assert_eq!(read(&list[..length], 3), Err(WireError::Truncated));
    }
    assert_eq!(read("<html>{}", 3), Err(WireError::NotJson));
    assert_eq!(read(&format!(r#"{{"items": [{{"a": "{}"#, " ".repeat(MAX_FRAME)), 1 << 20), Err(WireError::Oversized));
}
