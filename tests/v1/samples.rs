//! What a release has stored must decode the same for ever. `tests/data/samples.jsonl` only grows.

use std::collections::BTreeSet;
use std::fmt::Debug;

use base64::prelude::{BASE64_STANDARD, Engine};
use harness::repository;
use ksr::{contiv, v1};
use protox::prost_reflect::{DescriptorPool, DynamicMessage, ReflectMessage, Value as Field};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Deserialize)]
struct Sample {
    message: String,
    /// The value is in base64.
    protobuf: String,
    json: Value,
}

impl Sample {
    fn all() -> impl Iterator<Item = Self> {
        include_str!("../data/samples.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
    }

    fn bytes(&self) -> Vec<u8> {
        BASE64_STANDARD.decode(&self.protobuf).unwrap()
    }

    fn check<M: prost::Message + Default + Debug + PartialEq + Serialize + DeserializeOwned>(&self) {
        let message = M::decode(&*self.bytes()).unwrap();
        assert_eq!(serde_json::to_value(&message).unwrap(), self.json, "{}", self.message);
        assert_eq!(serde_json::from_value::<M>(self.json.clone()).unwrap(), message, "{}", self.message);
    }
}

#[test]
fn every_sample_decodes_as_it_always_has() {
    macro_rules! check {
        ($sample:ident, $($package:literal $module:ident [$($name:ident)*])*) => {
            match $sample.message.as_str() {
                $($(concat!($package, ".", stringify!($name)) => $sample.check::<$module::$name>(),)*)*
                other => panic!("add {other} to this test"),
            }
        };
    }
    for sample in Sample::all() {
        check!(sample,
            "ksr.v1" v1 [Namespace Node ServiceCidr Pod Service EndpointSlice Endpoints NetworkPolicy Complete Live]
            "ksr.v1" v1 [Behind Heartbeat FirewallEntry Address]
            "contiv" contiv [Namespace Pod Service Endpoints Node Policy Sfc Stats]
        );
    }
}

#[test]
fn every_field_and_enum_value_is_in_a_sample() {
    let root = repository().join("proto");
    let files = ["ksr/v1", "contiv"].into_iter().flat_map(|folder| root.join(folder).read_dir().unwrap());
    let descriptors = protox::compile(files.map(|file| file.unwrap().path()), [&root]).unwrap();
    let pool = DescriptorPool::from_file_descriptor_set(descriptors).unwrap();

    let mut unseen = BTreeSet::new();
    for message in pool.all_messages().filter(|message| !message.is_map_entry()) {
        unseen.extend(message.fields().map(|field| field.full_name().to_owned()));
    }
    for each in pool.all_enums() {
        unseen.extend(each.values().filter(|value| value.number() != 0).map(|value| value.full_name().to_owned()));
    }
    for sample in Sample::all() {
        let message = DynamicMessage::decode(pool.get_message_by_name(&sample.message).unwrap(), &*sample.bytes());
        cross_off(&message.unwrap(), &mut unseen);
    }
    assert!(unseen.is_empty(), "add a line to tests/data/samples.jsonl that has {unseen:?}");
}

fn cross_off(message: &DynamicMessage, unseen: &mut BTreeSet<String>) {
    assert_eq!(message.unknown_fields().count(), 0, "{} has lost a field", message.descriptor().name());
    for (field, value) in message.fields() {
        unseen.remove(field.full_name());
        for item in value.as_list().unwrap_or(std::slice::from_ref(value)) {
            match item {
                Field::Message(inner) => cross_off(inner, unseen),
                Field::EnumNumber(number) => {
                    unseen.remove(field.kind().as_enum().unwrap().get_value(*number).unwrap().full_name());
                }
                _ => {}
            }
        }
    }
}

#[test]
fn a_reader_takes_json_from_a_later_release() {
    let later = r#"{"node": "node-1", "newField": 1, "phase": "PHASE_NEW", "ports": [{"protocol": "PROTOCOL_NEW"}]}"#;
    let pod: v1::Pod = serde_json::from_str(later).unwrap();
    assert_eq!((&*pod.node, pod.phase()), ("node-1", v1::pod::Phase::Unrecognized));
    assert_eq!(pod.ports[0].protocol(), v1::Protocol::Unrecognized);
}
