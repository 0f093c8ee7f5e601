//! Timing one graph of launches, and reporting it.

use std::time::Instant;

use nibmul_cuda::{Gpu, Region, Result, Scratch, ScratchSizes, Span, Variant, Variants};

#[derive(Clone, Copy)]
pub struct Sizes {
    pub width: usize,
    pub hidden: usize,
    pub expert_hidden: usize,
    pub experts: usize,
    pub heads: usize,
    pub batch: usize,
    pub depth: usize,
    /// A pass goes through this many bytes of weights or of cache, so that L2 cannot hold them.
    pub pass_bytes: usize,
    /// Each pass is repeated for so long.
    pub seconds: f64,
}

/// What one call of an operation must read from the GPU's memory, and compute.
#[derive(Clone, Copy)]
pub struct Work {
    pub bytes: usize,
    pub multiply_adds: usize,
}

pub struct Bench {
    pub sizes: Sizes,
    pub gpu: Gpu,
    /// Whether every timing now has dependent launch. A change loads the kernels anew, so it is made seldom.
    is_dependent: bool,
    filters: Vec<String>,
    /// Weights or caches. It has `pass_bytes`, and room for the largest one beyond.
    pub pool: Region,
    /// Each has room for any operation's activations. The first is never written.
    pub values: Region,
    pub out: Region,
    bytes_per_second: f64,
}

/// Random bytes whose every half and float is finite and small.
pub fn noise(bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise.iter_mut().skip(1).step_by(2).for_each(|byte| *byte &= 0xb3);
    noise
}

impl Bench {
    pub fn new(sizes: Sizes, filters: Vec<String>) -> Result<Self> {
        let (mut gpu, Sizes { width, hidden, batch, .. }) = (Gpu::open(0)?, sizes);
        let activation_bytes = 4 * batch * (8 * width).max(hidden).max(1024 * sizes.heads);
        let all = [
            sizes.pass_bytes + (4 * width * hidden).max(4 << 20),
            activation_bytes,
            activation_bytes,
        ];
        let [pool, values, out] = gpu.allocate(|arena| all.map(|bytes| arena.take(bytes)))?;
        gpu.upload(values, &noise(values.bytes()))?;
        let mut bench = Self {
            sizes,
            gpu,
            is_dependent: false,
            filters,
            pool,
            values,
            out,
            bytes_per_second: 0.0,
        };
        bench.fill_pool()?;
        bench.gpu.select(Variants::default())?;
        let seconds = bench.seconds(4, &|gpu, _| gpu.read_all(pool, out))?;
        bench.bytes_per_second = pool.bytes() as f64 / seconds;

        let (info, measured) = (bench.gpu.info(), bench.bytes_per_second);
        let (name, rated) = (&info.name, info.bytes_per_second);
        eprintln!("{name} reads {:.0} GB/s, of a rated {:.0}", measured / 1e9, rated / 1e9);
        println!(
            r#"{{"name": "read", "variant": "default", "gpu": {name:?}, "bytes_per_second": {measured:e}, "rated_bytes_per_second": {rated:e}}}"#
        );
        Ok(bench)
    }

    /// Fills the pool with noise.
    fn fill_pool(&mut self) -> Result<()> {
        let step = self.values.bytes();
        for start in (0..self.pool.bytes()).step_by(step) {
            let len = step.min(self.pool.bytes() - start);
            self.gpu.copy(self.pool.slice(start..start + len), self.values.slice(0..len))?;
        }
        Ok(())
    }

    /// As many parts of the pool, each of so many `bytes`, as make up a pass. Very small ones stay in L2.
    pub fn parts(&self, bytes: usize) -> Vec<Region> {
        const MOST: usize = 256;
        let starts = (0..self.sizes.pass_bytes).step_by(bytes.next_multiple_of(256)).take(MOST);
        starts.map(|start| self.pool.slice(start..start + bytes)).collect()
    }

    pub fn scratch(&mut self, sizes: &ScratchSizes<'_>) -> Result<Scratch> {
        let scratch = self.gpu.allocate(|arena| Scratch::new(arena, sizes))?;
        self.gpu.prepare(&scratch).map(|()| scratch)
    }

    /// The operations that follow get the last so many tokens of a full context.
    pub fn span(&mut self, tokens: usize) -> Result<()> {
        let position = (self.sizes.depth - tokens) as u32;
        self.gpu
            .set_spans([&[Span { first: 0, tokens: tokens as u32, position, sequence: 0 }], &[]])
    }

    pub fn wants(&self, name: &str) -> bool {
        self.filters.is_empty() || self.filters.iter().any(|filter| name.contains(filter))
    }

    /// Runs `time_all`, and then again with dependent launch if the GPU has it.
    pub fn with_each_launch(&mut self, time_all: impl Fn(&mut Self) -> Result<()>) -> Result<()> {
        time_all(self)?;
        self.is_dependent = self.gpu.info().has_dependent_launch;
        let outcome = if self.is_dependent { time_all(self) } else { Ok(()) };
        self.is_dependent = false;
        outcome
    }

    /// The median time of one call, in a graph of so many `calls`.
    fn seconds(&mut self, calls: usize, record: &dyn Fn(&mut Gpu, usize)) -> Result<f64> {
        let mut pass = || {
            (0..calls).for_each(|call| record(&mut self.gpu, call));
            let start = Instant::now();
            self.gpu
                .start_as_graph()
                .and_then(|()| self.gpu.finish())
                .map(|()| start.elapsed().as_secs_f64())
        };
        // The first pass builds the graph, so it counts only if there is no time for another.
        let (first, mut times) = (pass()?, Vec::new());
        while times.iter().sum::<f64>() < self.sizes.seconds {
            times.push(pass()?);
        }
        times.sort_by(f64::total_cmp);
        Ok(times.get(times.len() / 2).unwrap_or(&first) / calls as f64)
    }

    /// Times the default kernels, and then each of the `variants`. `record` gets the number of its call.
    pub fn time(
        &mut self,
        name: &str,
        variants: &[Variant],
        (calls, Work { bytes, multiply_adds }): (usize, Work),
        record: impl Fn(&mut Gpu, usize),
    ) -> Result<()> {
        for variant in [None].into_iter().chain(variants.iter().copied().map(Some)) {
            let is_plain = variant.is_some_and(|variant| variant.name().starts_with("plain"));
            if !self.wants(name) || (is_plain && self.is_dependent) {
                continue;
            }
            let all = Vec::from_iter(
                variant.into_iter().chain(self.is_dependent.then_some(Variant::DependentLaunch)),
            );
            self.gpu.select(all.iter().copied().fold(Variants::default(), Variants::with))?;
            let names = Vec::from_iter(all.iter().map(|variant| variant.name())).join(",");
            let label = if all.is_empty() { "default" } else { &names };
            // A plain kernel is so slow that one call shows it.
            let seconds = self.seconds(if is_plain { 1 } else { calls }, &record)?;
            let [rate, arithmetic] = [bytes, multiply_adds].map(|count| count as f64 / seconds);
            let share = rate / self.bytes_per_second;
            eprintln!(
                "{name:28} {label:30} {:10.1} us {:6.1}% of the bandwidth {:8.2} T multiply-adds/s",
                seconds * 1e6,
                share * 100.0,
                arithmetic / 1e12
            );
            println!(
                r#"{{"name": "{name}", "variant": "{label}", "seconds": {seconds:e}, "bandwidth_share": {share:e}, "multiply_adds_per_second": {arithmetic:e}}}"#
            );
        }
        Ok(())
    }
}
