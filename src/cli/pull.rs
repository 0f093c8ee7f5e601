//! `pull`: from a model's name to the path of its GGUF.

use clap::Args;

use super::load::{Budget, ModelName, Threads};
use super::output::print;
use super::progress::Bar;
use crate::error::Result;
use crate::gguf::Gguf;
use crate::hub;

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
        let path = hub::pull(&self.name.model, &self.threads.limits(&self.budget), &Bar::new())?;
        Gguf::open(&path)?;
        print([path.as_os_str().as_encoded_bytes(), b"\n"].concat())
    }
}
