//! Sharing the weights out between a GPU and the host.
//!
//! Every token uses each dense matrix, and only some use an expert. So the GPU first gives up
//! experts, then the dense matrices that the CPU can take with the fewest hand-overs, and then the rest.

use nibmul_cuda::Effect;
use nibmul_kernels::Encoding;

use super::steps::{Product, Step};
use crate::program::{Program, Schedule, Scheduled};
use crate::weights::{Catalog, ExpertWeights, Extent, SizeClass};

/// Where a dense matrix is, and what multiplies by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    Gpu,
    /// It is on the host. The CPU multiplies a few tokens by it, and it is uploaded for more.
    Cpu,
    /// It is on the host, and is uploaded for every pass.
    Uploaded,
}

#[derive(Clone, Debug)]
pub struct Split {
    /// One for each dense matrix.
    pub homes: Vec<Home>,
    /// The GPU's slots for experts. With none, every expert is resident there.
    pub classes: Vec<SizeClass>,
    /// How many pieces of an upload may be ahead of the kernels.
    pub depth: usize,
}

impl Split {
    pub fn all_resident(catalog: &Catalog) -> Self {
        Self { homes: vec![Home::Gpu; catalog.dense.len()], classes: vec![], depth: 1 }
    }

    pub fn has_all_dense(&self) -> bool {
        self.homes.iter().all(|&home| home == Home::Gpu)
    }

    pub fn is_all_resident(&self) -> bool {
        self.classes.is_empty() && self.has_all_dense()
    }

    /// The weights that the host must hold or read.
    pub fn host_catalog(&self, catalog: &Catalog) -> Catalog {
        catalog.subset(|id| self.homes[id] != Home::Gpu, !self.classes.is_empty())
    }

    /// The slots of each size that hold experts from one pass to the next.
    pub fn cached_classes(&self) -> Vec<SizeClass> {
        let mut classes = self.classes.clone();
        classes.iter_mut().for_each(|class| class.slots -= transit_slots(class));
        classes
    }

    /// The most bytes that decoding one token must upload.
    pub fn uploaded_bytes(&self, program: &Program, catalog: &Catalog) -> u64 {
        let dense = catalog.dense.iter().zip(&self.homes).filter(|it| *it.1 == Home::Uploaded);
        let moes =
            program.moes().filter(|moe| !self.classes.is_empty() && !suits_cpu(&moe.weights));
        let experts = moes.map(|moe| moe.used * moe.weights.expert_bytes());
        dense.map(|(extent, _)| extent.bytes()).chain(experts).sum::<usize>() as u64
    }
}

/// The last slots of a size are for experts that are uploaded for one use.
pub fn transit_slots(class: &SizeClass) -> usize {
    (class.slots / 8).clamp(1, 16)
}

/// Only a quantized product has the same bits on the CPU.
fn is_quantized(extent: &Extent) -> bool {
    extent.format.encoding() != Encoding::F32
}

pub fn suits_cpu(experts: &ExpertWeights) -> bool {
    experts.expert(0).iter().all(is_quantized)
}

/// A dense matrix or a feed-forward block, which can leave the GPU as a whole.
pub struct Movable {
    pub ids: Vec<usize>,
    pub home: Home,
}

impl Movable {
    /// All of them, in the order in which they leave.
    pub fn list(program: &Program, schedule: &Schedule<Step>) -> Vec<Self> {
        let runs = [&schedule.all_tokens, &schedule.outputs_only, &schedule.head];
        let for_cpu = |products: &[&Product]| {
            let matrices = || products.iter().flat_map(|product| product.matrices());
            let ids = matrices().map(|matrix| matrix.id).collect();
            matrices().all(|it| is_quantized(&it.extent)).then_some(Self { ids, home: Home::Cpu })
        };
        let mut list = Vec::new();
        // A layer with experts has spent its one hand-over on those.
        if program.moes().next().is_none() {
            let pairs = runs.iter().flat_map(|steps| steps.windows(2)).rev();
            list.extend(pairs.filter_map(|pair| for_cpu(&feed_forward(program, pair)?)));
        }
        let head = schedule.head.iter().rev().find(|it| matches!(it.step, Step::Multiply { .. }));
        let head = head.and_then(lone_product).filter(|product| product.matrices().count() == 1);
        let is_listed = |list: &[Self], id| list.iter().any(|movable| movable.ids.contains(&id));
        let head = head.filter(|product| !is_listed(&list, product.matrix.id));
        list.extend(head.and_then(|product| for_cpu(&[product])));

        let computed = list.len();
        for Scheduled { step, .. } in runs.into_iter().flatten().rev() {
            let Step::Multiply { products, .. } = step else { continue };
            for id in products.iter().flat_map(Product::matrices).map(|matrix| matrix.id) {
                if !is_listed(&list[..computed], id) {
                    list.push(Self { ids: vec![id], home: Home::Uploaded });
                }
            }
        }
        list
    }
}

fn lone_product(scheduled: &Scheduled<Step>) -> Option<&Product> {
    let Step::Multiply { products, route: None, .. } = &scheduled.step else { return None };
    products.first().filter(|_| products.len() == 1)
}

/// The products of two steps, if the first is a gated pair that only the second reads.
fn feed_forward<'a>(program: &Program, pair: &'a [Scheduled<Step>]) -> Option<[&'a Product; 2]> {
    let (glu, down) = (lone_product(&pair[0])?, lone_product(&pair[1])?);
    let Step::Multiply { source, .. } = pair[1].step else { return None };
    let is_gated = |product: &Product| matches!(product.target.effect, Effect::Gate(..));
    let is_chain = source.x == glu.target.out && source.norm.is_none();
    (is_chain && is_gated(glu) && !is_gated(down) && program.is_read_once(source.x))
        .then_some([glu, down])
}
