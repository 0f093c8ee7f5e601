//! Turning prompts into tokens.

use crate::error::{Result, fail};
use crate::gguf::Metadata;
use crate::text::{ChatOptions, ChatTemplate, Message, Tokenizer};

/// A model's tokenizer and chat template.
pub struct Vocabulary {
    pub tokenizer: Tokenizer,
    template: Option<ChatTemplate>,
}

impl Vocabulary {
    pub fn new(metadata: &mut Metadata) -> Result<Self> {
        let tokenizer = Tokenizer::new(metadata)?;
        Ok(Self { template: ChatTemplate::new(metadata, &tokenizer)?, tokenizer })
    }

    /// The text as it is, after the start token if the model wants one and the text has none.
    pub fn raw_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.tokenizer.encode(text.as_bytes())?;
        if let Some(start) =
            self.tokenizer.bos_to_add().filter(|start| tokens.first() != Some(start))
        {
            tokens.insert(0, start);
        }
        Ok(tokens)
    }

    pub fn chat_prompt(&self, messages: &[Message], thinking: Option<bool>) -> Result<Vec<u32>> {
        let Some(template) = &self.template else {
            fail!(Template, "the model has no chat template: give it a raw prompt, with --raw");
        };
        self.raw_prompt(&template.render(messages, &ChatOptions { thinking })?)
    }
}
