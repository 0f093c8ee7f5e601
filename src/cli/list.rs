//! `list`: the models that are on the disk.

use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::output::{note, print, print_json};
use super::progress::Bar;
use crate::error::{Result, escape_controls, excerpt};
use crate::hub::{self, Kind, Stored};
use crate::size::Size;

#[derive(Args)]
pub struct List {
    /// Print one JSON object instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Row {
    name: String,
    kind: &'static str,
    bytes: u64,
    path: Option<String>,
    runs: bool,
    architecture: Option<String>,
    obstacle: Option<String>,
}

impl Row {
    fn new(model: Stored) -> Self {
        let (name, kind, bytes) = (model.name.clone(), model.kind.name(), model.bytes());
        let path = model.path.as_ref().ok().map(|path| path.display().to_string());
        let outcome = model.check();
        let (runs, obstacle) = (outcome.is_ok(), outcome.as_ref().err().map(ToString::to_string));
        Self { name, kind, bytes, path, runs, architecture: outcome.ok(), obstacle }
    }

    fn verdict(&self) -> String {
        match (&self.obstacle, self.kind) {
            // What follows a semicolon is advice or a long list, which `inspect` gives.
            (Some(cause), _) => {
                format!("no: {}", excerpt(cause.split("; ").next().unwrap_or(cause)))
            }
            (None, kind) if kind == Kind::Safetensors.name() => "once converted".into(),
            (None, _) => "yes".into(),
        }
    }
}

impl List {
    pub fn execute(self) -> Result<()> {
        let rows = Vec::from_iter(hub::list(&Bar::new()).into_iter().map(Row::new));
        if self.json {
            return print_json(&json!({"models": rows}));
        }
        if rows.is_empty() {
            note(
                "there are no models in the Hugging Face and Ollama stores: see `nibmul help pull`",
            );
            return Ok(());
        }
        let name = |row: &Row| escape_controls(&row.name, &[]);
        let width = rows.iter().map(|row| name(row).chars().count()).max().unwrap_or(0);
        let line = |name: &str, kind: &str, size: &str, runs: &str| {
            print(format!("{name:<width$}  {kind:<11}  {size:>10}  {runs}\n"))
        };
        line("NAME", "KIND", "SIZE", "RUNS")?;
        rows.iter().try_for_each(|row| {
            line(&name(row), row.kind, &Size(row.bytes).to_string(), &row.verdict())
        })
    }
}
