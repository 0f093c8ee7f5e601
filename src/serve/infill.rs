//! The prompt for filling in the middle (FIM) of a file, as llama-server lays it out.

use super::Server;
use super::ask::Ask;
use super::failure::{Result, refuse};
use crate::text::Specials;

#[derive(Default)]
pub struct Gap {
    pub prefix: String,
    pub suffix: String,
    /// Other files of the project.
    pub extra: Vec<Chunk>,
}

#[derive(serde::Deserialize)]
pub struct Chunk {
    text: String,
    filename: Option<String>,
}

impl Gap {
    /// What does not fit is left out: the other files first, and then the text furthest from the gap.
    pub fn tokens(self, server: &Server, ask: &Ask) -> Result<Vec<u32>> {
        let vocabulary = &server.vocabulary;
        let Some(fim) = vocabulary.tokenizer.fim() else {
            refuse!("this model cannot fill in the middle of a text: it has no FIM tokens");
        };
        let mut extra = Vec::new();
        if let Some(repository) = fim.repository {
            extra.push(repository);
            extra.extend(vocabulary.encode("myproject\n", Specials::None)?);
        }
        let current = fim.file.map(|_| Chunk { text: String::new(), filename: None });
        for Chunk { text, filename } in self.extra.into_iter().chain(current) {
            extra.extend(fim.file);
            let heading = match fim.file {
                Some(_) => filename.unwrap_or("filename".into()) + "\n",
                None => "\n\n--- snippet ---\n\n".into(),
            };
            extra.extend(vocabulary.encode_typed(heading + &text)?);
        }
        let prefix = vocabulary.encode_typed(self.prefix)?;
        let suffix = vocabulary.encode_typed(self.suffix)?;

        // The three markers and the start token take room too.
        let context = ask.context(server);
        let answer = ask.job.request.max_tokens.unwrap_or(usize::MAX).min(context / 4);
        let room = (context - answer).saturating_sub(4);
        let suffix_len = suffix.len().min(room - prefix.len().min(room * 3 / 4));
        let prefix_len = prefix.len().min(room - suffix_len);
        let extra_len = extra.len().min(room - suffix_len - prefix_len);
        let mut tokens = [
            &extra[extra.len() - extra_len..],
            &[fim.prefix],
            &prefix[prefix.len() - prefix_len..],
            &[fim.suffix],
            &suffix[..suffix_len],
            &[fim.middle],
        ]
        .concat();
        vocabulary.add_start(&mut tokens);
        Ok(tokens)
    }
}
