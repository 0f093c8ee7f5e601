//! `rm`: removing a model that was downloaded or converted.

use std::ffi::OsString;

use clap::Args;

use super::output::note;
use super::progress::Bar;
use crate::error::Result;
use crate::hub;
use crate::size::Size;

#[derive(Args)]
pub struct Rm {
    /// hf:OWNER/REPO:QUANT for one model, hf:OWNER/REPO for all of a repository's, or a
    /// safetensors folder for its conversions
    #[arg(value_name = "REF", value_hint = clap::ValueHint::AnyPath)]
    model: OsString,
    /// Remove only the safetensors, and keep what was converted from them
    #[arg(long)]
    keep_conversion: bool,
}

impl Rm {
    pub fn execute(self) -> Result<()> {
        let removed = hub::remove(&self.model, self.keep_conversion, &Bar::new())?;
        if removed.is_empty() {
            note(&format!("removed {}", self.model.display()));
        }
        for (name, kind, bytes) in removed {
            note(&format!("removed {name} ({}, {})", kind.name(), Size(bytes)));
        }
        Ok(())
    }
}
