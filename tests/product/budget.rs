//! The budget holds, and one that cannot is refused.

use crate::gguf::text;
use crate::models::{model, with_experts, with_hidden};
use crate::program::Fixture;

const MIB: u64 = 1 << 20;

#[test]
fn a_refusal_names_a_minimum_that_works() {
    let fixture = Fixture::new(&model("granitemoe-quantized"));
    let message = fixture.refuses("run hi --memory 8M", "the minimum is --memory ");
    let named = message.trim_end().rsplit(' ').next().unwrap();
    assert_eq!(
        fixture.json(&format!("run hi -n 3 --ignore-eos --memory {named}"))["stop_reason"],
        "length"
    );
    fixture.refuses(&format!("run hi --memory {}", fixture.minimum("") - 1), "too small");
    let from_environment = fixture.command("run hi").env("NIBMUL_MEMORY", "8mb").output().unwrap();
    assert_eq!(String::from_utf8(from_environment.stderr).unwrap(), message);
}

#[test]
fn the_process_stays_within_the_budget_and_more_memory_reads_less() {
    let fixture = Fixture::new(&with_experts("granitemoe-quantized", 96));
    let (minimum, line) = (
        fixture.minimum(""),
        "run hi -b 1 -n 100 --seed 1 --temp 9 --top-k 0 --min-p 0 --ignore-eos",
    );
    assert!(fixture.model.metadata().unwrap().len() > minimum);
    let (resident, mut read) = (fixture.json(line), Vec::new());
    for budget in [minimum, minimum + 3 * MIB, minimum + 24 * MIB] {
        let paged = fixture.json(&format!("{line} --memory {budget}"));
        assert_eq!(
            (&paged["tokens"], paged["budget_bytes"].as_u64()),
            (&resident["tokens"], Some(budget))
        );
        if cfg!(unix) {
            assert!(paged["peak_rss_bytes"].as_u64().unwrap() <= budget, "{paged}");
        }
        let count = |run: &serde_json::Value, field: &str| run["experts"][field].as_u64().unwrap();
        assert_eq!(count(&paged, "hits") + count(&paged, "misses"), count(&resident, "hits"));
        read.push(count(&paged, "bytes_read"));
    }
    assert!(read[0] > read[1] && read[1] > read[2], "{read:?}");
}

#[test]
fn a_matrix_that_is_partly_streamed_gives_the_same_bits() {
    // Gate and up are four chunks each and a ragged fifth.
    let (fixture, tokens) = (Fixture::new(&with_hidden("llama", 17_000)), [5, 200, 31]);
    let (expected, minimum) = (fixture.logits(&tokens, ""), fixture.minimum("--ctx 16 -b 3"));
    for (extra, batch) in [(8, 1), (17, 3), (24, 1), (30, 3)] {
        let flags = format!("--ctx 16 -b {batch} --memory {}", minimum + extra * MIB);
        let plan = fixture.json(&format!("inspect {flags}"));
        assert!(plan["plan"]["resident_weights"].as_u64() > Some(2 * MIB), "{plan}");
        assert!(plan["worst_token_disk_bytes"].as_u64() > Some(2 * MIB), "{plan}");
        assert!(fixture.logits(&tokens, &flags) == expected, "{flags}");
    }
}

#[test]
fn a_context_that_is_not_yet_used_holds_experts() {
    let fixture = Fixture::new(&with_experts("granitemoe-quantized", 32));
    let [short, long] = ["--ctx 256", "--ctx 65536"].map(|context| {
        let budget = fixture.minimum(context);
        fixture.json(&format!("run hi -n 60 --temp 0 --ignore-eos {context} --memory {budget}"))
    });
    assert_eq!(short["tokens"], long["tokens"]);
    let misses = |run: &serde_json::Value| run["experts"]["misses"].as_u64().unwrap();
    assert!(3 * misses(&long) < misses(&short), "{short} {long}");
}

#[test]
fn a_plan_fills_its_budget_and_never_exceeds_it() {
    for preset in ["granitemoe-quantized", "llama-quantized"] {
        let fixture = Fixture::new(&model(preset));
        let minimum = fixture.minimum("");
        for budget in (0..24).map(|step| minimum + step * step * 9_001) {
            let report = fixture.json(&format!("inspect --memory {budget}"));
            let total: u64 = report["plan"]
                .as_object()
                .unwrap()
                .values()
                .map(|bytes| bytes.as_u64().unwrap())
                .sum();
            let pages = report["worst_token_disk_bytes"] != 0;
            assert!(total <= budget && (!pages || budget - total < MIB / 2), "{report}");
        }
    }
}

#[test]
fn a_greedy_template_or_a_long_word_is_refused_within_the_budget() {
    let mut file = model("llama");
    file.set("tokenizer.chat_template", text("{% set a = [1] * 100000 %}hi"));
    let fixture = Fixture::new(&file);
    let budget = format!("--memory {}", fixture.minimum(""));
    fixture.stdout("run hi -n 1");
    fixture.refuses(&format!("run hi {budget}"), "template");
    std::fs::write(fixture.path("word"), "x".repeat(500_000)).unwrap();
    let message =
        fixture.refuses(&format!("perplexity word --chunks 1 {budget}"), "too small to tokenize");
    fixture.stdout(&format!(
        "perplexity word --chunks 1 --memory {}",
        message.split_whitespace().last().unwrap()
    ));
}
