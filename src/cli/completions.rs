//! `completions`: a script that teaches a shell the commands and their flags.

use clap::{Args, Command};
use clap_complete::Shell;

use super::output::print;
use crate::error::Result;

#[derive(Args)]
pub struct Completions {
    /// The shell that will read it
    shell: Shell,
}

impl Completions {
    pub fn execute(self, program: &Command) -> Result<()> {
        // The generators would offer the hidden commands, and panic on a closed pipe.
        let shown = program.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
        let mut shown =
            Command::new("nibmul").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut shown, "nibmul", &mut script);
        print(script)
    }
}
