//! Drafting with a model's own MTP block.

use serde_json::Value;

use crate::gguf::File;
use crate::logits::tokens;
use crate::models::{VOCABULARY, model};
use crate::mtp_blocks::{FAMILIES, WIDTH, set, with_block};
use crate::program::Fixture;

/// A predictable model goes round these letters.
const CYCLE: &[u8] = b"cdefghijklmnopq";

/// A model whose embeddings outweigh its layers, so that it recites the cycle, although every logit
/// still depends on its state. Its block guesses from the hidden state alone, and is right but for
/// the letters that are `missed`.
pub fn predictable(preset: &'static str, missed: &[u8]) -> File {
    let (mut file, block) = with_block(preset);
    // Letter `n` of the cycle lies along axis `n`.
    let is_after = |token: usize, steps: usize, axis: usize| {
        axis < CYCLE.len() && token == usize::from(CYCLE[(axis + steps) % CYCLE.len()])
    };
    set(&mut file, "token_embd", &[WIDTH, VOCABULARY], |token, axis| {
        300.0 * f32::from(is_after(token, 0, axis))
    });
    set(&mut file, "output", &[WIDTH, VOCABULARY], |token, axis| is_after(token, 1, axis).into());
    // Where a later draft takes the block's normed state, any other state would have the wrong sign.
    let sign = if matches!(preset, "qwen4exp" | "deepseek4") { 1.0 } else { -1.0 };
    set(&mut file, &format!("{block}.shared_head_norm"), &[WIDTH], |_, _| sign);
    set(&mut file, &format!("{block}.eh_proj"), &[2 * WIDTH, WIDTH], |axis, column| {
        let Some(from) = column.checked_sub(WIDTH).filter(|&from| from < CYCLE.len()) else {
            return 0.0;
        };
        let is_missed = missed.contains(&CYCLE[(from + 2) % CYCLE.len()]);
        40.0 * sign * f32::from(axis == (from + 1 + usize::from(is_missed)) % CYCLE.len())
    });
    file
}

/// The same, but its block guesses from the token alone. So a later draft needs the one before it.
fn predictable_by_token(preset: &'static str) -> File {
    let (mut file, block) = (predictable(preset, &[]), with_block(preset).1);
    set(&mut file, &format!("{block}.shared_head_norm"), &[WIDTH], |_, _| 1.0);
    set(&mut file, &format!("{block}.eh_proj"), &[2 * WIDTH, WIDTH], |axis, column| {
        40.0 * f32::from(axis == column && axis < CYCLE.len())
    });
    file
}

const RECITE: &str = "run --raw cdefg --temp 0";

fn counts(answer: &Value) -> [u64; 2] {
    ["proposed", "accepted"].map(|name| answer["drafts"][name].as_u64().unwrap())
}

#[test]
fn drafts_that_are_right_give_four_tokens_a_pass() {
    let files = FAMILIES.iter().flat_map(|&(preset, ..)| {
        [predictable(preset, &[]), predictable_by_token(preset)].map(|file| (preset, file))
    });
    for (preset, file) in files {
        let answer = Fixture::new(&file).json(&format!("{RECITE} -n 41 --draft mtp"));
        let expected =
            String::from_utf8(CYCLE.iter().copied().cycle().skip(5).take(41).collect()).unwrap();
        assert_eq!(
            (answer["text"].as_str().unwrap(), counts(&answer)),
            (&*expected, [30, 30]),
            "{preset}"
        );
    }
}

/// Each turn of the cycle has passes in which 0, 1, 2 and all 3 drafts stand.
#[cfg(feature = "serve")]
pub fn assert_drafts_change_no_logit(preset: &'static str, flags: &str, len: usize) {
    use crate::serve::client::{Reply, Server};

    let fixture = Fixture::new(&predictable(preset, b"cdfi"));
    let [proposed, accepted] =
        counts(&fixture.json(&format!("{RECITE} -n 17 --draft mtp {flags}")));
    assert!((8..=10).contains(&accepted) && proposed >= 17, "{preset}: {accepted} of {proposed}");

    let requests = ["cdefghijklmnopqcdefghijklmnopqc", "g", "cdefghijklmnopqcdefghijk"]
        .map(|prompt| serde_json::json!({"prompt": prompt, "n_predict": len, "temperature": 0, "n_probs": 3}));
    let odds = |answer: Value| answer["completion_probabilities"].as_array().unwrap().clone();
    let plain = Server::start(&fixture, &format!("--draft none {flags}"));
    let expected = requests.each_ref().map(|body| odds(plain.post("/completion", body)));
    let server = Server::start(&fixture, &format!("--draft mtp --parallel 3 -b 14 {flags}"));
    let sent =
        requests.each_ref().map(|body| server.send("POST /completion", "", &body.to_string()));
    assert!(
        sent.map(|stream| odds(Reply::read(stream).ok().json())) == expected,
        "{preset} together"
    );
    assert!(odds(server.post("/completion", &requests[0])) == expected[0], "{preset} alone");
}

#[cfg(feature = "serve")]
#[test]
fn drafts_that_stand_or_fail_at_any_position_change_no_logit() {
    FAMILIES.iter().for_each(|family| assert_drafts_change_no_logit(family.0, "", 34));
}

#[cfg(feature = "serve")]
#[test]
#[ignore = "needs a CUDA driver"]
fn nor_do_they_on_the_gpu() {
    assert_drafts_change_no_logit("qwen35", "--device cuda --cache-type q8_0", 9);
    assert_drafts_change_no_logit("deepseek4", "--device cuda", 9);
}

#[test]
fn no_sampling_or_budget_makes_drafts_change_a_token() {
    let fixture = Fixture::new(&predictable("qwen35moe", b"cdfi"));
    let tightest = format!("--memory {}", fixture.minimum("--draft mtp --ctx 60"));
    // At the tightest budget the block's head lacks these letters, so every draft fails.
    for (flags, some_stand) in [("--temp 3 --top-k 2 --min-p 0", true), (&tightest, false)] {
        let answer = |draft| {
            fixture.json(&format!(
                "run --raw cdefg --seed 3 --ctx 60 --ignore-eos --draft {draft} {flags}"
            ))
        };
        let (plain, drafted) = (answer("none"), answer("mtp"));
        assert_eq!(
            (&drafted["tokens"], &drafted["stop_reason"]),
            (&plain["tokens"], &"context".into())
        );
        assert!(plain["drafts"].is_null());
        assert_eq!(counts(&drafted).map(|count| count > 0), [true, some_stand]);
    }
}

#[test]
fn auto_drafts_if_there_is_a_block_and_room_and_stops_if_they_fail() {
    let fixture = Fixture::new(&predictable("qwen35", CYCLE));
    let [proposed, accepted] = counts(&fixture.json(&format!("{RECITE} -n 400")));
    assert!((1..100).contains(&proposed) && accepted == 0, "{proposed}");
    let minimum = fixture.minimum("");
    assert_eq!(minimum, fixture.minimum("--draft none"));
    assert!(fixture.json(&format!("{RECITE} -n 2 --memory {minimum}"))["drafts"].is_null());

    let without = Fixture::new(&model("qwen35"));
    assert!(without.json("run hi -n 2")["drafts"].is_null());
    without.refuses("run hi --draft mtp", "no MTP block");
}

#[test]
fn the_first_draft_matches_float64_at_any_batch() {
    let fixture = Fixture::new(&with_block("qwen35").0);
    crate::logits::assert_is_near_record(&fixture, "qwen35-mtp", "--draft mtp");
    let logits = |flags: &str| fixture.logits(&tokens(20), &format!("--draft mtp {flags}"));
    assert!(logits("-b 7") == logits(""));
}

#[test]
fn a_budget_far_too_small_is_refused_with_the_minimum_that_has_the_block() {
    let (fixture, line) = (Fixture::new(&with_block("qwen35").0), "run hi -n 2 -t 1 --draft mtp");
    let refusal = fixture.refuses(&format!("{line} --memory 1M"), "the minimum is");
    fixture.stdout(&format!("{line} --memory {}", refusal.trim_end().rsplit(' ').next().unwrap()));
    let mut options = nibmul::Options::default();
    (options.memory, options.mtp) = (Some(0), Some(true));
    let Err(nibmul::Error::BudgetTooSmall { minimum, .. }) =
        nibmul::Session::open(&fixture.model, &options)
    else {
        panic!("no model runs in no memory");
    };
    options.memory = Some(minimum);
    nibmul::Session::open(&fixture.model, &options).unwrap();
}
