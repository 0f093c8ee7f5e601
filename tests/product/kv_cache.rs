//! The 8-bit KV cache, and attention that threads share by position.

use nibmul_kernels::Kernels;

use crate::gguf::int;
use crate::logits::{NPY_HEADER, tokens};
use crate::models::model;
use crate::program::{Fixture, floats};

const Q8: &str = "--cache-type q8_0";

/// These have a ring, sinks, sparse attention, and heads whose last block is half as long.
#[test]
fn an_8_bit_cache_is_close_and_no_setting_changes_its_bits() {
    for preset in ["gpt-oss", "qwen4exp", "gemma4-e"] {
        let (fixture, tokens) = (Fixture::new(&model(preset)), tokens(280));
        let expected = fixture.logits(&tokens, Q8);
        let mut settings =
            vec![format!("-t 3 --memory {}", fixture.minimum(&format!("-t 3 {Q8}")))];
        settings.extend(Kernels::supported().map(|it| format!("-b 33 --kernels {}", it.name())));
        for flags in settings {
            assert!(
                fixture.logits(&tokens, &format!("{Q8} {flags}")) == expected,
                "{preset} {flags}"
            );
        }
        let [coarse, fine] =
            [expected, fixture.logits(&tokens, "")].map(|it| floats(&it[NPY_HEADER..]));
        let error =
            coarse.iter().zip(&fine).map(|(a, b)| (a - b).abs()).sum::<f32>() / fine.len() as f32;
        assert!((1e-5..0.05).contains(&error), "{preset}: {error}");
    }
}

#[test]
fn it_takes_17_32nds_of_the_memory_under_either_name() {
    let fixture = Fixture::new(&model("llama"));
    let bytes = |flags: &str| {
        fixture.json(&format!("inspect {flags}"))["plan"]["kv_cache"].as_u64().unwrap()
    };
    assert_eq!([Q8, "-ctk q8_0", "-ctk q8_0 -ctv q8_0"].map(bytes), [bytes("") * 17 / 32; 3]);
    fixture.refuses("inspect -ctk q8_0 -ctv f16", "must agree");
}

#[test]
fn threads_that_share_out_the_positions_change_no_bit() {
    // This window is long enough to be split, and its ring wraps.
    let mut ring = model("gpt-oss");
    ring.set("gpt-oss.attention.sliding_window", int(520));
    for (file, flags, len) in
        [(ring, Q8, 800), (model("qwen35"), "", 530), (model("deepseek2"), "", 530)]
    {
        let (fixture, tokens) = (Fixture::new(&file), tokens(len));
        // A long context has room for the pieces of several tokens.
        let logits = |more: &str| fixture.logits(&tokens, &format!("--ctx 4096 {flags} {more}"));
        let expected = logits("-t 1");
        assert!(
            logits("-t 3 -b 1") == expected && logits("-t 3 -b 3") == expected,
            "{len} {flags}"
        );
    }
    // Some passes with drafts straddle the edge of a piece.
    let fixture = Fixture::new(&crate::drafts::predictable("qwen35", b"cdfi"));
    let text = |flags: &str| {
        fixture.json(&format!("run --raw c --temp 2 --seed 1 --top-k 2 --min-p 0 --ctx 790 {flags}"))["tokens"].clone()
    };
    assert_eq!(text("-t 3 --draft mtp"), text("-t 1 --draft none"));
}

#[test]
fn the_minimum_has_no_room_for_sharing_out_the_positions() {
    let fixture = Fixture::new(&model("qwen35"));
    let minimum =
        |threads: usize, context: usize| fixture.minimum(&format!("-t {threads} --ctx {context}"));
    assert_eq!(minimum(9, 65_536) - minimum(1, 65_536), minimum(9, 256) - minimum(1, 256));
}
