//! The command on a GPU. Tests that need a driver are ignored; `checks/cuda` runs them on the
//! emulator, and `cuda/verify` on real hardware. Those named `slow_` are left to `checks/cuda --full`.

use std::collections::BTreeSet;

use nibmul_kernels::{Encoding, Format};
use serde_json::Value;

use crate::gguf::{File, int};
use crate::logits::{NPY_HEADER, assert_matches_float64, merged, tokens, with_scales};
use crate::models::{PRESETS, Random, model, with_hidden};
use crate::program::{Fixture, floats};

pub const CUDA: &str = "--device cuda";

/// These have the most operations between them.
const MAIN_PRESETS: [&str; 7] = [
    "gpt-oss",
    "gemma4-e",
    "qwen4exp",
    "deepseek4",
    "glm5-next",
    "nemotron_h_moe",
    "llama-quantized",
];
const Q8: &str = "--cache-type q8_0";
const KERNELS: &str = "NIBMUL_CUDA_KERNELS";

pub fn total(plan: &Value) -> u64 {
    plan.as_object().unwrap().values().map(|bytes| bytes.as_u64().unwrap()).sum()
}

pub fn least_gpu_memory(fixture: &Fixture, flags: &str) -> u64 {
    let plan = fixture.json(&format!("inspect {CUDA} --gpu-memory 1G {flags}"));
    plan["gpu"]["minimum_memory_bytes"].as_u64().unwrap()
}

#[test]
fn a_plan_needs_no_gpu_and_stays_within_both_budgets() {
    let fixture = Fixture::new(&model("granitemoe"));
    let least = least_gpu_memory(&fixture, "");
    let host_minimum = |gpu: u64| fixture.minimum(&format!("{CUDA} --gpu-memory {gpu}"));
    for (extra, paged) in [(0, true), (500_000, true), (50_000_000, false)] {
        let host = host_minimum(least + extra);
        let plan =
            fixture.json(&format!("inspect {CUDA} --gpu-memory {} --memory {host}", least + extra));
        assert!(total(&plan["gpu"]["plan"]) <= least + extra && total(&plan["plan"]) <= host);
        assert_eq!(
            (plan["experts_in_memory"] != plan["experts"], &plan["device"]),
            (paged, &"cuda:0".into())
        );
    }
    let text = fixture.stdout(&format!("inspect {CUDA} --gpu-memory 1G"));
    let pair = text.split_once("With ").unwrap().1.replace(", the GPU's is", "").replace('.', "");
    assert_eq!(fixture.json(&format!("inspect {CUDA} {pair}"))["runs"], true);
    fixture.refuses(
        &format!("run hi {CUDA} --gpu-memory {}", least - 1),
        &format!("needs {least} bytes"),
    );
    fixture.refuses(&format!("run hi {CUDA} --memory {}", host_minimum(1 << 30) - 1), "on the GPU");
}

#[test]
fn an_8_bit_cache_takes_17_32nds_of_the_gpu_s_memory_unless_it_is_latent() {
    for (preset, share) in [("llama", 17), ("deepseek2", 32)] {
        let fixture = Fixture::new(&model(preset));
        let bytes = |flags: &str| {
            let plan = fixture.json(&format!("inspect {CUDA} --gpu-memory 1G {flags}"));
            plan["gpu"]["plan"]["kv_cache"].as_u64().unwrap()
        };
        assert_eq!(bytes(Q8), bytes("") * share / 32, "{preset}");
    }
}

#[test]
fn auto_takes_the_cpu_when_a_gpu_cannot_work_and_says_why() {
    let fixture = Fixture::new(&model("llama"));
    for (flags, why) in
        [("--gpu-memory 1M", "needs"), ("--gpu-memory 1G --memory 64M", "too small")]
    {
        let output = fixture.pipe(&format!("run hi -n 1 --json --device auto {flags}"), b"");
        let (result, notes) = (
            serde_json::from_slice::<Value>(&output.stdout).unwrap(),
            String::from_utf8(output.stderr).unwrap(),
        );
        assert!(
            result["device"] == "cpu" && notes.contains("using the CPU") && notes.contains(why),
            "{notes}"
        );
    }
}

/// The cause is the lack of a driver or, with one, of so many GPUs.
fn assert_a_missing_gpu_stops_all_but_a_plan(cause: &str) {
    let fixture = Fixture::new(&model("llama"));
    fixture.refuses("run hi --device cuda:99", cause);
    fixture.refuses("run hi --device cuda:99 --gpu-memory 1G", cause);
    assert_eq!(fixture.json("inspect --device cuda:99 --gpu-memory 1G")["device"], "cuda:99");
}

#[test]
fn a_missing_gpu_is_an_error() {
    assert_a_missing_gpu_stops_all_but_a_plan("cannot use CUDA, because");
}

#[test]
fn a_shape_that_the_gpu_lacks_is_refused() {
    let mut file = crate::models::with_experts("qwen3moe", 40);
    file.set("qwen3moe.expert_used_count", int(33));
    Fixture::new(&file).refuses(&format!("run hi {CUDA}"), "at most 32");
}

#[test]
#[ignore = "needs a CUDA driver"]
fn merged_and_scaled_tensors_give_the_same_bits() {
    let expected = Fixture::new(&model("qwen35moe")).logits(&tokens(5), CUDA);
    let fixture = Fixture::new(&with_scales(merged(model("qwen35moe"))));
    let paged = format!("{CUDA} --gpu-memory {}", least_gpu_memory(&fixture, ""));
    for flags in [CUDA, &paged] {
        assert!(fixture.logits(&tokens(5), flags) == expected, "{flags}");
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn the_main_architectures_match_float64() {
    MAIN_PRESETS.iter().for_each(|preset| assert_matches_float64(preset, CUDA));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn slow_the_other_architectures_match_float64() {
    let others = PRESETS.iter().filter(|preset| !MAIN_PRESETS.contains(preset));
    others.for_each(|preset| assert_matches_float64(preset, CUDA));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn slow_no_batch_or_budget_changes_a_bit() {
    for preset in [
        "smallthinker-window",
        "qwen35moe",
        "qwen4exp",
        "gpt-oss",
        "gemma4",
        "gemma4-e",
        "deepseek2",
        "deepseek4",
        "glm5-next",
        "nemotron_h_moe",
        "llama-quantized",
        "granitemoe-quantized",
    ] {
        let (fixture, tokens) = (Fixture::new(&model(preset)), tokens(17));
        let expected = fixture.logits(&tokens, CUDA);
        let (least, host) = (least_gpu_memory(&fixture, ""), fixture.minimum(CUDA));
        for flags in [
            String::new(),
            "-b 3".into(),
            format!("--memory {host}"),
            format!("--gpu-memory {least}"),
            format!("--gpu-memory {} -b 7", least + 400_000),
        ] {
            let actual = fixture.logits(&tokens, &format!("{CUDA} {flags}"));
            assert!(actual == expected, "{preset} differs with {flags}");
        }
    }
}

fn root_mean_square(values: impl ExactSizeIterator<Item = f32>) -> f32 {
    let len = values.len() as f32;
    (values.map(|value| value * value).sum::<f32>() / len).sqrt()
}

/// How far apart two files of logits are, as a share of the second's size.
fn difference(actual: &[u8], expected: &[u8]) -> f32 {
    let [actual, expected] = [actual, expected].map(|file| floats(&file[NPY_HEADER..]));
    let error = root_mean_square(actual.iter().zip(&expected).map(|(a, e)| a - e));
    error / root_mean_square(expected.into_iter())
}

/// A model with experts, whose matrices and embeddings all have `format`.
fn model_in(format: Format) -> File {
    let mut random = Random::new(&format.to_string());
    // Of random blocks, those with weights of a usual size are kept. That needs no format's details.
    let usual = std::iter::repeat_with(|| {
        let block: Vec<_> = (0..format.block_bytes()).map(|_| random.bits() as u8).collect();
        let mut weights = vec![0.0; format.block_len()];
        format.dequantize(&block, &mut weights);
        (0.02..0.06).contains(&root_mean_square(weights.into_iter())).then_some(block)
    });
    let blocks: Vec<_> = usual.flatten().take(64).collect();
    // Where the format allows it, the experts have rows that the GPU must pad.
    let mut file =
        with_hidden("granitemoe-quantized", 192usize.next_multiple_of(format.block_len()));
    for tensor in file.tensors.values_mut().filter(|tensor| tensor.kind != 0) {
        let count = tensor.shape.iter().product::<usize>() / format.block_len();
        let chosen: Vec<_> = (0..count).map(|_| &blocks[random.bits() as usize % 64][..]).collect();
        (tensor.kind, tensor.data) = (format.gguf_type(), chosen.concat());
    }
    file
}

#[test]
#[ignore = "needs a CUDA driver"]
fn slow_a_model_in_any_format_follows_the_cpu_and_paging_changes_no_bit() {
    for &format in Format::ALL.iter().filter(|format| format.encoding() != Encoding::F32) {
        let (fixture, tokens) = (Fixture::new(&model_in(format)), tokens(7));
        // The experts of five tokens take the tensor cores, and those of the last two `dp4a`.
        let resident = fixture.logits(&tokens, &format!("{CUDA} -b 5"));
        let paged = format!("{CUDA} -b 7 --gpu-memory {}", least_gpu_memory(&fixture, "-b 7"));
        let plan = fixture.json(&format!("inspect {paged}"));
        assert!(plan["experts_in_memory"] != plan["experts"]);
        assert!(fixture.logits(&tokens, &paged) == resident, "{format} differs when paged");

        let share = difference(&resident, &fixture.logits(&tokens, ""));
        // The products have the CPU's bits, but norms and attention can move an activation's code.
        assert!(share < 0.05, "{format} is off by {share} of the logits' size");
    }
}

fn assert_an_8_bit_cache_follows_the_cpu_s_in_any_batch_and_budget(preset: &'static str) {
    let (fixture, tokens) = (Fixture::new(&model(preset)), tokens(12));
    let on_gpu = |flags: &str| fixture.logits(&tokens, &format!("{CUDA} {Q8} {flags}"));
    let expected = on_gpu("");
    let [to_q8, to_f16] = [Q8, ""].map(|it| difference(&expected, &fixture.logits(&tokens, it)));
    // The GPU's halves move a few codes, which matters less than rounding every number to a code.
    assert!(
        to_q8 < to_f16 && to_f16 < 0.05,
        "{preset} is off by {to_q8}, and by {to_f16} from f16"
    );
    let paged = format!("--gpu-memory {}", least_gpu_memory(&fixture, Q8));
    for flags in ["-b 5", &paged] {
        assert!(on_gpu(flags) == expected, "{preset} differs with {flags}");
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn an_8_bit_cache_follows_the_cpu_s_in_any_batch_and_budget() {
    assert_an_8_bit_cache_follows_the_cpu_s_in_any_batch_and_budget("gemma4-e");
}

#[test]
#[ignore = "needs a CUDA driver"]
fn slow_so_does_one_with_sinks_or_sparse_attention() {
    for preset in ["gpt-oss", "qwen4exp"] {
        assert_an_8_bit_cache_follows_the_cpu_s_in_any_batch_and_budget(preset);
    }
}

/// Asserts a clean failure on the GPU, by which time the plan has been printed. Returns all that was said.
fn assert_fails(fixture: &Fixture, line: &str, cause: &str) -> String {
    let output = fixture.pipe(&format!("{line} {CUDA}"), b"");
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(said.contains(cause), "{cause}: {said}");
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    said
}

fn assert_loading_fails(fixture: &Fixture, line: &str, cause: &str) {
    let said = assert_fails(fixture, line, cause);
    assert!(said.contains("error: cannot use CUDA"), "{said}");
}

/// One token, a few, and more than a few each take a kernel of their own.
const BATCHES: [(usize, &str); 3] = [(2, "-b 1"), (5, "-b 3"), (33, "")];

/// Asserts that the logits of each of the `BATCHES` start those that are `expected`.
fn assert_every_batch_gives(fixture: &Fixture, expected: &[u8], flags: &str) {
    for (len, batch) in BATCHES {
        let actual = fixture.logits(&tokens(33)[..len], &format!("{CUDA} {batch} {flags}"));
        let is_same = expected[NPY_HEADER..].starts_with(&actual[NPY_HEADER..]);
        assert!(is_same, "{:?} differs with {batch} {flags}", fixture.variables);
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn slow_other_products_and_launches_change_no_bit() {
    let mut fixture = Fixture::new(&model("granitemoe-quantized"));
    let expected = fixture.logits(&tokens(33), CUDA);
    for list in ["split-k,deep-pipeline,dp4a,short-tiles", "plain-products,plain-launches"] {
        fixture.variables = vec![(KERNELS, list.into())];
        assert_every_batch_gives(&fixture, &expected, "");
    }
    fixture.variables = vec![(KERNELS, "split-k,fastest".into())];
    assert_loading_fails(&fixture, "run hi", "names `fastest`, but the choices are");
}

#[test]
#[ignore = "needs a CUDA driver"]
fn slow_the_variants_with_bits_of_their_own_are_close_and_the_same_in_any_batch() {
    for (file, list) in [
        (model("qwen35"), "plain-attention,plain-recurrence"),
        (model("nemotron_h"), "plain-recurrence"),
        (model_in(Format::F16), "float-mma"),
    ] {
        let mut fixture = Fixture::new(&file);
        let usual = fixture.logits(&tokens(33), CUDA);
        fixture.variables = vec![(KERNELS, list.into())];
        let own = fixture.logits(&tokens(33), CUDA);
        let share = difference(&own, &usual);
        assert!(share > 0.0 && share < 0.01, "{list} is off by {share} of the logits' size");
        assert_every_batch_gives(&fixture, &own, "");
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn argmax_drafts_and_paging_keep_the_answer() {
    for preset in ["smallthinker", "qwen35moe"] {
        let fixture = Fixture::new(&model(preset));
        let run = |flags: &str| {
            fixture.json(&format!("run --raw xyzxyzxyzxy -n 12 --device auto {flags}"))
        };
        // This takes the likeliest token too, but from the logits.
        let expected = run("--temp 1 --top-k 1");
        assert!(expected["device"] == "cuda:0" && expected["experts"]["misses"] == 0);
        assert_eq!(run("--temp 0")["tokens"], expected["tokens"]);
        assert_eq!(run("--temp 0 --draft ngram")["tokens"], expected["tokens"]);
        let paged =
            run(&format!("--temp 0 --gpu-memory {}", least_gpu_memory(&fixture, "") + 600_000));
        assert_eq!(paged["tokens"], expected["tokens"]);
        // The RAM holds what the GPU does not.
        let count = |name: &str| paged["experts"][name].as_u64().unwrap();
        assert!(count("gpu_hits") < count("hits"), "{paged}");
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn damaged_weights_and_missing_gpus_are_errors() {
    for tensor in ["blk.0.attn_k.weight", "blk.1.ffn_gate_inp.weight"] {
        let mut file = model("qwen3moe");
        file.tensors.get_mut(tensor).unwrap().data[..4].copy_from_slice(&f32::NAN.to_le_bytes());
        let fixture = Fixture::new(&file);
        for flags in ["--temp 0", "--temp 1"] {
            assert_fails(
                &fixture,
                &format!("run hi -n 1 {flags}"),
                "error: the model computed NaN",
            );
        }
    }
    assert_a_missing_gpu_stops_all_but_a_plan("no GPU cuda:99");
}

#[test]
#[ignore = "needs a CUDA driver"]
fn the_receipt_describes_the_gpu() {
    let receipt = Fixture::new(&model("llama")).json(&format!("bench {CUDA} -p 6 -n 2 --runs 1"));
    let (gpu, result) = (&receipt["environment"]["gpu"], &receipt["results"][0]);
    assert!(gpu["name"].is_string() && gpu["driver"].is_string());
    assert!(result["peak_gpu_bytes"].as_u64().unwrap() > 0);
    let read = result["decode_rate"]["median"].as_f64().unwrap()
        * receipt["model"]["token_bytes"].as_f64().unwrap();
    let share = read / gpu["bytes_per_second"].as_f64().unwrap();
    assert!((result["bandwidth_share"].as_f64().unwrap() / share - 1.0).abs() < 1e-9);
}

#[cfg(feature = "serve")]
#[test]
#[ignore = "needs a CUDA driver"]
fn sequences_that_share_batches_get_their_own_answers() {
    use crate::serve::client::{Reply, Server};

    for preset in ["gemma4-e", "qwen4exp"] {
        let fixture = Fixture::new(&model(preset));
        let requests = ["a", "some more words", "the longest prompt of the three"].map(|prompt| {
            serde_json::json!({"prompt": prompt, "n_predict": 6, "temperature": 0, "ignore_eos": true, "n_probs": 2})
        });
        let odds = |answer: Value| answer["completion_probabilities"].as_array().unwrap().clone();
        let server = Server::start(&fixture, &format!("{CUDA} --parallel 3 -b 16"));
        let sent =
            requests.each_ref().map(|body| server.send("POST /completion", "", &body.to_string()));
        let together = sent.map(|stream| odds(Reply::read(stream).ok().json()));
        let server = Server::start(&fixture, &format!("{CUDA} --parallel 1"));
        assert_eq!(together, requests.map(|body| odds(server.post("/completion", &body))));
    }
}

#[cfg(feature = "serve")]
#[test]
#[ignore = "needs a CUDA driver"]
fn ollamas_clients_are_told_that_the_model_is_on_the_gpu() {
    let fixture = Fixture::new(&model("llama"));
    let server = crate::serve::client::Server::start(&fixture, CUDA);
    let running = &server.get("/api/ps")["models"][0];
    assert!(running["size_vram"].as_u64() > Some(0) && running["size_vram"] == running["size"]);
    let load = |layers: i32| {
        let body = serde_json::json!({"model": "any", "options": {"num_gpu": layers}});
        server.try_post("/api/generate", &body).status
    };
    assert_eq!([0, -1, 99].map(load), [400, 200, 200]);
}

/// What only the emulator can set up or count.
mod emulated {
    use super::*;

    const MISCOMPILE: &str = "NIBMUL_EMULATOR_MISCOMPILE";

    /// The kernels that a command launches: in the self-test, which ends by freeing its memory, and afterwards.
    fn launched(fixture: &mut Fixture, run: impl FnOnce(&Fixture)) -> [BTreeSet<String>; 2] {
        fixture.variables.push(("NIBMUL_EMULATOR_LOG", "log".into()));
        run(fixture);
        fixture.variables.pop();
        let log = std::fs::read_to_string(fixture.path("log")).unwrap();
        std::fs::remove_file(fixture.path("log")).unwrap();
        <[_; 2]>::from(log.split_once("\nfree ").unwrap()).map(|part| {
            let launches = part.lines().filter(|line| line.contains(" grid="));
            launches.map(|line| line.split(' ').nth(1).unwrap().into()).collect()
        })
    }

    /// Each edit leaves PTX that runs, and gives numbers that look as good as any.
    #[test]
    #[ignore = "needs the emulator"]
    fn a_wrong_kernel_is_refused_or_passed_over() {
        for (preset, flags, edit, trial) in [
            ("llama-quantized", "", "matvec:dp2a.hi:dp2a.lo", "products with"),
            ("llama-quantized", "", "matmul_LargeMins:0f00000000:0f3A800000", "products with"),
            ("llama", "", "attend_tall:shfl.sync.bfly:shfl.sync.idx", "attention"),
            ("llama", Q8, "attend_q8:0f42FE0000:0f43020000", "attention"),
            ("qwen35", "", "delta_net_32:sub.rn.f32:add.rn.f32", "the delta net"),
        ] {
            let mut fixture = Fixture::new(&model(preset));
            let run = &format!("run hi -n 3 --temp 0 --json {flags}");
            let on_cpu: Value = serde_json::from_str(&fixture.stdout(run)).unwrap();
            fixture.variables = vec![(MISCOMPILE, edit.into())];
            let cause = format!("failed the self-test of {trial}");
            assert_loading_fails(&fixture, run, &cause);

            let output = fixture.pipe(&format!("{run} --device auto"), b"");
            let answer: Value = serde_json::from_slice(&output.stdout).unwrap();
            let said = String::from_utf8(output.stderr).unwrap();
            assert!(said.contains("using the CPU") && said.contains(&cause), "{said}");
            assert!(answer["device"] == "cpu" && answer["tokens"] == on_cpu["tokens"], "{edit}");
        }
    }

    #[test]
    #[ignore = "needs the emulator"]
    fn slow_the_self_test_has_every_kernel_that_a_model_uses_and_misses_none_that_is_broken() {
        let mut broken = BTreeSet::new();
        let with_q8 = ["gemma4-e", "qwen4exp"].map(|preset| (preset, Q8));
        for (preset, cache) in PRESETS.iter().map(|&preset| (preset, "")).chain(with_q8) {
            let mut fixture = Fixture::new(&model(preset));
            let least = least_gpu_memory(&fixture, &format!("--ctx 48 {cache}"));
            for flags in ["-b 33".into(), format!("-b 3 --gpu-memory {least}")] {
                let prompt = "x".repeat(if flags == "-b 33" { 35 } else { 5 });
                let line =
                    format!("run --raw {prompt} -n 2 --temp 0 --ctx 48 {CUDA} {cache} {flags}");
                let [tried, used] = launched(&mut fixture, |fixture| drop(fixture.stdout(&line)));
                assert!(used.is_subset(&tried), "{preset} uses {:?}", &used - &tried);
                for kernel in used.into_iter().filter(|kernel| broken.insert(kernel.clone())) {
                    fixture.variables =
                        vec![(MISCOMPILE, format!("{kernel}:st.global:// ").into())];
                    assert_loading_fails(&fixture, &format!("run hi {cache}"), "");
                    fixture.variables.clear();
                }
            }
        }
        assert!(broken.len() > 30, "{broken:?}");
    }

    /// The emulator refuses any access that could overtake an earlier launch.
    #[test]
    #[ignore = "needs the emulator"]
    fn dependent_launches_wait_for_their_inputs() {
        let mut fixture = Fixture::new(&model("granitemoe-quantized"));
        // Batches of 3, and then of 1.
        let (tokens, flags) = (tokens(4), format!("{CUDA} -b 3"));
        let expected = fixture.logits(&tokens, &flags);
        let paged = format!("{flags} --gpu-memory {}", least_gpu_memory(&fixture, "-b 3"));
        for (list, flags) in [("dependent-launch,split-k", &flags), ("dependent-launch", &paged)] {
            fixture.variables =
                vec![(KERNELS, list.into()), ("NIBMUL_EMULATOR_CAPABILITY", "9.0".into())];
            assert!(fixture.logits(&tokens, flags) == expected, "{list}");
        }
        fixture.variables.push((MISCOMPILE, "combine:griddepcontrol.wait;:".into()));
        assert_loading_fails(&fixture, "run hi", "a read before the wait");

        fixture.variables = vec![(KERNELS, "dependent-launch".into())];
        assert_loading_fails(&fixture, "run hi", "needs compute capability 9.0");
    }

    #[test]
    #[ignore = "needs the emulator"]
    fn each_variant_takes_the_place_of_its_kernels() {
        let mut fixture = Fixture::new(&model("llama-quantized"));
        fixture.variables = vec![("NIBMUL_EMULATOR_MULTIPROCESSORS", "1".into())];
        let line = format!("run --raw {} -n 2 -b 33 {CUDA}", "x".repeat(35));
        for (list, taken, left) in [
            ("default", "matvec matmul_few matmul_Small attend attend_tall", "matvec_split"),
            (
                "split-k,deep-pipeline,dp4a,short-tiles,float-mma",
                "matvec_split pipeline_LargeMins matmul_f16",
                "matmul_few matmul_LargeMins attend_tall",
            ),
            (
                "plain",
                "plain_matmul plain_matmul_floats plain_attend",
                "matvec matmul_few matmul_Small matmul_floats attend attend_tall",
            ),
        ] {
            fixture.variables.push((KERNELS, list.into()));
            let [tried, used] = launched(&mut fixture, |fixture| drop(fixture.stdout(&line)));
            let is_used = |kernel| used.contains(kernel);
            assert!(
                taken.split(' ').all(is_used) && !left.split(' ').any(is_used),
                "{list}: {used:?}"
            );
            assert!(used.is_subset(&tried), "{list} uses {:?}", &used - &tried);
        }
    }

    #[test]
    #[ignore = "needs the emulator"]
    fn decode_is_one_graph_of_few_launches() {
        // The head and the argmax are two more.
        for (preset, layers, each) in [
            ("llama", 3, 5),
            ("qwen2", 3, 5),
            ("gemma3", 7, 7),
            ("qwen35", 4, 5),
            ("smallthinker", 3, 7),
            ("qwen35moe", 4, 8),
        ] {
            let fixture = Fixture::new(&model(preset));
            let mut command =
                fixture.command(&format!("run --raw 0123456789 -n 5 --temp 0 {CUDA}"));
            assert!(command.env("NIBMUL_EMULATOR_LOG", "log").output().unwrap().status.success());
            let log = std::fs::read_to_string(fixture.path("log")).unwrap();
            let decode: Vec<_> = log
                .lines()
                .skip_while(|line| !line.starts_with("capture"))
                .filter(|line| line.starts_with("graph") || line.contains(" grid="))
                .collect();
            let kernels = layers * each + 2;
            assert_eq!(
                decode[kernels..],
                vec![format!("graph kernels={kernels} transfers=0"); 4],
                "{preset}"
            );
        }
    }

    /// The first batch is full, so its buffers are used to their last bytes.
    #[test]
    #[ignore = "needs the emulator"]
    fn slow_no_kernel_leaves_its_buffer_or_depends_on_the_order_of_blocks() {
        let list = tokens(13).iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        for preset in [
            "smallthinker-window",
            "qwen4exp",
            "gpt-oss",
            "gemma4-e",
            "deepseek2",
            "deepseek4",
            "glm5-next",
            "nemotron_h_moe",
            "granitemoe-quantized",
        ] {
            let fixture = Fixture::new(&model(preset));
            let expected = fixture.logits(&tokens(13), CUDA);
            let least = least_gpu_memory(&fixture, "--ctx 13");
            for flags in ["-b 7".into(), format!("--gpu-memory {least}")] {
                let line = format!("logits apart.npy --tokens {list} --ctx 13 {CUDA} {flags}");
                let mut command = fixture.command(&line);
                command.env("NIBMUL_CUDA_ALLOCATE_APART", "1");
                command.env("NIBMUL_EMULATOR_ORDER", "reverse");
                let output = command.env("NIBMUL_EMULATOR_MULTIPROCESSORS", "24").output().unwrap();
                assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
                let actual = std::fs::read(fixture.path("apart.npy")).unwrap();
                assert!(actual == expected, "{preset} differs with {flags}");
            }
        }
    }

    #[test]
    #[ignore = "needs the emulator"]
    fn a_full_gpu_is_refused_or_passed_over() {
        let fixture = Fixture::new(&model("llama"));
        for (device, status, words) in [("cuda", 1, "error: "), ("auto", 0, "using the CPU")] {
            let mut command = fixture.command(&format!("run hi -n 1 --device {device}"));
            let output = command.env("NIBMUL_EMULATOR_MEMORY", "1M").output().unwrap();
            let text = String::from_utf8(output.stderr).unwrap();
            assert!(
                output.status.code() == Some(status)
                    && text.contains(words)
                    && text.contains("are free"),
                "{text}"
            );
        }
    }
}
