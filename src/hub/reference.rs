//! `OWNER/REPO[:QUANT]`.

use crate::error::{Result, fail};

pub struct Reference {
    pub owner: String,
    pub name: String,
    pub quant: Option<String>,
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
        let (repository, quant) = match text.split_once(':') {
            Some((repository, quant)) => (repository, Some(quant)),
            None => (text, None),
        };
        match repository.split_once('/') {
            Some((owner, name)) if is_name(owner) && is_name(name) && quant != Some("") => {
                Ok(Self { owner: owner.into(), name: name.into(), quant: quant.map(Into::into) })
            }
            _ => fail!(
                InvalidInput,
                "{text:?} does not name a repository: write hf:OWNER/REPO or hf:OWNER/REPO:QUANT"
            ),
        }
    }

    pub fn with_quant(&self, quant: &str) -> Self {
        Self { owner: self.owner.clone(), name: self.name.clone(), quant: Some(quant.into()) }
    }

    pub fn repository(&self) -> String {
        format!("{}/{}", self.owner, self.name)
    }
}

/// The hub's own rule. It also makes the name safe in a URL and in a path.
fn is_name(text: &str) -> bool {
    (1..=96).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !text.starts_with(['-', '.'])
        && !text.contains("--")
        && !text.contains("..")
}
