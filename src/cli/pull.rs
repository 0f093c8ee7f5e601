//! `pull`: from a model's name to the path of its GGUF.

use clap::Args;

use super::load::{self, Budget, ModelName, Threads};
use super::output::print;
use super::progress::Bar;
use crate::error::{Error, Result};
use crate::generate::{ModelSpec, Options};
use crate::gguf::Gguf;
use crate::hub::{self, Purpose};

#[derive(Args)]
pub struct Pull {
    #[command(flatten)]
    name: ModelName,
    #[command(flatten)]
    budget: Budget,
    #[command(flatten)]
    threads: Threads,
}

impl Pull {
    pub fn execute(self) -> Result<()> {
        let limits = self.threads.limits(&self.budget);
        let check = |spec: &ModelSpec| match limits.memory {
            Some(budget) => check_budget(spec, budget),
            None => Ok(()),
        };
        let path =
            hub::pull(&self.name.model, Purpose::Run(&check), &limits, &Bar::new())?.into_path();
        Gguf::open(&path)?;
        print([path.as_os_str().as_encoded_bytes(), b"\n"].concat())
    }
}

/// How the model will be run is not known yet, so only a budget that never works is refused.
fn check_budget(spec: &ModelSpec, budget: u64) -> Result<()> {
    let least =
        Options { memory: Some(budget), context: Some(1), threads: Some(1), ..Options::default() };
    load::check_fits(spec, &least).map_err(|error| match error {
        Error::BudgetTooSmall { minimum, .. } => {
            Error::BudgetTooSmall { task: "run this model with any --ctx".into(), budget, minimum }
        }
        error => error,
    })
}
