//! Progress bars for downloads and conversions.

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::output::{note, printable};
use crate::size::Size;
use crate::transfer::Progress;

pub struct Bar(ProgressBar);

impl Bar {
    pub fn new() -> Self {
        let template = "{msg} [{wide_bar}] {bytes}/{total_bytes}, {eta} left";
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        Self(ProgressBar::hidden().with_style(style.progress_chars("=> ")))
    }
}

impl Progress for Bar {
    fn start(&self, label: &str, total_bytes: u64) {
        self.0.reset();
        self.0.set_length(total_bytes);
        self.0.set_message(printable(label));
        self.0.set_draw_target(ProgressDrawTarget::stderr());
        // A log has no use for a bar, but should say what is taking the time.
        if self.0.is_hidden() {
            note(&format!("{label} ({})", Size(total_bytes)));
        }
    }

    fn advance(&self, bytes: u64) {
        self.0.inc(bytes);
    }

    fn finish(&self) {
        self.0.finish_and_clear();
    }

    fn note(&self, text: &str) {
        self.0.suspend(|| note(text));
    }
}
