//! From a GGUF's header to a [`Program`]: each architecture records its forward pass.

mod architectures;
mod attention;
mod delta_net;
mod feed_forward;
mod hyper_connections;
mod keys;
mod known_keys;
mod mtp;
mod recorder;
mod rope;

use std::ops::Range;

use self::keys::Keys;
#[cfg(feature = "convert")]
pub use self::keys::MAX_LAYERS;
pub use self::mtp::MtpBlock;
use self::recorder::Recorder;
use crate::error::{Result, fail};
use crate::gguf::Metadata;
use crate::program::Program;
use crate::weights::Catalog;

/// The tensors of vision towers, and those of multi-token prediction as Ollama names them.
const SKIPPED_PREFIXES: [&str; 3] = ["v.", "mm.", "mtp."];

pub struct Model {
    pub architecture: String,
    pub program: Program,
    /// The context that it was trained for.
    pub context: usize,
    /// A sliding window that the file sets and no layer applies. A context within it is still right.
    pub ignored_window: Option<usize>,
    /// One line for each thing in the file that we do not apply and that could change the answer.
    pub warnings: Vec<String>,
}

impl Model {
    /// Records the model in a header, and enters the tensors that it uses in the `catalog`.
    pub fn new(metadata: &Metadata, catalog: &mut Catalog) -> Result<Self> {
        let (architecture, forward) = architectures::find(metadata)?;
        let keys = Keys::new(metadata, architecture);
        known_keys::refuse_foreign(&keys)?;
        let context = keys.get::<u32>("context_length")?.filter(|&tokens| tokens > 0);
        let context = context.unwrap_or(u32::MAX) as usize;
        let (blocks, skipped_blocks) = count_blocks(&keys, catalog)?;

        let mut rope_warnings = Vec::new();
        let rope = rope::read_rope(&keys, catalog, blocks, context, &mut rope_warnings)?;
        let program = Recorder::record(&keys, catalog, blocks, rope, forward)?;
        catalog.routers = program.routers().map(|router| router.matrix.id).collect();

        let window = keys.optional_size("attention.sliding_window", 0)?;
        if window.is_some() && !keys.was_read("rope.freq_base_swa") {
            keys.expect("rope.freq_base_swa", &[rope.freq_base])?;
        }
        if rope.yarn.is_some() && !keys.was_read(rope::LOG_MULTIPLIER) {
            keys.expect(rope::LOG_MULTIPLIER, &[0.0])?;
        }
        let warnings = [known_keys::check_unread(&keys)?, rope_warnings].concat();
        refuse_unused(catalog, skipped_blocks, architecture)?;
        let ignored_window = window.filter(|_| program.smallest_window().is_none());
        Ok(Self { architecture: architecture.into(), program, context, ignored_window, warnings })
    }

    pub fn vocabulary_len(&self) -> usize {
        self.program.logits.width
    }
}

/// The number of the model's own layers, and the blocks after them, which predict further tokens.
fn count_blocks(keys: &Keys<'_>, catalog: &Catalog) -> Result<(usize, Range<usize>)> {
    let (blocks, most) = (keys.size("block_count", 0)?, keys::MAX_LAYERS);
    if blocks > most {
        fail!(InvalidModel, "the model claims {blocks} layers; at most {most} are supported");
    }
    let main = blocks.saturating_sub(keys.optional_size("nextn_predict_layers", 0)?.unwrap_or(0));
    // Some DeepSeek-V4 files announce such blocks, but neither have nor count them.
    if keys.architecture == "deepseek4"
        && !catalog.contains(&format!("blk.{main}.nextn.eh_proj.weight"))
    {
        return Ok((blocks, blocks..blocks));
    }
    if main == 0 {
        fail!(InvalidModel, "the model has only multi-token-prediction layers: use its main file");
    }
    Ok((main, main..blocks))
}

/// Refuses a tensor that no operation reads, because leaving it out would change the answer.
fn refuse_unused(
    catalog: &Catalog,
    skipped_blocks: Range<usize>,
    architecture: &str,
) -> Result<()> {
    let block = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
    let skipped = |name: &str| {
        SKIPPED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
            || block(name).is_some_and(|block| skipped_blocks.contains(&block))
    };
    match catalog.unused().find(|name| !skipped(name)) {
        Some(name) => fail!(
            Unsupported,
            "the model has a tensor {name:?}, which nibmul does not implement for {architecture}"
        ),
        None => Ok(()),
    }
}
