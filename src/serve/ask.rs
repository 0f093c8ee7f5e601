//! The one request that every generating route makes of its body, and its way to the scheduler.

use std::time::Duration;

use serde_json::{Value, json};

use super::Server;
use super::chat::Chat;
use super::failure::{Result, refuse};
use super::fields::{Fields, read};
use super::infill;
use super::reasoning_limit::ReasoningLimit;
use super::reply::{Dialect, Handled, Pending};
use super::scheduler::{self, Work};
use super::shape::Shape;
use crate::error::Error;
use crate::generate::{Job, Penalties, Request, Sampling, Steering};
use crate::text::{ReplyParser, Specials};

const MOST_LOGPROBS: usize = 20;
const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;
/// Large enough to force a token, and small enough that no sum overflows.
const LARGEST_BIAS: f32 = 1e6;
/// How llama-server writes a seed of -1.
pub const RANDOM_SEED: u64 = u32::MAX as u64;

pub enum Prompt {
    Tokens(Vec<u32>),
    /// After some tokens of an earlier exchange.
    Chat(Vec<u32>, Box<Chat>),
}

impl From<Chat> for Prompt {
    fn from(chat: Chat) -> Self {
        Self::Chat(vec![], chat.into())
    }
}

pub struct Ask {
    pub job: Job,
    /// Of the content.
    pub schema: Option<Value>,
    pub streams: bool,
    pub keep_alive: Option<Duration>,
}

impl Ask {
    /// Takes the fields that the protocols name alike.
    pub fn take(server: &Server, fields: &mut Fields) -> Result<Self> {
        refuse_unsupported(fields)?;
        let (default, parameters) = (&server.defaults.sampling, &server.modelfile.parameters);
        let sampling = Sampling {
            temperature: fields.take("temperature")?.unwrap_or(default.temperature),
            top_k: fields
                .signed("top_k")?
                .map_or(default.top_k, |top_k| top_k.unwrap_or(0) as usize),
            top_p: fields.take("top_p")?.unwrap_or(default.top_p),
            min_p: fields.take("min_p")?.unwrap_or(default.min_p),
            seed: seed(fields, default.seed)?,
        };
        let (mut max_tokens, mut is_given) = (None, false);
        for name in ["max_tokens", "max_completion_tokens", "n_predict", "num_predict"] {
            let count = fields.signed(name)?;
            is_given |= count.is_some();
            max_tokens = count.flatten().map(|count| count as usize).or(max_tokens);
        }
        let max_tokens = if is_given { max_tokens } else { server.defaults.max_tokens };
        let (stop, ignore_eos) =
            (stops(fields)?.unwrap_or_else(|| parameters.stop()), fields.or_default("ignore_eos")?);
        let request = Request { sampling, max_tokens, stop, ignore_eos };
        request.check()?;

        let last = fields.signed("repeat_last_n")?.map(|last| last.unwrap_or(u64::MAX) as usize);
        let usual = server.defaults.penalties;
        let penalties = Penalties {
            last: last.unwrap_or(usual.last),
            repeat: fields.take("repeat_penalty")?.unwrap_or(usual.repeat),
            presence: fields.take("presence_penalty")?.unwrap_or(usual.presence),
            frequency: fields.take("frequency_penalty")?.unwrap_or(usual.frequency),
        };
        penalties.check()?;
        let steering = Steering { penalties, bias: bias(server, fields)?, ..Steering::default() };
        let fresh = fields.take("cache_prompt")? == Some(false);
        let mut ask = Self {
            job: Job { request, steering, fresh, ..Job::default() },
            schema: schema(fields)?,
            streams: fields.or_default("stream")?,
            keep_alive: None,
        };
        ask.want_logprobs("n_probs", fields.count("n_probs")?.filter(|&count| count > 0))?;
        Ok(ask)
    }

    /// Asks for log-probabilities with `count` alternatives, which the field `name` gave.
    fn want_logprobs(&mut self, name: &str, count: Option<usize>) -> Result<()> {
        if let Some(count) = count.filter(|&count| count > MOST_LOGPROBS) {
            refuse!("{name} must be from 0 to {MOST_LOGPROBS}, not {count}");
        }
        self.job.steering.logprobs = count.max(self.job.steering.logprobs);
        Ok(())
    }

    /// Takes `logprobs` where it is a number, as on the routes that continue a text.
    pub fn take_logprobs_count(&mut self, fields: &mut Fields) -> Result<()> {
        fields.unsupported(&["top_logprobs"])?;
        self.want_logprobs("logprobs", fields.count("logprobs")?)
    }

    /// Takes `logprobs` and `top_logprobs`.
    pub fn take_logprobs(&mut self, fields: &mut Fields) -> Result<()> {
        let (wanted, count) =
            (fields.or_default::<bool>("logprobs")?, fields.or_default::<usize>("top_logprobs")?);
        if count > 0 && !wanted {
            refuse!("top_logprobs needs logprobs to be true");
        }
        self.want_logprobs("top_logprobs", wanted.then_some(count))
    }

    /// Turns the prompt into tokens, and queues it. Without one, the model is only (un)loaded.
    pub fn submit(
        self,
        server: &Server,
        prompt: Option<Prompt>,
        mut dialect: impl Dialect + 'static,
    ) -> Result<Handled> {
        let (streams, keep_alive) = (self.streams, self.keep_alive);
        let prepared = prompt.map(|prompt| self.prepare(server, prompt)).transpose()?;
        let (work, parser) = prepared.unzip();
        let parser = parser.unwrap_or_else(ReplyParser::plain);
        let answer_bytes = size_of::<u32>() * server.plan.workload.context + parser.heap_bytes();
        let lease = server.memory.lease(work.as_ref().map_or(0, held_bytes) + answer_bytes)?;
        dialect.begin(work.as_ref().map_or(0, |work| work.prompt.len()));
        let events = server.order(work, keep_alive, server.place()?)?;
        let (dialect, vocabulary) = (Box::new(dialect), server.vocabulary.clone());
        let pending =
            Pending { events, parser, dialect, streams, vocabulary, lease, reasoning_tokens: 0 };
        Ok(Handled::Pending(pending.into()))
    }

    /// The context that this request may fill.
    pub fn context(&self, server: &Server) -> usize {
        self.job.context.unwrap_or(server.plan.workload.context)
    }

    fn prepare(self, server: &Server, prompt: Prompt) -> Result<(Work, ReplyParser)> {
        let (context, vocabulary) = (self.context(server), &server.vocabulary);
        let (Self { mut job, schema, .. }, scale) = (self, server.limits.grammar_scale);
        let is_chat = matches!(prompt, Prompt::Chat(..));
        let (prompt, parser, grammar) = match prompt {
            Prompt::Tokens(tokens) => {
                let shape = Shape { schema: schema.as_ref(), ..Shape::default() };
                (tokens, ReplyParser::plain(), shape.grammar(scale)?)
            }
            Prompt::Chat(earlier, mut chat) => {
                // A conversation that must be shortened anyway leaves room for the answer too.
                let room = job.request.max_tokens.unwrap_or(usize::MAX).min(context / 4);
                let (text, tokens) = chat.fit(server, earlier, context, room)?;
                let (parser, is_reasoning) = chat.parser(vocabulary, &text);
                if let Some(tokens) = chat.reasoning_budget {
                    let limit = ReasoningLimit::new(vocabulary.clone(), tokens, is_reasoning);
                    job.steering.constraints.push(Box::new(limit));
                }
                (tokens, parser, chat.shape(vocabulary, &text, schema.as_ref()).grammar(scale)?)
            }
        };
        if prompt.len() > context {
            return Err(Error::ContextExceeded { tokens: prompt.len(), context }.into());
        }
        server.plan.check_prompt(&prompt, vocabulary.tokenizer.vocabulary_len())?;
        if grammar.is_some() && job.request.ignore_eos {
            refuse!("ignore_eos cannot go with a schema or a required call, which must end");
        }
        let stops = job.request.stop.iter();
        job.spelled = stops.filter_map(|stop| vocabulary.tokenizer.id(stop)).collect();
        if is_chat || grammar.is_some() {
            job.spelled.extend(&vocabulary.markup);
        }
        Ok((Work { prompt, job, grammar }, parser))
    }

    /// The prompt of a route that continues a text, or that fills it in before a `suffix`.
    pub fn text_prompt(&self, server: &Server, fields: &mut Fields) -> Result<Vec<u32>> {
        let Some(suffix) = fields.text("suffix")? else { return raw_prompt(server, fields) };
        let gap =
            infill::Gap { prefix: fields.or_default("prompt")?, suffix, ..Default::default() };
        gap.tokens(server, self)
    }
}

/// What a request holds from now until its last event is sent. That event may repeat the prompt.
fn held_bytes(Work { prompt, job, grammar }: &Work) -> usize {
    let stops: usize = job.request.stop.iter().map(|stop| 4 * stop.len() + 128).sum();
    let events = scheduler::EVENTS * (256 + 8 * job.steering.logprobs.unwrap_or(0));
    let grammar = grammar.as_ref().map_or(0, |source| source.lark.capacity() + source.begun.len());
    24 * prompt.len() + size_of_val(&job.steering.bias[..]) + stops + events + grammar
}

fn refuse_unsupported(fields: &mut Fields) -> Result<()> {
    fields.unsupported(&[
        "grammar",
        "lora",
        "mirostat",
        "dry_multiplier",
        "xtc_probability",
        "dynatemp_range",
        "post_sampling_probs",
        "response_fields",
        "timings_per_token",
        "return_progress",
        "n_indent",
        "echo",
        "image_data",
        "audio",
        "web_search_options",
    ])?;
    for name in ["n", "n_cmpl", "best_of", "min_keep", "typical_p", "typ_p", "tfs_z"] {
        fields.only(name, &[json!(1)])?;
    }
    for name in ["top_n_sigma", "t_max_predict_ms"] {
        fields.only(name, &[json!(-1)])?;
    }
    fields.only("modalities", &[json!(["text"])])?;

    // The others that llama-server lists are off, so only the order of these can matter.
    const OURS: [&str; 4] = ["top_k", "top_p", "min_p", "temperature"];
    let Some(samplers) = fields.take::<Vec<String>>("samplers")? else { return Ok(()) };
    if !samplers.iter().filter(|name| OURS.contains(&name.as_str())).eq(OURS.iter()) {
        refuse!("nibmul does not support samplers in another order than {}", OURS.join(", "));
    }
    Ok(())
}

/// Only -1 asks for a random one: OpenAI's seeds may be any signed number.
fn seed(fields: &mut Fields, default: Option<u64>) -> Result<Option<u64>> {
    let seed = fields.whole("seed")?.map(|seed| seed as u64).or(default);
    Ok(seed.filter(|seed| ![u64::MAX, RANDOM_SEED].contains(seed)))
}

fn stops(fields: &mut Fields) -> Result<Option<Vec<String>>> {
    let mut stops: Vec<String> = match fields.value("stop") {
        Some(Value::String(stop)) => vec![stop],
        Some(stops) => read("stop", stops)?,
        None => return Ok(None),
    };
    stops.retain(|stop| !stop.is_empty());
    if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > LONGEST_STOP) {
        refuse!("stop may have {MOST_STOPS} strings of up to {LONGEST_STOP} bytes");
    }
    stops.shrink_to_fit();
    Ok(Some(stops))
}

/// `{"id or text": bias}` or `[[id or text, bias]]`, where a bias of `false` bans.
fn bias(server: &Server, fields: &mut Fields) -> Result<Vec<(u32, f32)>> {
    let pairs: Vec<(Value, Value)> = match fields.value("logit_bias") {
        Some(Value::Object(pairs)) => {
            let key = |key: String| key.parse::<i64>().map_or_else(|_| key.into(), Value::from);
            pairs.into_iter().map(|(text, bias)| (key(text), bias)).collect()
        }
        Some(pairs) => read("logit_bias", pairs)?,
        None => vec![],
    };
    let mut all = Vec::new();
    for (key, bias) in pairs {
        let bias = match bias {
            Value::Bool(false) => f32::NEG_INFINITY,
            bias => read::<f32>("logit_bias", bias)?.clamp(-LARGEST_BIAS, LARGEST_BIAS),
        };
        let tokens = match key {
            Value::String(text) => server.vocabulary.encode(&text, Specials::ALL)?,
            id => vec![read("logit_bias", id)?],
        };
        server.vocabulary.check_ids(&tokens)?;
        all.extend(tokens.into_iter().map(|token| (token, bias)));
    }
    let banned = all.iter().filter(|(_, bias)| bias.is_infinite()).map(|(token, _)| token);
    if std::collections::BTreeSet::from_iter(banned).len()
        == server.vocabulary.tokenizer.vocabulary_len()
    {
        refuse!("every token is banned by logit_bias");
    }
    all.shrink_to_fit();
    Ok(all)
}

fn schema(fields: &mut Fields) -> Result<Option<Value>> {
    let format = fields.take::<Fields>("response_format")?.filter(|format| !format.is_empty());
    either_schema(format.map(response_schema).transpose()?.flatten(), fields.value("json_schema"))
}

fn response_schema(mut format: Fields) -> Result<Option<Value>> {
    match format.text("type")?.as_deref() {
        None => refuse!("response_format needs a type: text, json_object or json_schema"),
        Some("text") => Ok(None),
        Some("json_object") => Ok(format.value("schema").or(Some(json!({"type": "object"})))),
        Some("json_schema") => match format.value("schema") {
            Some(schema) => Ok(Some(schema)),
            None => format.require::<Fields>("json_schema")?.require("schema").map(Some),
        },
        Some(other) => refuse!("nibmul does not support a response_format of type {other:?}"),
    }
}

pub fn either_schema(one: Option<Value>, other: Option<Value>) -> Result<Option<Value>> {
    if one.is_some() && other.is_some() && one != other {
        refuse!("the request has two schemas: give one of format, response_format and json_schema");
    }
    Ok(one.or(other))
}

/// A string, token ids, or a mix. A list that holds just one such prompt is the same.
fn raw_prompt(server: &Server, fields: &mut Fields) -> Result<Vec<u32>> {
    let mut parts = match fields.require("prompt")? {
        Value::Array(parts) => parts,
        text @ Value::String(_) => vec![text],
        other => refuse!("prompt must be a string or a list of tokens, not {other}"),
    };
    if let [Value::Array(only)] = &mut parts[..] {
        parts = std::mem::take(only);
    }
    if parts.len() > 1 && !parts.iter().any(Value::is_number) {
        refuse!("nibmul does not support several prompts in one request: send them in parallel");
    }
    let mut tokens = Vec::new();
    for part in parts {
        match part {
            Value::String(text) => server.vocabulary.append(&mut tokens, &text, Specials::ALL)?,
            id => tokens.push(read("prompt", id)?),
        }
    }
    Ok(tokens)
}
