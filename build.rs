//! Generates the message types, and their proto3 JSON form, from `proto/`.

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=proto");
    let mut files = Vec::new();
    for folder in ["proto/contiv", "proto/ksr/saved", "proto/ksr/v1", "proto/slim"] {
        for entry in std::fs::read_dir(folder)? {
            files.push(entry?.path());
        }
    }
    files.retain(|file| file.extension().is_some_and(|extension| extension == "proto"));
    files.sort();
    let descriptors = protox::compile(files, ["proto"])?;
    let encoded = descriptors.encode_to_vec();

    let mut slim = descriptors.file.iter().find(|file| file.package() == "slim").ok_or("no slim.proto")?.clone();
    slim.source_code_info = None;
    std::fs::write(std::path::Path::new(&std::env::var("OUT_DIR")?).join("slim.descriptor"), slim.encode_to_vec())?;

    // Maps are sorted, so that the same object always encodes to the same bytes.
    prost_build::Config::new().btree_map(["."]).bytes([".slim"]).enable_type_names().compile_fds(descriptors)?;

    let json = || -> std::io::Result<pbjson_build::Builder> {
        let mut builder = pbjson_build::Builder::new();
        builder.register_descriptors(&encoded)?.btree_map(["."]);
        Ok(builder)
    };
    json()?.preserve_proto_field_names().build(&[".contiv"])?;
    // An agent must be able to read what a later ksr writes.
    json()?.ignore_unknown_fields().ignore_unknown_enum_variants().build(&[".ksr.v1"])?;
    // The slim types are read from JSON when an object comes from a file. `src/source/slim.rs` handles the two types
    // whose JSON form in Kubernetes differs from protobuf's.
    json()?.ignore_unknown_fields().exclude([".slim.Time", ".slim.IntOrString"]).build(&[".slim"])?;
    Ok(())
}
