//! Headers that are read without their weights.

use nibmul_kernels::Format;

use super::*;
use crate::gguf::{Metadata, TensorInfo, Writer};

const HEADER_BYTES: usize = 300_000;

/// A hub whose one file has a header that takes two ranges, and the header's metadata.
fn setting() -> (Hub, Vec<u8>, Metadata) {
    let mut metadata = Metadata::default();
    let text: String = (0..HEADER_BYTES / 6).map(|number| format!("{number:06}")).collect();
    metadata.set("text", text.as_str());
    let tensors = [TensorInfo::new("w".into(), vec![300_000], Format::F32.into()).unwrap()];
    let mut writer = Writer::new(Vec::new(), &metadata, &tensors).unwrap();
    writer.write(&vec![0; 1_200_000]).unwrap();
    let file = writer.finish().unwrap();
    (Hub::new([("m.gguf".into(), file.clone())].into()), file, metadata)
}

fn ranges(hub: &Hub) -> Vec<(usize, usize)> {
    let files = hub.requests().into_iter().filter(|request| request.range_start.is_some());
    files.map(|request| (request.range_start.unwrap(), request.range_last.unwrap())).collect()
}

#[test]
fn ranges_grow_until_the_header_ends_and_nothing_is_stored() {
    let (hub, _, metadata) = setting();
    let user = User::of(&hub);
    let gguf = user.describe().unwrap();
    assert!(gguf.metadata == metadata && gguf.tensors[0].bytes == 1_200_000);
    assert_eq!(ranges(&hub), [(0, 262_143), (262_144, 1_310_719)]);
    assert!(!user.cached("").exists());
}

#[test]
fn a_header_survives_cuts_and_a_server_without_ranges() {
    for ignores_ranges in [false, true] {
        let (hub, file, metadata) = setting();
        let mut cuts = [100_001, 200_003].into_iter();
        hub.spoil(move |request, response| {
            if request.range_last.is_some() {
                if ignores_ranges {
                    *response = Response::new(200, &file[..]);
                }
                response.cut_at = cuts.next();
            }
        });
        assert!(User::of(&hub).describe().unwrap().metadata == metadata);
        assert_eq!(ranges(&hub).len(), 3);
    }
}

#[test]
fn a_header_that_cannot_be_had_is_explained() {
    type Spoil = fn(&mut Response);
    let cases: [(Spoil, &str); 3] = [
        (|answer| *answer = Response::new(403, "").header("X-Error-Code", "GatedRepo"), "gated"),
        (|answer| answer.headers[0].1 = "bytes 5-9/10".into(), "another part of the file"),
        (|answer| answer.body[..15].copy_from_slice(b"<!DOCTYPE html>"), "it is a web page"),
    ];
    for (fault, cause) in cases {
        let (hub, ..) = setting();
        hub.spoil(move |request, answer| _ = request.range_last.map(|_| fault(answer)));
        assert_refused(User::of(&hub).describe(), cause);
    }
}

#[test]
fn safetensors_are_described_and_refused_from_their_small_files() {
    for model in [TinyModel::llama(), TinyModel::new(8, 256, 32, Some(2))] {
        let hub = Hub::new(model.files());
        let user = User::of(&hub);
        let preview = user.describe().unwrap();
        // These heads are too small for the kernels.
        for revision in [Revision::Cached, Revision::Latest] {
            let run = user.locate(MODEL, Purpose::Run(&|_| Ok(())), revision);
            assert_refused(run.map(drop), "head");
        }
        assert!(hub.downloads().iter().all(|request| request.path.ends_with(".json")));

        let mut converted = Gguf::open(&user.resolve(MODEL).unwrap()).unwrap();
        converted.tensors.iter_mut().for_each(|tensor| tensor.offset = 0);
        assert_eq!((preview.metadata, preview.tensors), (converted.metadata, converted.tensors));
    }
    let endless =
        TinyModel::llama().with("config.json", serde_json::json!({"num_hidden_layers": 1 << 24}));
    assert_refused(User::of(&Hub::new(endless.files())).describe(), "16777216 layers");
}
