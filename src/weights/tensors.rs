//! Handles to a model's weights. They say where the bytes are in its files, and hold none of them.

use nibmul_kernels::Format;

use crate::error::Result;

/// Rows of weights, and where they are in the files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub format: Format,
    pub columns: usize,
    pub rows: usize,
    pub shard: usize,
    pub offset: u64,
}

impl Extent {
    pub fn row_bytes(&self) -> usize {
        self.format.bytes(self.columns)
    }

    pub fn bytes(&self) -> usize {
        self.rows * self.row_bytes()
    }

    pub fn slice(&self, first_row: usize, rows: usize) -> Self {
        Self { rows, offset: self.offset + (first_row * self.row_bytes()) as u64, ..*self }
    }
}

/// A matrix that every token is multiplied by.
#[derive(Clone, Copy, Debug)]
pub struct Dense {
    /// Its place in the order in which a token uses the dense matrices.
    pub(crate) id: usize,
    pub extent: Extent,
    /// One factor for all of its weights.
    pub scale: Option<Vector>,
    /// One number to add to each row's product, after the scale.
    pub bias: Option<Vector>,
    /// Each result is then clamped to these.
    pub limits: Option<[f32; 2]>,
}

/// A few floats that always stay in memory, such as a norm's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vector(pub(crate) usize);

/// Where a [`Vector`]'s floats come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VectorSource {
    File(Extent),
    /// So many ones, for a norm that has no weights.
    Ones(usize),
}

impl VectorSource {
    pub fn extent(&self) -> Option<&Extent> {
        if let Self::File(extent) = self { Some(extent) } else { None }
    }

    pub fn floats(&self) -> usize {
        match *self {
            Self::File(extent) => extent.rows * extent.columns,
            Self::Ones(len) => len,
        }
    }

    /// `read` writes the floats of an extent.
    pub fn load(&self, read: impl FnOnce(&Extent, &mut [f32]) -> Result<()>) -> Result<Vec<f32>> {
        let mut values = vec![1.0; self.floats()];
        self.extent().map_or(Ok(()), |extent| read(extent, &mut values))?;
        Ok(values)
    }
}

/// One of an expert's three matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpertPart {
    Gate,
    Up,
    Down,
}

impl ExpertPart {
    #[cfg(any(test, feature = "cuda"))]
    pub const ALL: [Self; 3] = [Self::Gate, Self::Up, Self::Down];
}

/// The gate, the up or the down matrices of all of a layer's experts.
#[derive(Clone, Copy, Debug)]
pub struct ExpertMatrices {
    /// The first expert's matrix. The others have the same shape and format.
    pub first: Extent,
    /// One factor for each expert's weights.
    pub scales: Option<Vector>,
    /// For each expert in turn, one number to add to each row's product.
    pub biases: Option<Vector>,
    /// Each result is then clamped to these.
    pub limits: Option<[f32; 2]>,
}

/// One layer's experts.
#[derive(Clone, Copy, Debug)]
pub struct ExpertWeights {
    /// Its number among the layers that have experts.
    pub layer: usize,
    pub count: usize,
    /// For experts without a gate, these have no rows.
    pub gate: ExpertMatrices,
    pub up: ExpertMatrices,
    pub down: ExpertMatrices,
    /// Whether one tensor holds each expert's gate and then its up matrix.
    pub(super) fused: bool,
}

impl ExpertWeights {
    pub fn has_gate(&self) -> bool {
        self.gate.first.rows > 0
    }

    pub fn part(&self, part: ExpertPart) -> &ExpertMatrices {
        [&self.gate, &self.up, &self.down][part as usize]
    }

    /// The gate, up and down matrices of expert number `index`.
    pub fn expert(&self, index: usize) -> [Extent; 3] {
        let [gate, up, down] = [self.gate.first, self.up.first, self.down.first];
        let step = if self.fused { 2 } else { 1 };
        [(gate, step * gate.rows), (up, step * up.rows), (down, down.rows)]
            .map(|(first, step)| first.slice(index * step, first.rows))
    }

    /// The whole tensors. If gate and up are fused, the second is empty.
    pub(super) fn tensors(&self) -> [Extent; 3] {
        let (first, copies) = (self.expert(0), if self.fused { [2, 0, 1] } else { [1; 3] });
        [0, 1, 2].map(|part| first[part].slice(0, copies[part] * self.count * first[part].rows))
    }

    /// Which of those tensors holds a `part`.
    pub(super) fn tensor_of(&self, part: ExpertPart) -> usize {
        if self.fused && part == ExpertPart::Up { 0 } else { part as usize }
    }

    /// The bytes of one expert.
    pub fn expert_bytes(&self) -> usize {
        self.expert(0).iter().map(Extent::bytes).sum()
    }
}
