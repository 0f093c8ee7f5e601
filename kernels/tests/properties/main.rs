//! Every kernel set equals scalar bit for bit, and scalar is close to float64.

mod attention;
#[cfg(unix)]
mod bounds;
mod delta;
mod formats;
mod matmul;
mod problems;
mod vector;

use nibmul_kernels::Kernels;

/// A run under an emulated CPU names the set that it is there to test, so that it cannot pass by
/// testing only the others.
#[test]
fn the_best_set_is_the_expected_one() {
    let best = Kernels::best().name();
    assert_eq!(Kernels::named(best).map(Kernels::name), Some(best));
    assert!(Kernels::named("mmx").is_none());
    if let Ok(expected) = std::env::var("NIBMUL_EXPECT_KERNELS") {
        assert_eq!(best, expected);
    }
}
