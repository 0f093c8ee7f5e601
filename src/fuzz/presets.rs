//! The tests' small models, of every family and with every kind of MTP block, taken apart.

#[allow(dead_code)]
#[path = "../../tests/product/gguf.rs"]
mod gguf;
#[allow(dead_code)]
#[path = "../../tests/product/models.rs"]
mod models;
#[path = "../../tests/product/mtp_blocks.rs"]
mod mtp_blocks;

use std::path::Path;
use std::sync::OnceLock;

pub use self::models::VOCABULARY;
use super::save;
use crate::gguf::{Gguf, Metadata, TensorInfo};

/// The first presets have no MTP block, and the rest have one.
pub const PLAIN: usize = models::PRESETS.len();
pub const COUNT: usize = PLAIN + mtp_blocks::FAMILIES.len();

pub struct Preset {
    pub metadata: Metadata,
    pub tensors: Vec<(TensorInfo, Vec<u8>)>,
}

/// The first call for each `index` writes a file into `folder`.
pub fn get(index: usize, folder: &Path) -> &'static Preset {
    static ALL: [OnceLock<Preset>; COUNT] = [const { OnceLock::new() }; COUNT];
    ALL[index].get_or_init(|| {
        let mut file = match index.checked_sub(PLAIN) {
            None => models::model(models::PRESETS[index]),
            Some(family) => mtp_blocks::with_block(mtp_blocks::FAMILIES[family].0).0,
        };
        let Gguf { metadata, tensors, .. } =
            Gguf::open(&save(folder, "preset", &file.bytes())).unwrap();
        let with_data = |info: TensorInfo| {
            let data = file.tensors.remove(&info.name).unwrap().data;
            (info, data)
        };
        Preset { metadata, tensors: tensors.into_iter().map(with_data).collect() }
    })
}
