//! `replay`: comparing the expert cache's possible policies on a model's real routing.

use std::path::PathBuf;

use clap::Args;

use super::bench::read_tokens;
use super::load::{self, Load};
use super::output::print;
use crate::bench::replay::{Rule, Speeds, Trace, UploadRule};
use crate::error::{Result, fail};
use crate::generate::{Engine, ModelSpec};
use crate::size::{MIB, Size};

#[derive(Args)]
pub struct Replay {
    #[command(flatten)]
    load: Load,
    /// Each is routed by the model, and replayed from a cold cache
    #[arg(required = true)]
    text_files: Vec<PathBuf>,
    /// The bytes a second that the link to a GPU carries
    #[arg(long, value_name = "SIZE", default_value = "12G", value_parser = speed)]
    link_speed: f64,
    /// The bytes of weights a second that the CPU multiplies by
    #[arg(long, value_name = "SIZE", default_value = "40G", value_parser = speed)]
    cpu_speed: f64,
}

fn speed(text: &str) -> Result<f64, String> {
    let Size(bytes) = text.parse()?;
    if bytes == 0 { Err("expected more than 0".into()) } else { Ok(bytes as f64) }
}

impl Replay {
    pub fn execute(self) -> Result<()> {
        let options = self.load.options()?;
        let spec = ModelSpec::open(&self.load.resolve(|model| load::check_fits(model, &options))?)?;
        let texts = self
            .text_files
            .iter()
            .map(|path| read_tokens(&spec, path))
            .collect::<Result<Vec<_>>>()?;
        let plan = load::plan(&spec, &options, None)?;
        let moes: Vec<_> = spec.model.program.moes().copied().collect();
        let mut engine = Engine::load(spec, plan)?;
        for (path, tokens) in self.text_files.iter().zip(texts) {
            let Some(trace) = Trace::record(&mut engine, &moes, &tokens)? else {
                fail!(
                    Unsupported,
                    "a replay needs a model with the same number of experts in each layer"
                );
            };
            let shares = [0.125, 0.25, 0.5, 0.75];
            let mut text = format!(
                "{}: MiB read a token, over {} tokens\n{:<18}",
                path.display(),
                tokens.len(),
                "experts cached"
            );
            text.extend(shares.map(|share| format!("{:>7}%", 100.0 * share)));
            for rule in Rule::ALL {
                text += &format!("\n{:<18}", format!("{rule:?}"));
                text.extend(shares.map(|share| {
                    format!("{:>8.1}", trace.bytes_per_token(rule, share) / MIB as f64)
                }));
            }
            text += "\nmilliseconds a token for misses and uploads, with that share on a GPU";
            let speeds = Speeds { link: self.link_speed, cpu: self.cpu_speed };
            for rule in UploadRule::ALL {
                text += &format!("\n{:<18}", format!("{rule:?}"));
                text.extend(shares.map(|share| {
                    format!("{:>8.2}", 1e3 * trace.seconds_per_token(rule, share, speeds))
                }));
            }
            print(text + "\n\n")?;
        }
        Ok(())
    }
}
