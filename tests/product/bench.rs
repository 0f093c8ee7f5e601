//! `bench`: what the receipt holds. Nothing here asserts a speed.

use sha2::{Digest, Sha256};

use crate::models::model;
use crate::program::Fixture;

#[test]
fn a_sweep_records_each_budget() {
    let mut fixture = Fixture::new(&model("granitemoe-quantized"));
    std::fs::rename(&fixture.model, fixture.path("a<b>&.gguf")).unwrap();
    fixture.model = fixture.path("a<b>&.gguf");
    let (small, bytes) = (fixture.minimum("--ctx 64"), std::fs::read(&fixture.model).unwrap());
    let receipt = fixture.json(&format!(
        "bench -p 9 -n 5 -d 3 --runs 2 --ctx 64 --memory {small},64M --plot out.svg"
    ));
    assert_eq!((&receipt["schema"], &receipt["all_passed"]), (&1.into(), &true.into()));
    assert_eq!(receipt["model"]["sha256"], format!("{:x}", Sha256::digest(&bytes)));
    let (paged, resident) = (&receipt["results"][0], &receipt["results"][1]);
    assert_eq!(
        (&paged["budget_bytes"], &resident["experts"]["misses"]),
        (&small.into(), &0.into())
    );
    assert!(
        paged["experts"]["misses"].as_u64() > Some(0)
            && paged["decode_disk_bytes_per_token"].as_f64() > Some(0.0)
    );
    let hash = |result: &serde_json::Value, run: usize| {
        result["runs"][run]["logits_hash"].as_str().unwrap().to_owned()
    };
    assert!(hash(paged, 1) == hash(resident, 1) && hash(paged, 0) != hash(paged, 1));
    let svg = std::fs::read_to_string(fixture.path("out.svg")).unwrap();
    assert!(svg.contains("a&lt;b&gt;&amp;.gguf") && svg.contains("64 MiB"));
    fixture.refuses("bench --memory none,1M", "too small");
    assert_eq!(fixture.pipe("bench -p 0 -n 0", b"").status.code(), Some(2));
}

#[cfg(unix)]
#[test]
fn a_peer_is_run_with_the_same_settings() {
    let fixture = Fixture::new(&model("llama"));
    // This one has no -d, so its prefill at depth 4 is 4 tokens in 8/2 - 4/4 seconds.
    let script = r#"echo "$@" >> calls; echo '[banner]'
        echo '[{"n_prompt":4,"n_gen":0,"avg_ts":4},{"n_prompt":8,"n_gen":0,"avg_ts":2},{"n_prompt":4,"n_gen":2,"avg_ts":5}]'"#;
    std::fs::write(fixture.path("peer"), script).unwrap();
    let mut command = fixture.command("bench -p 4 -n 2 -d 4 -t 3 --runs 2 --memory 64M --json");
    let output = command.args(["--against", "sh peer -x"]).output().unwrap();
    let receipt: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let (ours, peer) = (&receipt["results"][0], &receipt["results"][0]["against"][0]);
    let number = |value: &serde_json::Value| value.as_f64().unwrap();
    assert!((number(&peer["prefill_rate"]["median"]) - 4.0 / 3.0).abs() < 1e-9);
    assert!(
        (number(&peer["decode_ratio"]) * 5.0 / number(&ours["decode_rate"]["median"]) - 1.0).abs()
            < 1e-9
    );
    let calls = std::fs::read_to_string(fixture.path("calls")).unwrap();
    assert_eq!(calls.matches("-t 3 -r 1 -o json -p 4,8 -n 0 -gp 4,2").count(), 2, "{calls}");
    fixture.refuses("bench --against ./absent", "absent");
}
