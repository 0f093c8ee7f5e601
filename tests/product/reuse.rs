//! Every family reuses a prompt, also from behind the edge of a sliding window, with the same bits.

use std::ops::ControlFlow;

use nibmul::{Options, Session};

use crate::logits::tokens;
use crate::models::{END, model};
use crate::program::Fixture;

pub fn assert_reuse_past_the_window(preset: &'static str, device: &str) {
    let fixture = Fixture::new(&model(preset));
    let mut options = Options::default();
    (options.batch, options.device) = (Some(8), Some(device.into()));
    let open = || Session::open(&fixture.model, &options).unwrap();
    let answer = |session: &mut Session, prompt: &[u32], len| {
        let mut request = session.request();
        (request.max_tokens, request.ignore_eos, request.sampling.seed) =
            (Some(len), true, Some(1));
        session.generate(prompt, &request, |_| ControlFlow::Continue(())).unwrap()
    };
    // The first answer overwrites all of a ring, and the second turn drops it, as it would reasoning.
    let turn = [&tokens(21)[..], &[END]].concat();
    let [first, second] = [[7, 8], [9, 10]].map(|rest| [&turn[..], &rest].concat());
    let mut session = open();
    answer(&mut session, &first, 270);
    let again = answer(&mut session, &second, 12);
    assert_eq!(again.reused_tokens, turn.len(), "{preset}");
    assert_eq!(again.tokens, answer(&mut open(), &second, 12).tokens, "{preset}");
}

#[test]
fn a_turn_is_reused_after_a_long_answer() {
    for preset in ["gpt-oss", "gemma4-e", "qwen4exp", "deepseek2", "deepseek4", "glm5-next"] {
        assert_reuse_past_the_window(preset, "cpu");
    }
}

#[cfg(feature = "cuda")]
mod gpu {
    #[test]
    #[ignore = "needs a CUDA driver"]
    fn a_turn_is_reused_after_a_long_answer() {
        super::assert_reuse_past_the_window("gpt-oss", "cuda");
    }
}
