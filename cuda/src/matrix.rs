//! Weights on the GPU. `kernels/formats/layout.cuh` describes their layout.

use std::ffi::CStr;
use std::ops::Range;

use nibmul_kernels::{Encoding, Format};

use crate::launch::Shape;
use crate::raw;
use crate::region::Owner;
use crate::{Gpu, Region, Result};

pub(crate) const CHUNK: usize = 256;

/// A kind of factors, whose formats share their kernels for batches.
#[derive(Clone, Copy)]
pub(crate) struct Kind {
    pub matmul: &'static CStr,
    pub pipeline: &'static CStr,
    /// The floats that a row's chunk adds to its total.
    pub spans: usize,
}

/// The kind of a quantized format, if the kernels know it. `kernels/formats.cuh` has the same list,
/// and a test compares the two.
pub(crate) fn kind_of(format: Format) -> Option<Kind> {
    use Format::*;
    let (matmul, pipeline, spans) = match format {
        Q4_0 | Q5_0 | Q8_0 | IQ4_NL | MXFP4 | Q2_0 => (c"matmul_Small", c"pipeline_Small", 8),
        Q4_1 | Q5_1 => (c"matmul_SmallMins", c"pipeline_SmallMins", 8),
        NVFP4 => (c"matmul_SmallRuns", c"pipeline_SmallRuns", 16),
        IQ4_XS | IQ3_S | IQ3_XXS | IQ2_XXS | IQ1_S => (c"matmul_Large", c"pipeline_Large", 1),
        Q4_K | Q5_K => (c"matmul_LargeMins", c"pipeline_LargeMins", 1),
        Q6_K | IQ2_S | IQ2_XS | IQ1_M => (c"matmul_LargeRuns", c"pipeline_LargeRuns", 1),
        Q3_K => (c"matmul_Narrow", c"pipeline_Narrow", 1),
        Q2_K => (c"matmul_NarrowMins", c"pipeline_NarrowMins", 1),
        _ => return None,
    };
    Some(Kind { matmul, pipeline, spans })
}

const FLOATS: [Format; 3] = [Format::F32, Format::F16, Format::BF16];

#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub(crate) format: Format,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) region: Region,
    scales: Option<Region>,
    biases: Option<Region>,
    limits: Option<[f32; 2]>,
}

impl Matrix {
    /// A matrix can be cut only at multiples of this many rows.
    pub const TILE_ROWS: usize = 8;
    /// A row's length must be a multiple of this.
    pub const COLUMN_STEP: usize = 8;

    /// Whether the kernels can multiply by such a matrix.
    pub fn is_supported(format: Format, rows: usize, columns: usize) -> bool {
        // They count a tile's bytes in 32 bits, and 65,535 blocks of 32 rows are the tallest grid.
        let small_enough = columns < 1 << 24 && rows <= 32 * 65_535;
        let known = FLOATS.contains(&format) || kind_of(format).is_some();
        known && small_enough && columns.is_multiple_of(Self::COLUMN_STEP)
    }

    /// The length of a row of quantized weights or activations on the GPU.
    pub fn padded_columns(columns: usize) -> usize {
        columns.next_multiple_of(CHUNK)
    }

    /// What it takes on the GPU: as much as in the file, but for the padding of its last tiles.
    pub fn bytes(format: Format, rows: usize, columns: usize) -> usize {
        match format.encoding() {
            Encoding::F32 => rows * format.bytes(columns),
            _ => {
                rows.next_multiple_of(Self::TILE_ROWS) * format.bytes(Self::padded_columns(columns))
            }
        }
    }

    pub fn new(format: Format, rows: usize, columns: usize, region: Region) -> Self {
        assert!(Self::is_supported(format, rows, columns));
        let region = region.slice(0..Self::bytes(format, rows, columns));
        Self { format, rows, columns, region, scales: None, biases: None, limits: None }
    }

    /// The same matrix, whose products are multiplied by one float of `scales`, and then have one
    /// of `biases` added for each row. For experts, those have such a part for each in turn.
    pub fn with(self, scales: Option<Region>, biases: Option<Region>) -> Self {
        Self { scales, biases, ..self }
    }

    /// The same matrix, whose results are then clamped to any `limits`.
    pub fn clamped(self, limits: Option<[f32; 2]>) -> Self {
        Self { limits, ..self }
    }

    pub(crate) fn affine(&self, owner: Owner, experts: usize) -> raw::Affine {
        let [lowest, highest] = self.limits.unwrap_or([f32::NEG_INFINITY, f32::INFINITY]);
        raw::Affine {
            lowest,
            highest,
            scales: owner.words(self.scales, experts),
            biases: owner.words(self.biases, experts * self.rows),
        }
    }

    /// Some rows, of which the first must start a tile. It has no biases.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.start.is_multiple_of(Self::TILE_ROWS) && rows.end <= self.rows);
        let region = self.region.slice(self.bytes_of(rows.start)..self.bytes_of(rows.end));
        Self { rows: rows.len(), region, biases: None, ..*self }
    }

    pub(crate) fn address(&self, owner: Owner) -> u64 {
        owner.bytes(self.region, self.region.bytes)
    }

    pub(crate) fn file_bytes(&self) -> usize {
        self.rows * self.format.bytes(self.columns)
    }

    pub(crate) fn bytes_of(&self, rows: usize) -> usize {
        Self::bytes(self.format, rows, self.columns)
    }

    pub(crate) fn is_float(&self) -> bool {
        self.format.encoding() == Encoding::F32
    }

    pub(crate) fn format_code(&self) -> i32 {
        self.format.gguf_type() as i32
    }

    /// See [`Kind::spans`]. Floats have none.
    pub(crate) fn spans(&self) -> usize {
        kind_of(self.format).map_or(0, |kind| kind.spans)
    }
}

impl Gpu {
    /// Fills `matrix` from the file's `blocks`, which pass through `staging`.
    pub fn upload_matrix(&mut self, matrix: &Matrix, blocks: &[u8], staging: Region) -> Result<()> {
        assert_eq!(blocks.len(), matrix.file_bytes());
        self.upload(staging, blocks)?;
        self.arrange(matrix, staging.slice(0..blocks.len()))
    }

    /// Starts to fill `matrix` from the file's `blocks`, which are on the GPU.
    pub(crate) fn arrange(&mut self, matrix: &Matrix, blocks: Region) -> Result<()> {
        let owner = self.owner;
        if matrix.is_float() {
            return self.copy(matrix.region, blocks);
        }
        let chunks = matrix.rows.div_ceil(Matrix::TILE_ROWS) * matrix.columns.div_ceil(CHUNK);
        let job = raw::Arrange {
            blocks: owner.bytes(blocks, matrix.file_bytes()),
            tiles: matrix.address(owner),
            format: matrix.format_code(),
            rows: matrix.rows as i32,
            columns: matrix.columns as i32,
            unused: 0,
        };
        self.pending.push(Shape::new(c"arrange", [chunks.div_ceil(8), 1, 1], 256), &job);
        // This ends the list, so that no dependent launch reads these weights early.
        self.start()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::modules::Module;

    #[test]
    fn the_ptx_has_kernels_for_every_format() {
        for &format in Format::ALL.iter().filter(|format| !FLOATS.contains(format)) {
            let kind = kind_of(format).unwrap_or_else(|| panic!("`kind_of` lacks {format}"));
            let [matmul, pipeline] = [kind.matmul, kind.pipeline].map(|it| it.to_str().unwrap());
            assert_eq!(matmul.strip_prefix("matmul_"), pipeline.strip_prefix("pipeline_"));
            let listed = format!(" {matmul}_takes_{format} = {};", format.gguf_type());
            for capability in [(7, 5), (8, 0)] {
                for (module, kernel) in [(Module::Default, matmul), (Module::Variants, pipeline)] {
                    let ptx = module.ptx(capability);
                    assert!(ptx.contains(&format!(".entry {kernel}(")), "the PTX lacks {kernel}");
                    assert!(
                        ptx.contains(&listed),
                        "the PTX lacks `{listed}`: list {format} in kernels/formats.cuh, and run build-ptx"
                    );
                }
            }
        }
    }
}
