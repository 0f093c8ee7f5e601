//! The tensors that a model uses, each checked against the shape that the metadata implies.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nibmul_kernels::Format;

use super::disk::Disk;
use crate::error::{Result, fail};
use crate::gguf::TensorInfo;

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
    pub(crate) id: usize,
    pub extent: Extent,
    /// One factor for all of its weights.
    pub scale: Option<Vector>,
}

/// A matrix that was found in the file, and has no place in the order of use yet.
#[derive(Clone, Copy)]
pub struct Found {
    extent: Extent,
    scale: Option<Vector>,
}

/// A few floats that always stay in memory.
#[derive(Clone, Copy, Debug)]
pub struct Vector(pub(crate) usize);

/// The embeddings, of which a token reads one row.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub extent: Extent,
    /// The output head, if it is the same tensor.
    pub(super) head: Option<Dense>,
}

/// One layer's experts.
#[derive(Clone, Copy, Debug)]
pub struct Bank {
    /// Among the layers that have experts.
    pub layer: usize,
    pub count: usize,
    /// The first expert's gate, up and down matrices.
    pub first: [Extent; 3],
    /// For the gate, up and down matrices, a factor for each expert's weights.
    pub scales: [Option<Vector>; 3],
    /// Whether one tensor holds each expert's gate and then its up matrix.
    fused: bool,
}

impl Bank {
    pub fn expert(&self, index: usize) -> [Extent; 3] {
        let [gate, up, down] = self.first;
        let step = if self.fused { 2 * gate.rows } else { gate.rows };
        [(gate, step), (up, step), (down, down.rows)]
            .map(|(first, step)| first.slice(index * step, first.rows))
    }

    /// The whole tensors. If gate and up are fused, the second is empty.
    pub(super) fn tensors(&self) -> [Extent; 3] {
        let copies = if self.fused { [2, 0, 1] } else { [1; 3] };
        [0, 1, 2].map(|part| {
            self.first[part].slice(0, copies[part] * self.count * self.first[part].rows)
        })
    }

    /// Which of them holds the gate (0), up (1) or down (2) matrices.
    pub(super) fn tensor_of(&self, part: usize) -> usize {
        if self.fused && part == 1 { 0 } else { part }
    }

    pub fn expert_bytes(&self) -> usize {
        self.first.iter().map(Extent::bytes).sum()
    }
}

/// Matrices must be asked for in the order in which a token uses them, so that they can be read
/// ahead. A tensor that is never asked for costs no memory.
pub struct Catalog {
    unused: BTreeMap<String, TensorInfo>,
    pub shards: Vec<PathBuf>,
    /// Where the last tensor of each shard ends.
    pub(super) ends: Vec<u64>,
    pub dense: Vec<Extent>,
    /// Which of those choose experts, in ascending order.
    pub(super) routers: Vec<usize>,
    pub vectors: Vec<Extent>,
    pub banks: Vec<Bank>,
    /// Whether any matrix or bank has a scale.
    pub has_scales: bool,
    /// The longest row that is read singly.
    pub(super) table_row_bytes: usize,
}

impl Catalog {
    pub fn new(tensors: Vec<TensorInfo>, shards: Vec<PathBuf>) -> Self {
        let mut ends = vec![0; shards.len()];
        for tensor in &tensors {
            ends[tensor.shard] = ends[tensor.shard].max(tensor.offset + tensor.bytes);
        }
        let unused = tensors.into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect();
        Self {
            unused,
            shards,
            ends,
            dense: vec![],
            routers: vec![],
            vectors: vec![],
            banks: vec![],
            has_scales: false,
            table_row_bytes: 0,
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.unused.contains_key(name)
    }

    /// Drops the header from the page cache. `disk` is the first shard.
    pub fn forget_header(&self, disk: &Disk) {
        let tensors = self.dense.iter().chain(&self.vectors).filter(|extent| extent.shard == 0);
        disk.forget_start(tensors.map(|extent| extent.offset).min().unwrap_or(0));
    }

    /// The names that nothing has asked for.
    pub fn unused(&self) -> impl Iterator<Item = &str> {
        self.unused.keys().map(String::as_str)
    }

    /// Takes a tensor whose shape, row length first, is `shape` but for trailing ones.
    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Extent> {
        let Some(tensor) = self.unused.remove(name) else {
            fail!(InvalidModel, "the model lacks the tensor {name}");
        };
        let format = tensor.format()?;
        let differs = |axis: usize| {
            tensor.shape.get(axis).copied().unwrap_or(1)
                != shape.get(axis).map_or(1, |&size| size as u64)
        };
        if (0..shape.len().max(tensor.shape.len())).any(differs) || tensor.bytes == 0 {
            let actual = &tensor.shape;
            fail!(
                InvalidModel,
                "tensor {name} has the shape {actual:?}, but the metadata implies {shape:?}"
            );
        }
        let (columns, rows) = (shape[0], shape[1..].iter().product());
        Ok(Extent { format, columns, rows, shard: tensor.shard, offset: tensor.offset })
    }

    /// Takes a tensor of `count` matrices, and any `.scale` tensor, which has a factor for each.
    /// NVFP4 needs those, because the scales in its blocks have only eight bits.
    fn take_scaled(&mut self, name: &str, shape: &[usize], count: usize) -> Result<Found> {
        let extent = self.take(name, shape)?;
        let stem = name.strip_suffix(".weight").unwrap_or(name);
        // These tell other engines how to round activations and the KV cache to 4 or 8 bits.
        for hint in ["input_scale", "k_scale", "v_scale"] {
            self.unused.remove(&format!("{stem}.{hint}"));
        }
        let scale = format!("{stem}.scale");
        let scale = self.contains(&scale).then(|| self.vector(&scale, &[count])).transpose()?;
        self.has_scales |= scale.is_some();
        Ok(Found { extent, scale })
    }

    /// Finds the matrices whose `rows` lie one after another in a tensor. Each is read in place.
    pub fn find<const N: usize>(
        &mut self,
        name: &str,
        columns: usize,
        rows: [usize; N],
    ) -> Result<[Found; N]> {
        let whole = self.take_scaled(name, &[columns, rows.iter().sum()], 1)?;
        let mut end = 0;
        Ok(rows.map(|rows| {
            end += rows;
            Found { extent: whole.extent.slice(end - rows, rows), ..whole }
        }))
    }

    /// Makes a matrix the next that a token uses.
    pub fn add_dense(&mut self, Found { extent, scale }: Found) -> Dense {
        self.dense.push(extent);
        Dense { id: self.dense.len() - 1, extent, scale }
    }

    pub fn dense(&mut self, name: &str, columns: usize, rows: usize) -> Result<Dense> {
        let [matrix] = self.find(name, columns, [rows])?;
        Ok(self.add_dense(matrix))
    }

    /// A dense matrix that chooses experts.
    pub fn router(&mut self, name: &str, columns: usize, experts: usize) -> Result<Dense> {
        let router = self.dense(name, columns, experts)?;
        self.routers.push(router.id);
        Ok(router)
    }

    pub fn vector(&mut self, name: &str, shape: &[usize]) -> Result<Vector> {
        let extent = self.take(name, shape)?;
        self.vectors.push(extent);
        Ok(Vector(self.vectors.len() - 1))
    }

    /// The embeddings and the output head, which is the same tensor if `head` is absent.
    pub fn table_and_head(
        &mut self,
        table: &str,
        head: &str,
        width: usize,
    ) -> Result<(Table, Dense)> {
        let rows = self.unused.get(table).and_then(|tensor| tensor.shape.get(1).copied());
        let extent = self.take(table, &[width, rows.unwrap_or(1) as usize])?;
        self.table_row_bytes = extent.row_bytes();
        let tied = !self.contains(head);
        let head = if tied {
            self.add_dense(Found { extent, scale: None })
        } else {
            self.dense(head, width, extent.rows)?
        };
        Ok((Table { extent, head: tied.then_some(head) }, head))
    }

    /// `name` gives the tensor's name for `gate`, `up`, `gate_up` or `down`.
    pub fn bank(
        &mut self,
        name: impl Fn(&str) -> String,
        width: usize,
        hidden: usize,
        count: usize,
    ) -> Result<Bank> {
        let fused = self.contains(&name("gate_up"));
        let mut take = |part: &str, columns, rows| {
            self.take_scaled(&name(part), &[columns, rows, count], count)
        };
        let (gate, up) = if fused {
            let both = take("gate_up", width, 2 * hidden)?;
            (both, Found { extent: both.extent.slice(hidden, 0), ..both })
        } else {
            (take("gate", width, hidden)?, take("up", width, hidden)?)
        };
        let parts = [(gate, hidden), (up, hidden), (take("down", hidden, width)?, width)];
        let bank = Bank {
            layer: self.banks.len(),
            count,
            first: parts.map(|(part, rows)| part.extent.slice(0, rows)),
            scales: parts.map(|(part, _)| part.scale),
            fused,
        };
        self.banks.push(bank);
        Ok(bank)
    }
}
