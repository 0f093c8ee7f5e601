//! Planning a model for serving: what is spare of the memory goes to the context and to requests.

use std::path::Path;

use super::Settings;
use super::about::About;
use super::embeddings::Recipe;
use super::failure::Failure;
use super::memory::Limits;
use super::model_files::ModelFiles;
use crate::error::Result;
use crate::generate::{ModelSpec, Options, Plan, Sharing};
use crate::gguf::Gguf;

/// A context that grows is a multiple of this, or else the longest that it may be.
const CONTEXT_STEP: usize = 1024;

/// A model that is planned for serving, and not yet loaded.
pub struct Planned {
    pub spec: ModelSpec,
    pub plan: Plan,
    pub(super) about: About,
    pub(super) files: ModelFiles,
    pub(super) embeddings: Result<Recipe, Failure>,
    pub(super) limits: Limits,
}

impl Settings {
    /// `options`, with the least that the server needs of the memory and `spare` bytes more.
    pub fn add_share(&self, spec: &ModelSpec, options: &Options, spare: u64) -> Options {
        let context = options.context_for(&spec.model);
        let bytes = Limits::least_bytes(self, context, &spec.vocabulary) + spare;
        Options { sharing: Sharing::server(self.parallel, bytes), ..options.clone() }
    }
}

impl Planned {
    /// `final_plan` is called once, with the options that were settled on.
    pub fn new(
        path: &Path,
        gguf: Gguf,
        mut options: Options,
        settings: &Settings,
        final_plan: impl FnOnce(&ModelSpec, &Options) -> Result<Plan>,
    ) -> Result<Self> {
        let (about, files) =
            (About::new(settings.name.clone(), path, &gguf)?, ModelFiles::open(&gguf)?);
        let rules = Recipe::rules(&gguf.metadata);
        let spec = ModelSpec::new(gguf)?;
        let embeddings = rules.and_then(|rules| Recipe::new(&spec, rules)).map_err(Failure::from);

        // Only this first plan can refuse a budget. All that follows spends what it leaves.
        let mut modest = Plan::new(&spec, &settings.add_share(&spec, &options, 0), None)?;
        let mut spare = modest.share_of_spare();
        let plan = |context, spare| {
            let options = Options { context: Some(context), ..options.clone() };
            Plan::new(&spec, &settings.add_share(&spec, &options, spare), None).ok()
        };
        if spare > 0 {
            let roomier = plan(modest.workload.context, spare);
            match roomier.filter(|plan| plan.device_name() == modest.device_name()) {
                Some(plan) => modest = plan,
                None => spare = 0,
            }
        }
        if options.context.is_none() {
            let least = modest.workload.context;
            let fits = |context| plan(context, spare).is_some_and(|it| it.keeps_pace_with(&modest));
            let most = longest_context(&spec, least).min(settings.most_context);
            options.context = Some(longest_that(fits, least, most));
        }
        let plan = final_plan(&spec, &settings.add_share(&spec, &options, spare))?;
        let spare = plan.budget.map(|_| spare + plan.spare_bytes());
        let limits = Limits::new(settings, plan.workload.context, spare);
        Ok(Self { spec, plan, about, files, embeddings, limits })
    }
}

/// The longest context that gives the bits of the `usual` one. Beyond a point, LongRoPE changes them.
fn longest_context(spec: &ModelSpec, usual: usize) -> usize {
    let switches = spec.model.program.ropes().into_iter().filter_map(|rope| rope.long_factors);
    switches.map(|(at, _)| at).filter(|&at| at >= usual).fold(spec.model.context, usize::min)
}

/// Bisects for the longest context that `fits`. The `least` one does.
fn longest_that(fits: impl Fn(usize) -> bool, mut least: usize, mut most: usize) -> usize {
    if most <= least || fits(most) {
        return most.max(least);
    }
    while most - least > CONTEXT_STEP {
        let middle = (least + (most - least) / 2).next_multiple_of(CONTEXT_STEP);
        if fits(middle) { least = middle } else { most = middle }
    }
    least
}
