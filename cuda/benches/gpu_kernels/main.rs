//! Times every kernel and variant, at the sizes of a 27B model, against the GPU's measured bandwidth.
//!
//!     cargo bench -p nibmul-cuda -- [FILTER]
//!
//! A table goes to stderr, and a line of JSON for each timing to stdout. Without `--bench` the sizes
//! are tiny, which only shows that each benchmark works.

mod attention;
mod bench;
mod others;
mod products;

use nibmul_cuda::Result;

use crate::bench::{Bench, Sizes};

const REAL: Sizes = Sizes {
    width: 5120,
    hidden: 17_408,
    expert_hidden: 768,
    experts: 128,
    heads: 24,
    batch: 512,
    depth: 8192,
    pass_bytes: 512 << 20,
    seconds: 0.03,
};
const TINY: Sizes = Sizes {
    width: 256,
    hidden: 256,
    expert_hidden: 256,
    experts: 8,
    heads: 8,
    batch: 33,
    depth: 64,
    pass_bytes: 1,
    seconds: 0.0,
};

fn main() -> Result<()> {
    let (flags, filters): (Vec<_>, _) =
        std::env::args().skip(1).partition(|it| it.starts_with('-'));
    let sizes = if flags.iter().any(|flag| flag == "--bench") { REAL } else { TINY };
    let bench = &mut Bench::new(sizes, filters)?;
    // The products take longest, so they are what a limit on the time would cut short.
    attention::time_all(bench)?;
    others::time_all(bench)?;
    products::time_all(bench)
}
