//! Round trips and damaged files.
