//! Showing the parts of an answer as they come.

use std::io::{self, IsTerminal};

use super::output::{print, print_answer};
use crate::error::Result;
use crate::text::Parts;

/// Only a terminal gets the reasoning, dimmed.
#[derive(Default)]
pub struct Screen {
    pub content: String,
    has_reasoned: bool,
}

impl Screen {
    pub fn show(&mut self, parse: impl FnOnce(&mut Parts)) -> Result<()> {
        let mut parts = Parts::default();
        parse(&mut parts);
        self.content += &parts.content;
        if !io::stdout().is_terminal() {
            return print(parts.content);
        }
        if !parts.reasoning.is_empty() {
            self.has_reasoned = true;
            let plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
            let (dim, normal) = if plain { ("", "") } else { ("\x1b[2m", "\x1b[0m") };
            print(dim)?;
            print_answer(&parts.reasoning)?;
            print(normal)?;
        }
        if !parts.content.is_empty() && std::mem::take(&mut self.has_reasoned) {
            print("\n\n")?;
        }
        print_answer(&parts.content)
    }
}
