//! The public API.

use std::ops::ControlFlow;

use nibmul::{Error, Message, Options, Session, StopReason};

use crate::models::model;
use crate::program::Fixture;

#[test]
fn a_session_streams_repeats_and_survives_errors() {
    let (fixture, mut options) = (Fixture::new(&model("qwen35moe")), Options::default());
    options.memory = Some(1 << 20);
    let Err(Error::BudgetTooSmall { minimum, .. }) = Session::open(&fixture.model, &options) else {
        panic!()
    };
    options.memory = Some(minimum);
    let mut session = Session::open(&fixture.model, &options).unwrap();
    let prompt = session.chat_prompt(&[Message::user("hi")]).unwrap();
    let mut request = session.request();
    (request.max_tokens, request.ignore_eos, request.sampling.seed) = (Some(20), true, Some(1));

    let mut streamed = String::new();
    let collect = |text: &str| {
        streamed += text;
        ControlFlow::Continue(())
    };
    let first = session.generate(&prompt, &request, collect).unwrap();
    assert_eq!((&first.text, first.tokens.len()), (&streamed, 20));
    let broken_off = session.generate(&prompt, &request, |_| ControlFlow::Break(())).unwrap();
    assert!(
        broken_off.stop_reason == StopReason::Stop && first.tokens.starts_with(&broken_off.tokens)
    );
    let carry_on = |_: &str| ControlFlow::Continue(());
    assert!(matches!(
        session.generate(&[0; 513], &request, carry_on),
        Err(Error::ContextExceeded { .. })
    ));

    let whole = std::fs::read(&fixture.model).unwrap();
    std::fs::write(&fixture.model, &whole[..whole.len() / 2]).unwrap();
    assert!(
        session
            .generate(&prompt, &request, carry_on)
            .unwrap_err()
            .to_string()
            .contains("truncated while in use")
    );
    std::fs::write(&fixture.model, whole).unwrap();
    let again = session.generate(&prompt, &request, carry_on).unwrap();
    assert_eq!(again.tokens, first.tokens);
}

#[test]
fn a_session_reuses_what_a_prompt_shares_with_the_last() {
    for (preset, branched) in [("llama", 5), ("qwen35", 0)] {
        let fixture = Fixture::new(&model(preset));
        let open = || Session::open(&fixture.model, &Options::default()).unwrap();
        let mut session = open();
        let mut request = session.request();
        (request.max_tokens, request.ignore_eos, request.sampling.seed) = (Some(9), true, Some(1));
        for (text, reused) in [("hello there", 0), ("hello there", 10), ("hello!", branched)] {
            let prompt = session.raw_prompt(text).unwrap();
            let [used, new] = [&mut session, &mut open()].map(|session| {
                session.generate(&prompt, &request, |_| ControlFlow::Continue(())).unwrap()
            });
            assert_eq!((used.tokens, used.reused_tokens), (new.tokens, reused), "{preset}");
        }
    }
}
