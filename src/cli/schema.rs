//! The flags that hold an answer to a JSON schema.

use std::path::PathBuf;

use clap::Args;
use serde_json::Value;

use super::input;
use crate::error::{Result, excerpt, fail};

/// What a byte of a schema's file may take once it is parsed and copied, with room to spare.
const BYTES_TO_PARSE: u64 = 512;

#[derive(Args)]
pub struct SchemaFlags {
    /// Answer in JSON that fits this schema; {} allows any JSON
    #[arg(short = 'j', long, value_name = "JSON", conflicts_with = "ignore_eos")]
    json_schema: Option<String>,
    /// The same, from a file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json_schema", "ignore_eos"])]
    json_schema_file: Option<PathBuf>,
}

impl SchemaFlags {
    pub fn read(&self, memory: Option<u64>) -> Result<Option<Value>> {
        let (name, text, way_out) = match (&self.json_schema, &self.json_schema_file) {
            (Some(text), _) => {
                ("--json-schema".into(), text.clone(), "; for a file, use --json-schema-file")
            }
            (_, Some(path)) => {
                let most = memory.map(|budget| budget / BYTES_TO_PARSE);
                (path.display().to_string(), input::read_at_most(Some(path), most)?, "")
            }
            _ => return Ok(None),
        };
        // `"$(cat FILE)"` brings a file's byte-order mark along.
        match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
            Ok(schema @ (Value::Object(_) | Value::Bool(true))) => Ok(Some(schema)),
            Ok(other) => {
                fail!(InvalidInput, "{name} must be a JSON object, not {}", excerpt(other))
            }
            Err(error) => fail!(InvalidInput, "{name} is not JSON: {error}{way_out}"),
        }
    }
}
