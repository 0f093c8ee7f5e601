//! The container. The input is a file.

use std::path::Path;

use nibmul_kernels::Format;

use super::{encode, save};
use crate::Result;
use crate::gguf::{Gguf, Metadata, Strings, TensorInfo};

pub fn run(input: &[u8], folder: &Path) -> Result<()> {
    // A first shard then meets itself as the second.
    save(folder, "m-00002-of-00002.gguf", input);
    let mut gguf = Gguf::open(&save(folder, "m-00001-of-00002.gguf", input))?;
    let mut spans: Vec<_> = gguf.tensors.iter().map(|t| (t.offset, t.offset + t.bytes)).collect();
    spans.sort_unstable();
    assert!(spans.windows(2).all(|pair| pair[0].1 <= pair[1].0), "tensors overlap");
    assert!(spans.iter().all(|span| span.1 <= input.len() as u64), "a tensor is outside the file");

    // The padding alone could be a gigabyte.
    gguf.metadata.remove("general.alignment");
    let copy = encode(&gguf.metadata, &gguf.tensors, 0);
    let copy = Gguf::open(&save(folder, "copy", &copy)).expect("what was read can be written");
    assert_eq!(copy.metadata, gguf.metadata);
    Ok(())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut metadata = Metadata::default();
    metadata.set("general.alignment", 8u32);
    metadata.set("split.no", 0u32);
    metadata.set("split.count", 1u32);
    metadata.set("split.tensors.count", 1u32);
    metadata.set("flag", true);
    metadata.set("text", "é");
    metadata.set("floats", &[0.5, 2.0][..]);
    metadata.set("texts", Strings::from_iter(["x", "yz"]));
    let file = |format: &Format| {
        let shapes = [("a", vec![format.block_len() as u64, 2]), ("b", vec![0])];
        let tensor =
            |(name, shape): (&str, _)| TensorInfo::new(name.into(), shape, (*format).into());
        encode(&metadata, &shapes.map(|shape| tensor(shape).unwrap()), 1)
    };
    Format::ALL.iter().map(file).collect()
}
