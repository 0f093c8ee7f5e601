//! Queries and keys on their way into attention or an indexer.

use nibmul_kernels::Kernels;

use crate::program::Rope;

#[derive(Clone, Copy)]
pub(super) struct HeadPreparer<'a> {
    pub kernels: Kernels,
    /// The weights and the epsilon of an RMSNorm.
    pub norm: Option<(&'a [f32], f32)>,
    pub rope: Option<Rope>,
    /// Each token's table for that RoPE.
    pub rotations: &'a [f32],
}

impl HeadPreparer<'_> {
    /// Writes a `raw` head of one token, normalized and rotated.
    pub fn prepare(&self, token: usize, raw: &[f32], head: &mut [f32]) {
        head.copy_from_slice(raw);
        if let Some((weight, epsilon)) = self.norm {
            self.kernels.rms_norm(head, weight, epsilon);
        }
        if let Some(rope) = self.rope {
            let table = &self.rotations[token * rope.table_len()..][..rope.table_len()];
            self.kernels.rotate(nibmul_kernels::Rope::new(rope.pairing, table), head);
        }
    }
}
