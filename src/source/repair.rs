//! Repairs strings that are not valid UTF-8. Protobuf requires UTF-8 but the API server does not, so an object that
//! fails to decode is decoded again with its invalid bytes replaced by U+FFFD.

use std::sync::LazyLock;

use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};
use prost::{DecodeError, Message, Name};
use prost_types::field_descriptor_proto::Type;
use prost_types::{DescriptorProto, FileDescriptorProto};

static SLIM: LazyLock<FileDescriptorProto> = LazyLock::new(|| {
    FileDescriptorProto::decode(&include_bytes!(concat!(env!("OUT_DIR"), "/slim.descriptor"))[..]).unwrap_or_default()
});

pub fn decode<M: Message + Name + Default>(bytes: &[u8]) -> Result<M, DecodeError> {
    M::decode(bytes).or_else(|error| M::decode(&*repair(bytes, &M::full_name()).ok_or(error)?))
}

/// Returns the message with its strings repaired, or `None` if the bytes are not a message at all.
fn repair(mut bytes: &[u8], type_name: &str) -> Option<Vec<u8>> {
    let message = descriptor(type_name)?;
    let mut repaired = Vec::with_capacity(bytes.len());
    while !bytes.is_empty() {
        let (number, wire_type) = decode_key(&mut bytes).ok()?;
        encode_key(number, wire_type, &mut repaired);
        match wire_type {
            WireType::Varint => encode_varint(decode_varint(&mut bytes).ok()?, &mut repaired),
            WireType::ThirtyTwoBit => repaired.extend(bytes.split_off(..4)?),
            WireType::SixtyFourBit => repaired.extend(bytes.split_off(..8)?),
            WireType::LengthDelimited => {
                let length = decode_varint(&mut bytes).ok()?.try_into().ok()?;
                let contents = bytes.split_off(..length)?;
                let contents = match message.field.iter().find(|field| field.number() as u32 == number) {
                    Some(field) if field.r#type() == Type::String => {
                        String::from_utf8_lossy(contents).into_owned().into()
                    }
                    Some(field) if field.r#type() == Type::Message => repair(contents, field.type_name())?,
                    _ => contents.to_vec(),
                };
                encode_varint(contents.len() as u64, &mut repaired);
                repaired.extend(contents);
            }
            WireType::StartGroup | WireType::EndGroup => return None,
        }
    }
    Some(repaired)
}

fn descriptor(type_name: &str) -> Option<&'static DescriptorProto> {
    let mut messages = &SLIM.message_type;
    let mut found = None;
    for name in type_name.trim_start_matches('.').split('.').skip(1) {
        found = messages.iter().find(|message| message.name() == name);
        messages = &found?.nested_type;
    }
    found
}
