//! Models that do not fit the GPU, and so are shared between it, the RAM and the disk.

use serde_json::Value;

use crate::gpu::{CUDA, least_gpu_memory, total};
use crate::logits::tokens;
use crate::models::model;
use crate::program::Fixture;

const QUANTIZED: [&str; 2] = ["granitemoe-quantized", "llama-quantized"];

/// The flags for a GPU that holds all but the weights of `flags`' plan, and a `share` of those.
fn with_share(fixture: &Fixture, share: f64, flags: &str) -> String {
    let plan = &fixture.json(&format!("inspect {CUDA} --gpu-memory 8G {flags}"))["gpu"]["plan"];
    let least = least_gpu_memory(fixture, flags);
    let bytes = least + (share * (total(plan) - least) as f64) as u64;
    format!("{CUDA} --gpu-memory {bytes} {flags}")
}

fn with_least_memory(fixture: &Fixture, flags: &str) -> String {
    format!("{flags} --memory {}", fixture.minimum(flags))
}

#[test]
fn inspect_shows_three_tiers_that_add_up() {
    for (preset, kind) in QUANTIZED.into_iter().zip(["experts", "dense_bytes"]) {
        let fixture = Fixture::new(&model(preset));
        let held = |flags: &str| {
            let plan = fixture.json(&format!("inspect {flags}"));
            ["gpu", "ram", "disk"].map(|tier| plan["tiers"][tier][kind].as_u64().unwrap())
        };
        let [0, all, 0] = held("") else { panic!("the CPU has it all in RAM") };
        assert_eq!(held(&with_share(&fixture, 1.0, "--ctx 8")), [all, 0, 0]);
        let half = with_share(&fixture, 0.5, "--ctx 8");
        let [on_gpu, in_ram, 0] = held(&half) else { panic!("the RAM has room for the rest") };
        assert!(on_gpu > 0 && in_ram > 0 && on_gpu + in_ram == all, "{preset}");
    }
}

#[test]
fn llama_cpp_s_flags_for_placement_are_accepted_and_explained() {
    let fixture = Fixture::new(&model("granitemoe"));
    let said = fixture.stderr("run hi -n 1 -ngl 20 --n-cpu-moe 4");
    assert!(said.contains("-ngl counts no layers") && said.contains("--n-cpu-moe does nothing"));
    assert_eq!(
        fixture.json(&format!("inspect {CUDA} --gpu-memory 1G -ngl 0 -ncmoe 2"))["device"],
        "cpu"
    );
}

#[test]
#[ignore = "needs a CUDA driver"]
fn no_pair_of_budgets_changes_a_bit() {
    for preset in QUANTIZED {
        // The CPU helps with the last token, and weights are uploaded for a whole batch.
        let (fixture, tokens, flags) = (Fixture::new(&model(preset)), tokens(34), "--ctx 34 -b 33");
        let expected = fixture.logits(&tokens, &format!("{CUDA} {flags}"));
        let said = fixture.stderr(&format!("inspect {}", with_share(&fixture, 0.5, "--ctx 8")));
        assert!(said.contains("on the GPU, ") && said.ends_with("in RAM\n"), "{said}");
        for share in [0.0, 0.3, 0.6, 0.9] {
            let flags = with_share(&fixture, share, flags);
            for flags in [with_least_memory(&fixture, &flags), flags] {
                assert!(
                    fixture.logits(&tokens, &flags) == expected,
                    "{preset} differs with {flags}"
                );
            }
        }
    }
}

#[cfg(feature = "serve")]
#[test]
#[ignore = "needs a CUDA driver"]
fn neither_do_other_requests_or_unloading() {
    use serde_json::json;

    use crate::serve::client::{Reply, Server};

    for preset in QUANTIZED {
        let fixture = Fixture::new(&model(preset));
        let requests = ["a", "some more words", "a third"].map(|prompt| {
            json!({"prompt": prompt, "n_predict": 4, "temperature": 0, "ignore_eos": true, "n_probs": 2})
        });
        let odds = |answer: Value| answer["completion_probabilities"].as_array().unwrap().clone();
        let server = Server::start(&fixture, &format!("{CUDA} --ctx 32"));
        let alone = requests.each_ref().map(|body| odds(server.post("/completion", body)));

        let flags = with_share(&fixture, 0.9, "--ctx 32");
        let server = Server::start(&fixture, &format!("{flags} --parallel 3 --memory 700M"));
        for _ in 0..2 {
            let sent = requests
                .each_ref()
                .map(|body| server.send("POST /completion", "", &body.to_string()));
            assert_eq!(sent.map(|stream| odds(Reply::read(stream).ok().json())), alone);
            server.post("/api/generate", &json!({"model": "any", "keep_alive": 0}));
        }
    }
}

/// What only the emulator can set up or count.
mod emulated {
    use super::*;

    /// The answer to a prompt of one token, and the driver's events.
    fn run(
        fixture: &Fixture,
        flags: &str,
        variables: &[(&str, &str)],
    ) -> (Result<Value, String>, String) {
        let mut command = fixture.command(&format!("run --raw a -n 4 --temp 0 --json {flags}"));
        let output = command
            .env("NIBMUL_EMULATOR_LOG", "log")
            .envs(variables.iter().copied())
            .output()
            .unwrap();
        let log = std::fs::read_to_string(fixture.path("log")).unwrap_or_default();
        let _ = std::fs::remove_file(fixture.path("log"));
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() || output.status.code() == Some(1), "{said}");
        (
            if output.status.success() {
                Ok(serde_json::from_slice(&output.stdout).unwrap())
            } else {
                Err(said)
            },
            log,
        )
    }

    #[test]
    #[ignore = "needs the emulator"]
    fn a_layer_has_one_hand_over_each_way_and_the_gpu_works_meanwhile() {
        for (preset, share) in QUANTIZED.into_iter().zip([0.6, 0.5]) {
            let file = model(preset);
            let layers = file.tensors.keys().filter(|name| name.ends_with("attn_q.weight")).count();
            let fixture = Fixture::new(&file);
            let (answer, log) = run(&fixture, &with_share(&fixture, share, "--ctx 8 -b 1"), &[]);
            let experts = &answer.unwrap()["experts"];
            let fetch = log.split_once("copy device to host ").unwrap().1;
            let stream = fetch.split(' ').next().unwrap();
            // Each pass ends when its token of four bytes comes back.
            let passes: Vec<_> = log.split(&format!("to host {stream} bytes=4\n")).collect();
            assert_eq!(passes.len(), 5, "{log}");
            for pass in &passes[1..4] {
                let stretches: Vec<_> = pass.split("copy device to host").collect();
                assert!((1..=layers).contains(&(stretches.len() - 1)), "{pass}");
                for stretch in &stretches[1..] {
                    // Weights travel on the other stream.
                    assert!(
                        stretch.matches(&format!("host to device {stream} ")).count() <= 1,
                        "{pass}"
                    );
                    assert_eq!(stretch.matches("graph kernels=").count(), 1, "{pass}");
                    assert!(!stretch.contains("wait stream"), "{pass}");
                    if !experts.is_null() {
                        // When the host gets the router's choice, the hits are launched and still to run.
                        let after_hits = stretch.split_once("launch matvec").unwrap().1;
                        let wait =
                            after_hits.lines().find(|line| line.starts_with("wait")).unwrap();
                        assert!(
                            wait.starts_with("wait event") && !wait.ends_with("left=0"),
                            "{pass}"
                        );
                    }
                }
            }
            let count = |name| experts[name].as_u64().unwrap();
            assert!(
                experts.is_null() || (1..count("hits")).contains(&count("gpu_hits")),
                "{experts}"
            );
        }
    }

    #[test]
    #[ignore = "needs the emulator"]
    fn the_driver_is_never_asked_for_more_than_the_budget() {
        for preset in QUANTIZED {
            let fixture = Fixture::new(&model(preset));
            for share in [0.0, 0.5, 1.0] {
                let flags = with_share(&fixture, share, "--ctx 8 -b 1");
                let gpu = &fixture.json(&format!("inspect {flags}"))["gpu"];
                let allowed =
                    gpu["budget_bytes"].as_u64().unwrap() - gpu["plan"]["driver"].as_u64().unwrap();
                let (_, log) = run(&fixture, &flags, &[]);
                let [before, mut sizes] =
                    <[_; 2]>::from(log.split_once("\nfree ").unwrap()).map(|log| {
                        let sizes =
                            log.lines().filter_map(|line| line.strip_prefix("allocate bytes="));
                        Vec::from_iter(sizes.map(|bytes| bytes.parse::<u64>().unwrap()))
                    });
                // The grids and the self-test come first, and the spans last. The driver's allowance has room for those.
                let spans = sizes.pop().unwrap();
                assert!(
                    before.iter().sum::<u64>() + spans < 3 << 20
                        && (1..=allowed).contains(&sizes.iter().sum()),
                    "{sizes:?} of {allowed}"
                );
            }
        }
    }

    #[test]
    #[ignore = "needs the emulator"]
    fn slow_a_failed_launch_or_copy_is_an_error_and_never_a_wrong_token() {
        for preset in QUANTIZED {
            let fixture = Fixture::new(&model(preset));
            let flags = with_share(&fixture, 0.0, "--ctx 8");
            let expected = run(&fixture, &flags, &[]).0.unwrap()["tokens"].clone();
            for call in std::iter::successors(Some(1), |call| Some(call + 1 + call / 3)) {
                match run(&fixture, &flags, &[("NIBMUL_EMULATOR_FAIL", &call.to_string())]).0 {
                    Err(said) => assert!(said.contains("the NVIDIA driver could not"), "{said}"),
                    Ok(answer) => {
                        assert!(
                            call > 200 && answer["tokens"] == expected,
                            "call {call} went unnoticed"
                        );
                        break;
                    }
                }
            }
        }
    }

    #[cfg(feature = "serve")]
    #[test]
    #[ignore = "needs the emulator"]
    fn a_server_gives_the_right_answer_after_a_failure() {
        use crate::serve::client::Server;

        let mut fixture = Fixture::new(&model(QUANTIZED[0]));
        let flags = with_share(&fixture, 0.7, "--ctx 32 -b 1");
        let request = serde_json::json!({"prompt": "abcdefgh", "n_predict": 8, "temperature": 0, "ignore_eos": true, "n_probs": 2});
        let odds = |server: &Server| {
            server.post("/completion", &request)["completion_probabilities"].clone()
        };
        let expected = odds(&Server::start(&fixture, &flags));
        let log = run(&fixture, &flags, &[]).1;
        let in_self_test = log.lines().find_map(|line| line.strip_prefix("free after="));
        let first = in_self_test.unwrap().parse::<usize>().unwrap() + 400;
        for call in first..first + 6 {
            fixture.variables = vec![("NIBMUL_EMULATOR_FAIL", call.to_string().into())];
            let server = Server::start(&fixture, &flags);
            assert_eq!(server.try_post("/completion", &request).status, 500);
            assert_eq!(odds(&server), expected, "after call {call}");
        }
    }

    #[test]
    #[ignore = "needs the emulator"]
    fn auto_passes_over_a_driver_that_cannot_compile_the_kernels() {
        let fixture = Fixture::new(&model("llama"));
        let device =
            |variables| run(&fixture, "--device auto", variables).0.unwrap()["device"].clone();
        assert_eq!([device(&[]), device(&[("CUDA_DISABLE_PTX_JIT", "1")])], ["cuda:0", "cpu"]);
    }

    #[test]
    #[ignore = "needs the emulator"]
    fn a_desktop_keeps_its_margin_and_an_integrated_gpu_counts_as_memory() {
        let mut fixture = Fixture::new(&model(QUANTIZED[0]));
        // The KV cache makes the model as large as the emulator's GPU.
        let needed =
            total(&fixture.json(&format!("inspect {CUDA} --ctx 4000000 -b 1"))["gpu"]["plan"]);
        let free = needed - (448 << 20) - 100_000;
        fixture.variables = vec![("NIBMUL_EMULATOR_MEMORY", free.to_string().into())];
        let gpu = &fixture.json(&format!("inspect {CUDA} --ctx 4000000 -b 1"))["gpu"];
        assert_eq!(gpu["budget_bytes"], gpu["minimum_memory_bytes"]);

        fixture.variables = vec![
            ("NIBMUL_EMULATOR_INTEGRATED", "1".into()),
            ("NIBMUL_EMULATOR_MEMORY", "64M".into()),
        ];
        let plan = fixture.json(&format!("inspect {CUDA} --ctx 400000 --memory 4G"));
        assert!(
            plan["plan"]["integrated_gpu"] == total(&plan["gpu"]["plan"])
                && total(&plan["plan"]) <= 4 << 30
        );
        assert_eq!(plan["experts_in_memory"], plan["experts"]);
        fixture.refuses(&format!("run hi {CUDA} --memory 900M"), "too small");
    }
}
