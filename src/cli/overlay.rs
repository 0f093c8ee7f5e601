//! What is laid over a GGUF's own settings: an Ollama Modelfile, and the user's chat template.

use std::path::{Path, PathBuf};

use clap::Args;

use super::input;
use super::load::Load;
use super::output::warn;
use crate::error::{Result, fail};
use crate::generate::{Job, ModelSpec, Options, Penalties, Request, Steering, Vocabulary};
use crate::gguf::Gguf;
use crate::hub::{self, Modelfile};
use crate::text::ChatTemplate;

#[derive(Args)]
pub struct TemplateFlags {
    /// A Jinja chat template, in place of the model's own
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    chat_template: Option<String>,
    /// The same, from a file
    #[arg(long, value_name = "FILE", conflicts_with = "chat_template")]
    chat_template_file: Option<PathBuf>,
}

impl TemplateFlags {
    fn read(&self, memory: Option<u64>) -> Result<Option<String>> {
        let (name, source) = match (&self.chat_template, &self.chat_template_file) {
            (Some(source), _) => ("--chat-template".into(), source.clone()),
            (_, Some(path)) => (path.display().to_string(), input::read_text(Some(path), memory)?),
            _ => return Ok(None),
        };
        // Both of these would render without an error, as a prompt that makes no sense.
        if !source.contains("{{") && !source.contains("{%") {
            fail!(
                Template,
                "{name} is not a Jinja template: give the template's own text, as nibmul has none \
                 built in under a name such as chatml"
            );
        }
        if serde_json::from_str::<serde::de::IgnoredAny>(&source).is_ok() {
            fail!(Template, "{name} is JSON: save the text of its chat_template as a file");
        }
        Ok(Some(source))
    }
}

pub struct Overlay {
    pub modelfile: Modelfile,
    template: Option<String>,
}

impl Overlay {
    /// Also gives `options` the Modelfile's context, if they have none.
    pub fn new(load: &Load, flags: &TemplateFlags, options: &mut Options) -> Result<Self> {
        let (template, modelfile) =
            (flags.read(options.memory)?, hub::modelfile(&load.name.model)?);
        options.context = options.context.or(modelfile.parameters.context());
        Ok(Self { modelfile, template })
    }

    /// The header at `path`, with the user's template in it.
    pub fn header(&self, path: &Path) -> Result<Gguf> {
        let mut gguf = Gguf::open(path)?;
        if let Some(template) = &self.template {
            gguf.metadata.set(ChatTemplate::KEY, template.as_str());
            gguf.metadata.remove(ChatTemplate::TOOL_USE_KEY);
        }
        Ok(gguf)
    }

    /// Refuses a model that could not hold a conversation.
    pub fn require_template(&self, spec: &ModelSpec) -> Result<()> {
        if self.template.is_some() { Ok(()) } else { spec.vocabulary.template().map(drop) }
    }

    /// Says what the Modelfile has that is not applied. A raw prompt would use no template anyway.
    pub fn warn(&self, spec: &ModelSpec, is_raw: bool) {
        let modelfile = &self.modelfile;
        modelfile.parameters.warning().inspect(|text| warn(text));
        if is_raw || self.template.is_some() {
            return;
        }
        let needs_template = modelfile.has_template || !modelfile.opening(None).is_empty();
        if needs_template && spec.vocabulary.template().is_err() {
            warn(
                "the GGUF has no chat template, so the Modelfile's TEMPLATE, SYSTEM and MESSAGE \
                 lines are not applied: give one with --chat-template-file",
            );
        } else if modelfile.has_template {
            warn(
                "the Modelfile's Go TEMPLATE is not applied, and the GGUF's own chat template is \
                 used: --chat-template-file gives another",
            );
        }
    }

    /// The Modelfile's defaults for all that `request` leaves open.
    pub fn job(&self, mut request: Request, penalties: Penalties, vocabulary: &Vocabulary) -> Job {
        let parameters = &self.modelfile.parameters;
        request.max_tokens = request.max_tokens.or(parameters.max_tokens());
        if request.stop.is_empty() {
            request.stop = parameters.stop();
        }
        Job {
            // Most stop strings of Modelfiles are control tokens, which are otherwise not text.
            spelled: request.stop.iter().filter_map(|stop| vocabulary.tokenizer.id(stop)).collect(),
            steering: Steering { penalties, ..Steering::default() },
            request,
            ..Job::default()
        }
    }
}
