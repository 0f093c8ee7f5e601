//! The public API.

use std::ops::ControlFlow;

use nibmul::kernels::Format;
use nibmul::{Error, GgufFile, Message, Options, Session, StopReason};

use crate::logits::{NPY_HEADER, split, tokens};
use crate::models::{VOCABULARY, model};
use crate::program::{Fixture, floats};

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

#[test]
fn a_session_s_logits_are_the_command_s_whatever_ran_before() {
    for preset in ["qwen35moe", "gemma3"] {
        let (fixture, tokens, mut options) =
            (Fixture::new(&model(preset)), tokens(30), Options::default());
        let expected = floats(&fixture.logits(&tokens, "")[NPY_HEADER..]);
        options.batch = Some(4);
        let mut session = Session::open(&fixture.model, &options).unwrap();
        let mut request = session.request();
        request.max_tokens = Some(3);
        // These go on from the last call, go back a little, and go back beyond the window.
        for (first, len) in [(0, 9), (9, 10), (10, 11), (17, 30), (28, 29), (3, 6), (5, 6)] {
            let mut actual = Vec::<f32>::new();
            session.logits(&tokens[..len], first, |row| actual.extend(row)).unwrap();
            assert!(
                actual == expected[first * VOCABULARY..len * VOCABULARY],
                "{preset} from {first}"
            );
            if len % 2 == 0 {
                session.generate(&tokens[..len], &request, |_| ControlFlow::Continue(())).unwrap();
            }
        }
        for (tokens, first) in [(&[][..], 0), (&[1, 2], 2), (&[VOCABULARY as u32], 0)] {
            assert!(matches!(session.logits(tokens, first, |_| ()), Err(Error::InvalidInput(_))));
        }
    }
}

#[test]
fn tensors_are_read_as_the_shards_hold_them() {
    let mut whole = model("granitemoe-quantized");
    whole.tensors.get_mut("output_norm.weight").unwrap().kind = 26;
    let fixture = Fixture::new(&whole);
    split(&whole).iter().for_each(|(name, shard)| shard.write(&fixture.path(name)));
    let file = GgufFile::open(fixture.path("m-00001-of-00003.gguf")).unwrap();
    assert_eq!(file.tensors().len(), whole.tensors.len());
    for tensor in file.tensors().iter().filter(|tensor| tensor.name != "output_norm.weight") {
        let written = &whole.tensors[&tensor.name];
        assert!(tensor.shape.iter().map(|&size| size as usize).eq(written.shape.iter().copied()));
        assert_eq!(tensor.format.map(Format::gguf_type), Some(written.kind));
        assert!(file.read(&tensor.name).unwrap() == written.data, "{}", tensor.name);
    }
    assert!(file.read("output_norm.weight").unwrap_err().to_string().contains("I32"));
    assert!(file.read("absent").unwrap_err().to_string().contains("no tensor"));
}

#[test]
fn messages_name_options_and_no_flags() {
    let mut file = model("llama");
    file.keys.remove("tokenizer.chat_template");
    let fixture = Fixture::new(&file);
    let open = |change: &dyn Fn(&mut Options)| {
        let mut options = Options::default();
        change(&mut options);
        Session::open(&fixture.model, &options)
    };
    let mut session = open(&|options| options.context = Some(600)).unwrap();
    let on_tiny_gpu = |options: &mut Options| {
        (options.device, options.gpu_memory) = (Some("cuda".into()), Some(1));
    };
    for (message, name) in [
        (open(&|options| options.memory = Some(1)).unwrap_err().to_string(), "Options::memory"),
        (open(&on_tiny_gpu).unwrap_err().to_string(), "Options::"),
        (session.logits(&[1; 601], 0, |_| ()).unwrap_err().to_string(), "Options::context"),
        (session.chat_prompt(&[]).unwrap_err().to_string(), "Session::raw_prompt"),
        (session.warnings()[0].clone(), "Options::context"),
    ] {
        assert!(message.contains(name) && !message.contains("--"), "{message}");
    }
}
