//! The tensors that a model uses, each checked against the shape that the metadata implies.

use std::collections::BTreeMap;
use std::path::PathBuf;

use nibmul_kernels::Format;

use super::disk::Disk;
use super::tensors::{Dense, ExpertMatrices, ExpertWeights, Extent, Vector, VectorSource};
use crate::error::{Result, fail};
use crate::gguf::{TensorInfo, TensorType};

/// A matrix that was found in the file, and has no place in the order of use yet.
#[derive(Clone, Copy)]
pub struct Found {
    extent: Extent,
    scale: Option<Vector>,
    bias: Option<Vector>,
}

impl From<Extent> for Found {
    fn from(extent: Extent) -> Self {
        Self { extent, scale: None, bias: None }
    }
}

impl Found {
    /// Some rows of a matrix that has no bias.
    pub fn slice(self, first_row: usize, rows: usize) -> Self {
        assert!(self.bias.is_none());
        Self { extent: self.extent.slice(first_row, rows), ..self }
    }
}

/// Recording a program fills it in, so the dense matrices are in the order in which a token uses
/// them, and can be read ahead. A tensor that is never asked for costs no memory.
pub struct Catalog {
    unused: BTreeMap<String, TensorInfo>,
    pub shards: Vec<PathBuf>,
    /// Where the last tensor of each shard ends.
    pub(super) ends: Vec<u64>,
    pub dense: Vec<Extent>,
    /// The ids of those that choose experts, in ascending order.
    pub routers: Vec<usize>,
    pub vectors: Vec<VectorSource>,
    pub experts: Vec<ExpertWeights>,
    /// The bytes of one token's embedding.
    table_row_bytes: usize,
}

impl Catalog {
    pub fn new(tensors: Vec<TensorInfo>, shards: Vec<PathBuf>) -> Self {
        let mut catalog = Self {
            unused: BTreeMap::new(),
            ends: vec![0; shards.len()],
            shards,
            dense: vec![],
            routers: vec![],
            vectors: vec![],
            experts: vec![],
            table_row_bytes: 0,
        };
        tensors.into_iter().for_each(|tensor| catalog.insert(tensor));
        catalog
    }

    pub fn insert(&mut self, tensor: TensorInfo) {
        self.ends[tensor.shard] = self.ends[tensor.shard].max(tensor.offset + tensor.bytes);
        self.unused.insert(tensor.name.clone(), tensor);
    }

    /// The same, but only the dense matrices that are `kept` have rows, and it may lack the experts.
    #[cfg(feature = "cuda")]
    pub fn subset(&self, kept: impl Fn(usize) -> bool, with_experts: bool) -> Self {
        let rows = |(id, all): (usize, &Extent)| if kept(id) { *all } else { all.slice(0, 0) };
        Self {
            unused: BTreeMap::new(),
            shards: self.shards.clone(),
            ends: self.ends.clone(),
            dense: self.dense.iter().enumerate().map(rows).collect(),
            routers: vec![],
            vectors: self.vectors.clone(),
            experts: if with_experts { self.experts.clone() } else { vec![] },
            table_row_bytes: self.table_row_bytes,
        }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.unused.contains_key(name)
    }

    pub fn shape_of(&self, name: &str) -> Option<Vec<usize>> {
        Some(self.unused.get(name)?.shape.iter().map(|&size| size as usize).collect())
    }

    /// Every dense matrix, and the matrices of each layer's first expert.
    pub fn matrices(&self) -> impl Iterator<Item = Extent> {
        self.dense.iter().copied().chain(self.experts.iter().flat_map(|layer| layer.expert(0)))
    }

    /// The bytes of the largest embedding or vector, which are read one at a time.
    pub fn largest_single_read(&self) -> usize {
        let vectors = self.vectors.iter().filter_map(VectorSource::extent);
        vectors.map(Extent::bytes).fold(self.table_row_bytes, usize::max)
    }

    /// Drops the header from the page cache. `disk` is the first shard.
    pub fn forget_header(&self, disk: &Disk) {
        let vectors = self.vectors.iter().filter_map(VectorSource::extent);
        let tensors = self.dense.iter().chain(vectors).filter(|extent| extent.shard == 0);
        disk.forget_start(tensors.map(|extent| extent.offset).min().unwrap_or(0));
    }

    /// The names that nothing has asked for.
    pub fn unused(&self) -> impl Iterator<Item = &str> {
        self.unused.keys().map(String::as_str)
    }

    /// Lets the file have a tensor that plays no part in the model.
    pub fn skip(&mut self, name: &str) {
        self.unused.remove(name);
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

    /// Takes the tensor `STEM.weight` of `count` matrices, and any `STEM.scale`, which has a factor
    /// for each. NVFP4 needs those, because the scales in its blocks have only eight bits.
    fn take_scaled(&mut self, stem: &str, shape: &[usize], count: usize) -> Result<Found> {
        let extent = self.take(&format!("{stem}.weight"), shape)?;
        // These tell other engines how to round activations and the KV cache to 4 or 8 bits.
        for hint in ["input_scale", "k_scale", "v_scale"] {
            self.skip(&format!("{stem}.{hint}"));
        }
        let scale = format!("{stem}.scale");
        let scale = self.contains(&scale).then(|| self.vector(&scale, &[count])).transpose()?;
        Ok(Found { extent, scale, bias: None })
    }

    /// Takes any tensor `STEM.bias`, and views it as rows of one number, so that it can be cut.
    fn take_bias(&mut self, stem: &str, len: usize) -> Result<Option<Extent>> {
        let name = format!("{stem}.bias");
        if !self.contains(&name) {
            return Ok(None);
        }
        let bias = self.take(&name, &[len])?;
        if bias.format.block_len() > 1 {
            fail!(Unsupported, "tensor {name} is {}, but a bias must be floats", bias.format);
        }
        Ok(Some(Extent { columns: 1, rows: len, ..bias }))
    }

    /// Finds the matrices whose `rows` lie one after another in the tensor `STEM.weight`, each
    /// with its part of any `STEM.bias`. They are read in place.
    pub fn find<const N: usize>(
        &mut self,
        stem: &str,
        columns: usize,
        rows: [usize; N],
    ) -> Result<[Found; N]> {
        let all_rows = rows.iter().sum();
        let whole = self.take_scaled(stem, &[columns, all_rows], 1)?;
        let (bias, mut end) = (self.take_bias(stem, all_rows)?, 0);
        Ok(rows.map(|rows| {
            end += rows;
            let bias = bias.map(|bias| self.add_vector(bias.slice(end - rows, rows)));
            Found { extent: whole.extent.slice(end - rows, rows), bias, ..whole }
        }))
    }

    /// Finds `STEM.weight`, which has no bias. It may be a stack of matrices, to be read as one.
    pub fn find_unbiased(&mut self, stem: &str, shape: &[usize]) -> Result<Found> {
        self.take_scaled(stem, shape, 1)
    }

    /// Makes a matrix the next that a token uses.
    pub fn add_dense(&mut self, Found { extent, scale, bias }: Found) -> Dense {
        self.dense.push(extent);
        Dense { id: self.dense.len() - 1, extent, scale, bias, limits: None }
    }

    fn add_vector(&mut self, extent: Extent) -> Vector {
        self.vectors.push(VectorSource::File(extent));
        Vector(self.vectors.len() - 1)
    }

    pub fn ones(&mut self, len: usize) -> Vector {
        let ones = VectorSource::Ones(len);
        Vector(self.vectors.iter().position(|&vector| vector == ones).unwrap_or_else(|| {
            self.vectors.push(ones);
            self.vectors.len() - 1
        }))
    }

    pub fn vector(&mut self, name: &str, shape: &[usize]) -> Result<Vector> {
        self.take(name, shape).map(|extent| self.add_vector(extent))
    }

    /// A table of any number of rows, which are looked up and never multiplied.
    pub fn table(&mut self, name: &str, width: usize) -> Result<Extent> {
        let rows = self.unused.get(name).and_then(|tensor| tensor.shape.get(1).copied());
        self.take(name, &[width, rows.unwrap_or(1) as usize])
    }

    /// A table of 32-bit integers. It is called F32, since reading that type keeps every bit.
    pub fn integer_table(&mut self, name: &str, shape: [usize; 2]) -> Result<Extent> {
        if let Some(tensor) = self.unused.get_mut(name) {
            if tensor.kind != TensorType::I32 {
                fail!(InvalidModel, "tensor {name} is {}, but must be I32", tensor.kind);
            }
            tensor.kind = Format::F32.into();
        }
        self.take(name, &shape)
    }

    /// The embeddings, which have a row for each token of the vocabulary.
    pub fn embeddings(&mut self, name: &str, width: usize) -> Result<Extent> {
        let table = self.table(name, width)?;
        self.table_row_bytes = table.row_bytes();
        Ok(table)
    }

    /// `stem` gives the name of the tensor for `gate`, `up`, `gate_up` or `down`, without `.weight`.
    /// Experts that are not `gated` have only the up and the down matrix.
    pub fn expert_weights(
        &mut self,
        stem: impl Fn(&str) -> String,
        [width, hidden, count]: [usize; 3],
        gated: bool,
    ) -> Result<ExpertWeights> {
        let fused = gated && self.contains(&(stem("gate_up") + ".weight"));
        let mut take = |part: &str, columns, rows| -> Result<Found> {
            let found = self.take_scaled(&stem(part), &[columns, rows, count], count)?;
            let name = stem(part) + ".bias";
            let has_bias = part != "gate_up" && self.contains(&name);
            let bias = has_bias.then(|| self.vector(&name, &[rows, count])).transpose()?;
            Ok(Found { bias, ..found })
        };
        let (gate, up) = if fused {
            let both = take("gate_up", width, 2 * hidden)?;
            (both, Found { extent: both.extent.slice(hidden, 0), ..both })
        } else if gated {
            (take("gate", width, hidden)?, take("up", width, hidden)?)
        } else {
            let up = take("up", width, hidden)?;
            (Extent { offset: 0, ..up.extent }.into(), up)
        };
        let gate_rows = if gated { hidden } else { 0 };
        let [gate, up, down] =
            [(gate, gate_rows), (up, hidden), (take("down", hidden, width)?, width)].map(
                |(all, rows)| ExpertMatrices {
                    first: all.extent.slice(0, rows),
                    scales: all.scale,
                    biases: all.bias,
                    limits: None,
                },
            );
        let weights = ExpertWeights { layer: self.experts.len(), count, gate, up, down, fused };
        self.experts.push(weights);
        Ok(weights)
    }
}
