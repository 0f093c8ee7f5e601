//! Measuring speed and memory, beside the machine's ceilings and beside other engines.

mod ceilings;
mod model_file;
mod peer;
mod plot;
mod process;
mod receipt;
pub mod replay;
mod sweep;
mod table;
mod verdict;
pub mod worker;

pub use plot::plot;
pub use receipt::Settings;
pub use sweep::sweep;
pub use table::table;
