//! Naming the measured model, so that a receipt cannot be taken for another file's.

use sha2::{Digest, Sha256};

use super::receipt::ModelFile;
use crate::error::Result;
use crate::generate::ModelSpec;
use crate::sys::{Arena, Buffer, Pages};
use crate::weights::disk::{Disk, file_bytes};

/// Hashes every shard, past the page cache.
pub fn describe(spec: &ModelSpec) -> Result<ModelFile> {
    const PIECE: usize = 2 << 20;
    let mut buffer: Buffer<u8> = Arena::allocate(Pages::Huge, |arena| arena.take(PIECE))?;
    let (mut hash, mut bytes) = (Sha256::new(), 0);
    for path in &spec.catalog.shards {
        let (disk, len) = (Disk::open(path)?, file_bytes(path)?);
        for offset in (0..len).step_by(PIECE) {
            let piece = PIECE.min((len - offset) as usize);
            disk.read(&mut buffer, offset, piece)?;
            hash.update(&buffer[..piece]);
        }
        bytes += len;
    }
    Ok(ModelFile {
        path: spec.catalog.shards[0].to_string_lossy().into(),
        bytes,
        sha256: format!("{:x}", hash.finalize()),
        architecture: spec.model.architecture.clone(),
        token_bytes: spec.token_bytes(),
    })
}
