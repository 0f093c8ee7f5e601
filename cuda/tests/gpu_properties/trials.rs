//! Right kernels pass the self-test, whichever are selected. The command's tests show that wrong ones fail it.

use nibmul_cuda::{Sight, Trial, Variant};
use nibmul_kernels::CacheType::{F16, Q8_0};
use nibmul_kernels::Format;

use crate::rig::Rig;

fn products() -> Vec<Trial> {
    let of_format = |&format| [Trial::Products(format), Trial::Experts(format)];
    Format::ALL.iter().flat_map(of_format).chain([Trial::Rows]).collect()
}

fn attention() -> Vec<Trial> {
    let kinds = [
        (16, None, F16, Sight::All),
        (48, None, Q8_0, Sight::All),
        (512, None, F16, Sight::All),
        (272, None, Q8_0, Sight::All),
        (256, None, F16, Sight::Sparse),
        (16, None, Q8_0, Sight::Sparse),
        (576, Some(512), F16, Sight::All),
        (80, Some(48), F16, Sight::Sparse),
        (64, Some(64), F16, Sight::Compressed),
    ];
    kinds
        .map(|(size, latent, cache_type, sight)| Trial::Attention {
            size,
            latent,
            cache_type,
            sight,
        })
        .into()
}

fn recurrences() -> Vec<Trial> {
    [32, 64, 128].map(Trial::DeltaNet).into_iter().chain([32, 128].map(Trial::Scan)).collect()
}

#[test]
#[ignore = "needs a CUDA driver"]
fn every_trial_passes_and_gives_its_memory_back() {
    use Trial::*;
    let rig = &mut Rig::new();
    let others = vec![Indexer, Compressor, Convolution, Columns, Streams];
    for (variant, trials) in [
        (None, [products(), attention(), recurrences(), others].concat()),
        (Some(Variant::PlainAttention), attention()),
        (Some(Variant::PlainRecurrence), recurrences()),
        (Some(Variant::PlainProducts), products()),
        (Some(Variant::SplitK), products()),
        (Some(Variant::DeepPipeline), products()),
        (
            Some(Variant::FloatMma),
            [Products, Experts].map(|it| [Format::F16, Format::BF16].map(it)).concat(),
        ),
    ] {
        rig.select(variant);
        let free = rig.0.free_bytes().unwrap();
        rig.0.run_trials(&trials).unwrap_or_else(|error| panic!("{variant:?}: {error}"));
        // On a real GPU, the driver and other processes take memory too.
        assert!(!rig.0.info().name.contains("emulator") || rig.0.free_bytes().unwrap() == free);
    }
}
