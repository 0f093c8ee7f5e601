//! `run`: one prompt, one streamed answer.

use std::io::IsTerminal;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use serde_json::{Value, json};

use super::answer::{Persona, SamplingFlags};
use super::input;
use super::load::{self, Drafting, Load};
use super::output::{note, print, print_json, warn};
use super::overlay::{Overlay, TemplateFlags};
#[cfg(feature = "serve")]
use super::schema::SchemaFlags;
use super::screen::Screen;
use crate::error::Result;
use crate::generate::{
    Answer, ChatPrompt, DraftCounts, ModelSpec, Request, Session, StopReason, Vocabulary,
};
#[cfg(feature = "serve")]
use crate::serve::{LoneSchema, on_deep_stack};
use crate::size::Size;
use crate::sys;
use crate::text::{Message, Parts, ReplyParser};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    load: Load,
    /// What to ask; read from stdin if absent
    prompt: Option<String>,
    /// Read the prompt from a file, or with - from stdin. A PROMPT is added after that text
    #[arg(short, long, value_name = "PROMPT_FILE")]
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
    #[cfg(feature = "serve")]
    #[command(flatten)]
    schema: SchemaFlags,
    #[command(flatten)]
    drafting: Drafting,
    /// Print one JSON object instead of streaming
    #[arg(long)]
    json: bool,
}

impl Run {
    pub fn execute(self) -> Result<()> {
        #[cfg(feature = "serve")]
        if let Some(schema) = self.schema.read(self.load.budget.memory.map(|size| size.0))? {
            return on_deep_stack(|| self.answer(Some(schema)));
        }
        self.answer(None)
    }

    fn answer(&self, schema: Option<Value>) -> Result<()> {
        let has_schema = schema.is_some();
        let mut options = self.load.options()?;
        self.drafting.apply(&mut options);
        let overlay = Overlay::new(&self.load, &self.template, &mut options)?;
        let with_schema = |_spec: &ModelSpec| {
            #[cfg(feature = "serve")]
            if has_schema {
                return LoneSchema::add_share(_spec, &options);
            }
            options.clone()
        };
        let path = self.load.resolve(|spec| {
            if !self.raw {
                overlay.require_template(spec)?;
            }
            load::check_fits(spec, &with_schema(spec))
        })?;
        let started = Instant::now();
        let mut spec = ModelSpec::new(overlay.header(&path)?)?;
        let header_time = started.elapsed();

        #[cfg_attr(not(feature = "serve"), expect(unused_mut))]
        let mut options = with_schema(&spec);
        load::prepare_for_text(&mut spec, &options)?;
        let text = self.prompt_text(options.memory)?;
        let started = Instant::now();
        let (prompt, chat) = self.prompt(text, &overlay, &spec.vocabulary)?;
        #[cfg(feature = "serve")]
        let schema = schema
            .map(|schema| {
                LoneSchema::new(&schema, &spec, chat.as_ref(), &mut options, prompt.len())
            })
            .transpose()?;
        // Scripts expect `<think>` in the output, unless that must be JSON. No reader knows the
        // other formats' tags.
        let format = spec.vocabulary.format.reasoning;
        let chat = chat.filter(|_| has_schema || !format.is_think());
        let parser = chat.map(|chat| ReplyParser::after(chat.split().0, format));
        let plan = load::plan(&spec, &options, Some(prompt.len()))?;
        plan.check_prompt(&prompt, spec.model.vocabulary_len())?;
        overlay.warn(&spec, self.raw);
        let penalties = self.sampling.penalties(&overlay.modelfile, &spec.penalties)?;
        let mut job = overlay.job(self.request(&overlay, &spec), penalties, &spec.vocabulary);
        if parser.is_some() || has_schema {
            job.spelled.extend(&spec.vocabulary.markup);
        }
        let mut parser = parser.unwrap_or_else(ReplyParser::plain);
        let token_bytes = spec.token_bytes();
        let mut session = Session::load(spec, plan)?;
        #[cfg(feature = "serve")]
        if let Some(schema) = schema {
            job.steering.constraints.push(schema.compile(session.engine.vocabulary.clone())?);
        }
        let load_time = header_time + started.elapsed();
        let has_warned = self.warn_of_unused_input();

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
        if has_schema && answer.stop_reason != StopReason::Eos {
            warn("the answer was cut off, so its JSON may be incomplete");
        }
        // The program before the pipe may have been slower than the loading.
        if !has_warned {
            self.warn_of_unused_input();
        }
        note(&report.line());
        Ok(())
    }

    /// The prompt's tokens, and unless it is raw, what the chat template made.
    fn prompt(
        &self,
        text: String,
        overlay: &Overlay,
        vocabulary: &Vocabulary,
    ) -> Result<(Vec<u32>, Option<ChatPrompt>)> {
        if self.raw {
            return Ok((vocabulary.raw_prompt(&text)?, None));
        }
        let mut messages = self.persona.opening(&overlay.modelfile);
        messages.push(Message::user(text));
        let text = vocabulary.chat_text(&messages, self.persona.thinking())?;
        Ok((vocabulary.chat_tokens(&text)?, Some(text)))
    }

    fn prompt_text(&self, memory: Option<u64>) -> Result<String> {
        if let (Some(prompt), None) = (&self.prompt, &self.file) {
            return Ok(prompt.clone());
        }
        let path = self.file.as_deref().filter(|&path| path != "-");
        if path.is_none() && std::io::stdin().is_terminal() {
            note("type a prompt, then Ctrl-D");
        }
        let read = if self.raw { input::read_text } else { input::read_passage };
        let mut text = read(path, memory)?;
        // A question is answered better after a long text than before it.
        if let Some(prompt) = &self.prompt {
            if text.is_empty() {
                warn("the text of -f is empty, so the model gets only the prompt");
            }
            let gap = if self.raw || text.is_empty() || prompt.is_empty() { "" } else { "\n\n" };
            text.reserve_exact(gap.len() + prompt.len());
            text.extend([gap, prompt]);
        }
        Ok(text)
    }

    /// Reading stdin unasked would take the lines of a script's loop, so it is only pointed out.
    fn warn_of_unused_input(&self) -> bool {
        let is_stdin = |path: &Path| path == "-" || path == "/dev/stdin";
        let reads_stdin = self.file.as_deref().map_or(self.prompt.is_none(), is_stdin);
        let is_unused = !reads_stdin && sys::has_unread_input();
        if is_unused {
            warn("the text on stdin is not used: `-f -` puts it before the prompt");
        }
        is_unused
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

    fn json(&self, parts: Parts) -> Value {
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
