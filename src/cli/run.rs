//! `run`: one prompt, one streamed answer.

use std::io::IsTerminal;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::json;

use super::answer::{Persona, SamplingFlags};
use super::input;
use super::load::{self, Drafting, Load};
use super::output::{note, print, print_json};
use super::overlay::{Overlay, TemplateFlags};
use super::screen::Screen;
use crate::error::Result;
use crate::generate::{Answer, DraftCounts, ModelSpec, Request, Session, StopReason, Vocabulary};
use crate::size::Size;
use crate::sys;
use crate::text::{Message, Parts, ReplyParser};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    load: Load,
    /// What to ask; read from stdin if absent
    prompt: Option<String>,
    /// Read the prompt from a file
    #[arg(short, long, value_name = "PROMPT_FILE", conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with_all = ["system", "think", "chat_template", "chat_template_file"])]
    raw: bool,
    #[command(flatten)]
    persona: Persona,
    #[command(flatten)]
    template: TemplateFlags,
    /// The longest answer [default: until the context is full]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Never choose a token that ends the answer
    #[arg(long)]
    ignore_eos: bool,
    /// End the answer before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    drafting: Drafting,
    /// Print one JSON object instead of streaming
    #[arg(long)]
    json: bool,
}

impl Run {
    pub fn execute(self) -> Result<()> {
        let mut options = self.load.options()?;
        self.drafting.apply(&mut options);
        let overlay = Overlay::new(&self.load, &self.template, &mut options)?;
        let path = self.load.resolve(|spec| {
            if !self.raw {
                overlay.require_template(spec)?;
            }
            load::check_fits(spec, &options)
        })?;
        let started = Instant::now();
        let mut spec = ModelSpec::new(overlay.header(&path)?)?;
        let header_time = started.elapsed();

        load::prepare_for_text(&mut spec, &options)?;
        let text = self.prompt_text(options.memory)?;
        let started = Instant::now();
        let (prompt, parser) = self.prompt(text, &overlay, &spec.vocabulary)?;
        let plan = load::plan(&spec, &options, Some(prompt.len()))?;
        plan.check_prompt(&prompt, spec.model.vocabulary_len())?;
        overlay.warn(&spec, self.raw);
        let penalties = self.sampling.penalties(&overlay.modelfile, &spec.penalties)?;
        let mut job = overlay.job(self.request(&overlay, &spec), penalties, &spec.vocabulary);
        if parser.is_some() {
            job.spelled.extend(&spec.vocabulary.markup);
        }
        let mut parser = parser.unwrap_or_else(ReplyParser::plain);
        let token_bytes = spec.token_bytes();
        let mut session = Session::load(spec, plan)?;
        let load_time = header_time + started.elapsed();

        let (mut screen, mut parts, mut written) = (Screen::default(), Parts::default(), Ok(()));
        let on_text = |text: &str| {
            match self.json {
                true => parser.push(text, &mut parts),
                false => written = screen.show(|parts| parser.push(text, parts)),
            }
            if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let answer = session.answer(&prompt, job, on_text, || true)?;
        written?;
        let report =
            Report { session: &session, prompt: &prompt, answer: &answer, load_time, token_bytes };
        if self.json {
            parser.finish(&mut parts);
            print_json(&report.json(parts))?;
        } else {
            screen.show(|parts| parser.finish(parts))?;
            if !screen.content.ends_with('\n') {
                print("\n")?;
            }
        }
        if answer.stop_reason == StopReason::Context {
            note("the answer was cut off because the context is full: raise --ctx");
        }
        note(&report.line());
        Ok(())
    }

    /// The prompt's tokens, and a parser unless the answer is to be printed as it is written.
    fn prompt(
        &self,
        text: String,
        overlay: &Overlay,
        vocabulary: &Vocabulary,
    ) -> Result<(Vec<u32>, Option<ReplyParser>)> {
        if self.raw {
            return Ok((vocabulary.raw_prompt(&text)?, None));
        }
        let mut messages = self.persona.opening(&overlay.modelfile);
        messages.push(Message::user(text));
        let text = vocabulary.chat_text(&messages, self.persona.thinking())?;
        // Scripts expect `<think>` in the output, but no reader knows the other formats' tags.
        let format = vocabulary.format.reasoning;
        let parser = (!format.is_think()).then(|| ReplyParser::after(text.split().0, format));
        Ok((vocabulary.chat_tokens(&text)?, parser))
    }

    fn prompt_text(&self, memory: Option<u64>) -> Result<String> {
        if let Some(prompt) = &self.prompt {
            return Ok(prompt.clone());
        }
        if self.file.is_none() && std::io::stdin().is_terminal() {
            note("type a prompt, then Ctrl-D");
        }
        let read = if self.raw { input::read_text } else { input::read_passage };
        read(self.file.as_deref(), memory)
    }

    fn request(&self, overlay: &Overlay, spec: &ModelSpec) -> Request {
        Request {
            sampling: self.sampling.over(&overlay.modelfile, &spec.sampling),
            max_tokens: self.max_tokens,
            stop: self.stop.clone(),
            ignore_eos: self.ignore_eos,
        }
    }
}

struct Report<'a> {
    session: &'a Session,
    prompt: &'a [u32],
    answer: &'a Answer,
    load_time: Duration,
    token_bytes: u64,
}

impl Report<'_> {
    fn prefill_rate(&self) -> f64 {
        self.prompt.len() as f64 / self.answer.prefill_time.as_secs_f64()
    }

    /// The first token comes from the prefill, and the one that ends the turn takes a step.
    fn decode_rate(&self) -> f64 {
        let chosen =
            self.answer.tokens.len() + usize::from(self.answer.stop_reason == StopReason::Eos);
        if chosen > 1 { (chosen - 1) as f64 / self.answer.decode_time.as_secs_f64() } else { 0.0 }
    }

    fn json(&self, parts: Parts) -> serde_json::Value {
        let plan = &self.session.engine.plan;
        let mut report = json!({
            "text": parts.content,
            "prompt_tokens": self.prompt,
            "tokens": self.answer.tokens,
            "stop_reason": self.answer.stop_reason,
            "kernels": plan.kernels.name(),
            "device": plan.device_name(),
            "load_seconds": self.load_time.as_secs_f64(),
            "prefill_rate": self.prefill_rate(),
            "decode_rate": self.decode_rate(),
            "peak_rss_bytes": sys::peak_resident_bytes(),
            "budget_bytes": plan.budget,
            "drafts": (plan.workload.draft_rows > 0).then_some(self.answer.drafts),
            "experts": self.session.cache_stats(),
        });
        if !parts.reasoning.is_empty() {
            report["reasoning"] = parts.reasoning.into();
        }
        report
    }

    fn line(&self) -> String {
        let (plan, rate) = (&self.session.engine.plan, self.decode_rate());
        let mut line = format!(
            "{}: prefill {:.1} t/s, decode {rate:.1} t/s ({:.1} GB/s)",
            if plan.gpu.is_some() { plan.device_name() } else { plan.kernels.name().into() },
            self.prefill_rate(),
            rate * self.token_bytes as f64 / 1e9
        );
        if let Some(peak) = sys::peak_resident_bytes() {
            let budget =
                plan.budget.map_or(" (no budget)".into(), |budget| format!(" of {}", Size(budget)));
            line += &format!(", peak memory {}{budget}", Size(peak));
        }
        if let Some(stats) = self.session.cache_stats() {
            line += &format!(", expert hits {:.0}%", 100.0 * stats.hit_rate());
        }
        if let DraftCounts { proposed: proposed @ 1.., accepted } = self.answer.drafts {
            line += &format!(", {accepted} of {proposed} drafts accepted");
        }
        line
    }
}
