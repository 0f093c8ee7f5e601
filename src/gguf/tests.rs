//! Round trips and damaged files.

use std::fs;
use std::path::{Path, PathBuf};

use nibmul_kernels::Format;
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::TempDir;

use super::*;

fn tensor(name: &str, shape: &[u64], format: Format) -> TensorInfo {
    TensorInfo::new(name.into(), shape.into(), format.into()).unwrap()
}

/// Bytes that differ from tensor to tensor, and are never those of padding.
fn contents(tensor: &TensorInfo) -> Vec<u8> {
    let seed: u64 = tensor.name.bytes().map(u64::from).sum();
    (0..tensor.bytes).map(|i| ((seed + 7 * i) % 255) as u8 + 1).collect()
}

fn encode(metadata: &Metadata, tensors: &[TensorInfo], piece_bytes: usize) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), metadata, tensors).unwrap();
    let data: Vec<u8> = tensors.iter().flat_map(contents).collect();
    data.chunks(piece_bytes).for_each(|piece| writer.write(piece).unwrap());
    writer.finish().unwrap()
}

fn open(bytes: &[u8]) -> crate::Result<Gguf> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("model"), bytes).unwrap();
    Gguf::open(&folder.path().join("model"))
}

#[track_caller]
fn assert_refused(result: crate::Result<Gguf>, cause: &str) {
    let message = result.expect_err(cause).to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

fn any_value() -> impl Strategy<Value = Value> {
    let kinds: Vec<_> = (0..13).filter_map(NumberKind::from_id).collect();
    let kind = || prop::sample::select(kinds.clone());
    prop_oneof![
        (kind(), any::<[u8; 8]>())
            .prop_map(|(kind, b)| Value::Number(Number::from_bytes(kind, &b[..kind.bytes()]))),
        any::<String>().prop_map(Value::String),
        (kind(), vec(any::<u8>(), 0..40)).prop_map(|(kind, mut bytes)| {
            bytes.truncate(bytes.len() / kind.bytes() * kind.bytes());
            Value::Numbers(Numbers { kind, bytes })
        }),
        vec(vec(any::<u8>(), 0..6), 0..5).prop_map(|all| Value::Strings(all.iter().collect())),
    ]
}

fn any_model() -> impl Strategy<Value = (Metadata, Vec<TensorInfo>)> {
    let shape =
        (prop::sample::select(Format::ALL), vec(prop_oneof![9 => 1..3u64, 1 => 0..1u64], 1..5));
    let keys = btree_map(any::<String>(), any_value(), 0..6);
    (keys, prop::option::of(0..9u32), vec(shape, 0..4)).prop_map(|(keys, alignment, shapes)| {
        let mut metadata = Metadata::default();
        keys.into_iter().for_each(|(key, value)| drop(metadata.set(key, value)));
        if let Some(power) = alignment {
            metadata.set("general.alignment", 1u32 << power);
        }
        let tensors = shapes.into_iter().enumerate().map(|(index, (format, mut shape))| {
            shape[0] *= format.block_len() as u64;
            tensor(&format!("tensor {index}"), &shape, format)
        });
        (metadata, tensors.collect())
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn writing_then_reading_is_the_identity(
        (metadata, tensors) in any_model(),
        piece_bytes in 1..500usize,
    ) {
        let bytes = encode(&metadata, &tensors, piece_bytes);
        let gguf = open(&bytes).unwrap();
        prop_assert_eq!(&gguf.metadata, &metadata);
        prop_assert_eq!(gguf.tensors.len(), tensors.len());
        for (read, written) in gguf.tensors.iter().zip(&tensors) {
            prop_assert_eq!(&TensorInfo { offset: 0, ..read.clone() }, written);
            prop_assert!(read.offset.is_multiple_of(alignment(&metadata).unwrap()));
            let stored = &bytes[read.offset as usize..][..read.bytes as usize];
            prop_assert_eq!(stored, contents(written));
        }
    }

    #[test]
    fn a_damaged_header_is_refused_or_stays_inside_the_file(
        (metadata, tensors) in any_model(),
        damage in vec((0..400usize, prop_oneof![any::<u8>(), Just(0), Just(255)]), 1..4),
    ) {
        let mut bytes = encode(&metadata, &tensors, 64);
        let len = bytes.len();
        damage.into_iter().for_each(|(position, byte)| bytes[position % len] = byte);
        for tensor in open(&bytes).map_or(Vec::new(), |gguf| gguf.tensors) {
            prop_assert!(tensor.offset + tensor.bytes <= len as u64);
        }
    }
}

/// Its last tensor ends on the alignment, so that the file has no padding to lose.
fn sample() -> Vec<u8> {
    let mut metadata = Metadata::default();
    metadata.set("key_a", "text");
    metadata.set("key_b", &[1, 2, 3][..]);
    metadata.set("key_c", Strings::from_iter(["x", "yz"]));
    let tensors = [tensor("first", &[32, 2], Format::Q8_0), tensor("other", &[8], Format::F32)];
    encode(&metadata, &tensors, 64)
}

#[test]
fn a_file_cut_at_any_byte_is_refused_with_both_sizes() {
    let bytes = sample();
    for len in 1..bytes.len() {
        assert_refused(open(&bytes[..len]), &format!("has {len} bytes but needs at least"));
    }
    assert_refused(open(&bytes[..bytes.len() - 1]), &format!("at least {}", bytes.len()));
}

#[test]
fn a_cut_in_the_last_padding_is_refused() {
    let bytes = encode(&Metadata::default(), &[tensor("a", &[1], Format::F32)], 64);
    let unpadded = bytes.len() - 28;
    for len in unpadded + 1..bytes.len() {
        assert_refused(
            open(&bytes[..len]),
            &format!("{len} bytes but needs at least {}", bytes.len()),
        );
    }
    assert_eq!(open(&bytes[..unpadded]).unwrap().tensors.len(), 1);
}

#[test]
fn long_names_are_refused_and_not_quoted() {
    let (name, mut metadata) = ("x".repeat(257), Metadata::default());
    assert_refused(
        open(&encode(&metadata, &[tensor(&name, &[1], Format::F32)], 64)),
        "over 256 bytes",
    );
    metadata.set(name, true);
    assert_refused(open(&encode(&metadata, &[], 64)), "the name at byte 24 is over 256 bytes");
}

#[test]
fn each_kind_of_damage_is_named() {
    let huge = &(1u64 << 60).to_le_bytes()[..];
    // What to find, how far from its start to write, what to write, and the complaint.
    let cases: [(&str, usize, &[u8], &str); 17] = [
        ("GGUF", 4, &[0, 0, 0, 3], "big-endian"),
        ("GGUF", 4, &[9], "version 9"),
        ("GGUF", 8, huge, "1152921504606846976 tensors"),
        ("GGUF", 16, huge, "1152921504606846976 metadata keys"),
        ("GGUF", 24, huge, "truncated or damaged"),
        ("key_a", 0, &[0xff], "not UTF-8"),
        ("key_a", 5, &[13], "unknown value type 13"),
        ("key_b", 0, b"key_a", "\"key_a\" appears twice"),
        ("key_b", 9, &[9], "nested array"),
        ("key_b", 13, huge, "truncated or damaged"),
        ("key_c", 13, huge, "truncated or damaged"),
        ("first", 5, &[200], "200 dimensions"),
        ("first", 9, &[33], "rows of 33"),
        ("first", 17, huge, "impossible shape"),
        ("other", 0, b"first", "\"first\" appears twice"),
        ("other", 21, &[97], "not aligned"),
        ("other", 21, &[32], "overlaps"),
    ];
    for (anchor, distance, patch, cause) in cases {
        let mut bytes = sample();
        let start = bytes.windows(anchor.len()).position(|at| at == anchor.as_bytes()).unwrap();
        bytes[start + distance..][..patch.len()].copy_from_slice(patch);
        assert_refused(open(&bytes), cause);
    }
}

#[test]
fn wrong_files_say_what_they_are() {
    assert_refused(open(b""), "empty");
    assert_refused(open(b"version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer");
    assert_refused(open(b"\n<!DOCTYPE html><html>"), "web page");
    assert_refused(open("\u{FEFF}<!-- saved from -->".as_bytes()), "web page");
    assert_refused(open(b"PK\x03\x04"), "PyTorch");
    assert_refused(open(b"tjgg\x03\0\0\0"), "old GGML");
    assert_refused(open(b"\x40\0\0\0\0\0\0\0{\"a\":"), "safetensors");
    assert_refused(Gguf::open(TempDir::new().unwrap().path()), "a folder");
}

#[test]
fn the_writer_wants_exactly_the_declared_bytes() {
    let tensors = [tensor("a", &[2], Format::F32)];
    let writer = || Writer::new(Vec::new(), &Metadata::default(), &tensors).unwrap();
    assert!(writer().write(&[0; 9]).is_err());
    let mut short = writer();
    short.write(&[0; 7]).unwrap();
    assert!(short.finish().is_err());
}

/// Three shards, of which the first holds no tensors.
fn write_shards(folder: &Path) -> Vec<PathBuf> {
    let write = |(index, names): (usize, &[&str])| {
        let mut metadata = Metadata::default();
        metadata.set("split.no", index as u32);
        metadata.set("split.count", 3u32);
        metadata.set("split.tensors.count", 3u32);
        let tensors: Vec<_> = names.iter().map(|name| tensor(name, &[8], Format::F32)).collect();
        let path = folder.join(format!("m-0000{}-of-00003.gguf", index + 1));
        fs::write(&path, encode(&metadata, &tensors, 64)).unwrap();
        path
    };
    [&[][..], &["a", "b"], &["c"]].into_iter().enumerate().map(write).collect()
}

#[test]
fn shards_read_as_one_model() {
    let folder = TempDir::new().unwrap();
    let paths = write_shards(folder.path());
    let gguf = Gguf::open(&paths[0]).unwrap();
    assert_eq!(gguf.shards, paths);
    let places: Vec<_> = gguf.tensors.iter().map(|tensor| (&*tensor.name, tensor.shard)).collect();
    assert_eq!(places, [("a", 1), ("b", 1), ("c", 2)]);
}

#[test]
fn a_wrong_or_missing_shard_is_named() {
    let folder = TempDir::new().unwrap();
    let paths = write_shards(folder.path());
    assert_refused(Gguf::open(&paths[1]), "shard 2 of 3: name the first one");
    fs::copy(&paths[1], &paths[2]).unwrap();
    assert_refused(Gguf::open(&paths[0]), "m-00003-of-00003.gguf is not shard 3");
    fs::remove_file(&paths[2]).unwrap();
    assert_refused(Gguf::open(&paths[0]), &format!("missing: download {}", paths[2].display()));
    let renamed = folder.path().join("renamed.gguf");
    fs::rename(&paths[0], &renamed).unwrap();
    assert_refused(Gguf::open(&renamed), "must end in -00001-of-00003.gguf");
}

#[test]
fn the_limit_on_tensors_covers_all_shards() {
    let folder = TempDir::new().unwrap();
    let paths = write_shards(folder.path());
    let metadata = Header::open(&paths[2]).unwrap().metadata;
    let many: Vec<_> =
        (0..MAX_TENSORS).map(|n| tensor(&n.to_string(), &[0], Format::F32)).collect();
    fs::write(&paths[2], encode(&metadata, &many, 64)).unwrap();
    assert_refused(Gguf::open(&paths[0]), "over 65536 tensors");
}
