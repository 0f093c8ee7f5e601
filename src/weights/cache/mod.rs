//! The expert cache. It has a tier on the GPU and one in RAM, and behind both is the file.
//!
//! A layer calls [`Cache::request`] with its router's choice, and then [`Cache::next_wave`] until
//! every expert that the GPU lacks has been handed over. One policy and one set of counters serve
//! both tiers.

mod map;
mod policy;
mod ram;
mod slots;
mod tier;

pub use map::{ExpertMap, Place};
pub use policy::Policy;
pub use ram::{Ram, THREADS};
pub use slots::{Buffers, SizeClass};
#[cfg(feature = "cuda")]
pub use tier::Admission;
pub use tier::{Expert, Tier};

use super::ExpertWeights;
use crate::error::Result;

/// A miss takes the place of an expert on the GPU if its chance of being chosen is higher by this
/// much. Tuned on Granite's routing; see `notes/memory.md`.
pub const UPLOAD_MARGIN: f32 = 0.1;

/// How often the expert cache was asked for an expert, and what that cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct CacheStats {
    /// Experts that were in RAM or on the GPU. One that serves several tokens of a batch counts once.
    pub hits: u64,
    /// Experts that had to be read.
    pub misses: u64,
    /// Experts that were dropped to make room.
    pub evictions: u64,
    /// Bytes of experts that were read.
    pub bytes_read: u64,
    /// Those of the `hits` that were on the GPU.
    #[serde(default)]
    pub gpu_hits: u64,
}

impl CacheStats {
    /// The share of requests that were hits.
    pub fn hit_rate(&self) -> f64 {
        self.hits as f64 / (self.hits + self.misses).max(1) as f64
    }
}

/// The experts that can be worked on now. Each is in `starting` once, when its gate and up matrices
/// are here, and in `finishing` of the same or a later wave, when its down matrix is too.
pub struct Wave {
    pub starting: Vec<usize>,
    pub finishing: Vec<usize>,
}

impl Wave {
    pub fn new(experts: usize) -> Self {
        Self { starting: Vec::with_capacity(experts), finishing: Vec::with_capacity(experts) }
    }

    pub fn is_empty(&self) -> bool {
        self.starting.is_empty() && self.finishing.is_empty()
    }
}

pub struct Cache {
    policy: Policy,
    /// Without a GPU, this has no slots.
    gpu: Tier,
    /// `None` if the host holds every expert for good.
    pub(super) ram: Option<Ram>,
    /// In that case, the experts that were asked for and not yet handed over.
    requested: Vec<usize>,
    /// The hits that the RAM's tier does not count itself.
    hits: u64,
    gpu_hits: u64,
}

/// What the RAM's tier evicts by. It first gives up the experts that the GPU has too.
fn expendable<'a>(policy: &'a Policy, gpu: &'a Tier) -> impl Fn(Expert) -> f32 + Copy + 'a {
    |expert| if gpu.slot_of(expert).is_some() { f32::MAX } else { policy.expected_wait(expert) }
}

impl Cache {
    pub(super) fn new(layers: &[ExpertWeights]) -> Self {
        let experts = layers.iter().map(|weights| weights.count).max().unwrap_or(0);
        Self {
            policy: Policy::new(layers.len(), experts),
            gpu: Tier::default(),
            ram: None,
            requested: Vec::with_capacity(experts),
            hits: 0,
            gpu_hits: 0,
        }
    }

    /// Announces a layer's `distinct` experts, and the `used` that each token has `chosen`.
    pub fn request(&mut self, layer: usize, distinct: &[usize], chosen: &[u32], used: usize) {
        let Self { policy, gpu, ram, requested, .. } = self;
        if ram.is_some() || !gpu.slots().is_empty() {
            chosen.chunks(used).for_each(|chosen| policy.observe(layer, chosen));
        }
        requested.clear();
        let is_absent = |&&index: &&usize| gpu.slot_of(Expert { layer, index }).is_none();
        requested.extend(distinct.iter().filter(is_absent));
        self.gpu_hits += (distinct.len() - requested.len()) as u64;
        if let Some(ram) = ram {
            ram.request(layer, requested, expendable(policy, gpu));
            requested.clear();
        }
        self.hits += requested.len() as u64;
    }

    /// Starts the queued reads. Waiting for a wave does so too.
    pub fn start_reads(&self) {
        self.ram.iter().for_each(|ram| ram.readers.start());
    }

    /// Names the experts that will probably be requested next, the most probable first.
    pub fn prefetch(&mut self, layer: usize, experts: &[usize]) {
        self.ram.iter_mut().for_each(|ram| ram.prefetch(layer, experts));
    }

    /// Waits for more of the requested experts, and returns whether there were any.
    pub fn next_wave(&mut self, wave: &mut Wave) -> Result<bool> {
        wave.starting.clone_from(&self.requested);
        wave.finishing.clone_from(&self.requested);
        self.requested.clear();
        if let Some(ram) = &mut self.ram {
            ram.next_wave(wave, expendable(&self.policy, &self.gpu))?;
        }
        Ok(!wave.is_empty())
    }

    /// Lets the RAM's tier use `bytes` that the plan set aside for something else.
    pub(super) fn lend(&mut self, bytes: u64) -> Result<()> {
        self.ram.as_mut().map_or(Ok(()), |ram| ram.borrow(bytes))
    }

    /// Takes back all of that but `bytes`.
    pub(super) fn reclaim(&mut self, bytes: u64) {
        self.ram.iter_mut().for_each(|ram| ram.repay(bytes));
    }

    pub(super) fn cancel(&mut self) {
        self.requested.clear();
        self.ram.iter_mut().for_each(Ram::cancel);
    }

    pub(super) fn map(&self) -> ExpertMap {
        let ram = self.ram.as_ref().map(|ram| ram.tier.occupancy.clone());
        ExpertMap { gpu: self.gpu.occupancy.clone(), ram }
    }

    pub(super) fn stats(&self) -> CacheStats {
        let mut stats = self.ram.as_ref().map(Ram::stats).unwrap_or_default();
        stats.hits += self.hits + self.gpu_hits;
        stats.evictions += self.gpu.evictions;
        CacheStats { gpu_hits: self.gpu_hits, ..stats }
    }
}

#[cfg(feature = "cuda")]
impl Cache {
    /// Gives the cache a tier on the GPU, in place of any that it had.
    pub fn set_gpu_tier(&mut self, mut tier: Tier) {
        tier.evictions = self.gpu.evictions;
        self.gpu = tier;
    }

    pub fn is_on_gpu(&self, expert: Expert) -> bool {
        self.gpu.slot_of(expert).is_some()
    }

    /// Whether the host has all of an expert now, although no wave may hold it there.
    pub fn is_on_host(&self, expert: Expert) -> bool {
        self.ram.as_ref().is_none_or(|ram| ram.holds(expert))
    }

    /// Gives an expert a slot on the GPU if it deserves one. The caller must then upload it.
    pub fn admit(&mut self, expert: Expert) -> Option<Admission> {
        self.gpu.admit(&self.policy, expert, UPLOAD_MARGIN)
    }

    /// The same for a large batch, which wants nearly every expert and so must not flush the cache.
    /// Only an empty slot is given, and only to an expert that is chosen more often than most.
    pub fn admit_if_empty(&mut self, expert: Expert, mean_chance: f32) -> Option<Admission> {
        let is_common = self.policy.lasting_chance(expert) > mean_chance;
        is_common.then(|| self.gpu.admit(&self.policy, expert, f32::INFINITY))?
    }
}
