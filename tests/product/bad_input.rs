//! Each bad input gets one `error:` that names its cause.

use std::fs;

use crate::gguf::{File, Value, flag, flags, float, int, ints, text};
use crate::logits::{as_ollama_lays_it_out, merged};
use crate::models::model;
use crate::program::Fixture;

/// Every way into a model's file says the same, on one line.
fn every_command_refuses(fixture: &Fixture, cause: &str) {
    assert_eq!(fixture.refuses("inspect", cause).lines().count(), 1);
    all_but_inspect_refuse(fixture, cause);
}

fn all_but_inspect_refuse(fixture: &Fixture, cause: &str) {
    for line in ["run hi", "tokenize", "convert out.gguf", "pull"] {
        assert_eq!(fixture.refuses(line, cause).lines().count(), 1, "{line}");
    }
}

#[test]
fn files_that_are_not_models() {
    let mut fixture = Fixture::new(&model("llama"));
    let whole = fs::read(&fixture.model).unwrap();
    let sizes = format!("has {} bytes but needs at least {}", whole.len() - 1, whole.len());
    for (bytes, cause) in [
        (&whole[..whole.len() - 1], sizes.as_str()),
        (&whole[..100], "truncated"),
        (b"", "empty"),
        (b"just some text", "not a GGUF"),
        (b"<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (b"\x02\0\0\0\0\0\0\0{}", "a safetensors file; name its folder"),
        (b"tjgg\x03\0\0\0", "old GGML"),
        (b"GGUF\0\0\0\x03", "big-endian"),
    ] {
        fs::write(&fixture.model, bytes).unwrap();
        every_command_refuses(&fixture, cause);
    }
    fixture.model = fixture.path("absent.gguf");
    every_command_refuses(&fixture, "absent.gguf");
    fs::create_dir(&fixture.model).unwrap();
    let folder = |line| fixture.refuses(line, "is a folder with no model.safetensors");
    assert_eq!(folder("run hi"), folder("convert out.gguf"));
    fs::write(fixture.model.join("adapter_config.json"), "{}").unwrap();
    every_command_refuses(&fixture, "LoRA adapter");
}

#[test]
fn gguf_files_that_come_beside_a_model() {
    for (keys, cause) in [
        (vec![("general.architecture", text("clip"))], "vision projector"),
        (vec![("general.architecture", text("llama")), ("general.type", text("adapter"))], "LoRA"),
        (vec![("general.type", text("imatrix"))], "importance matrix"),
        (vec![("split.no", int(1)), ("split.count", int(3))], "shard 2 of 3: name the first"),
    ] {
        let mut file = File::default();
        keys.into_iter().for_each(|(key, value)| file.set(key, value));
        let fixture = Fixture::new(&file);
        all_but_inspect_refuse(&fixture, cause);
        assert!(fixture.stdout("inspect").split_once("cannot run").unwrap().1.contains(cause));
    }
}

/// Each of these is a small file that asks for gigabytes, or for hours.
#[cfg(target_os = "linux")]
#[test]
fn greedy_files_are_refused_within_256_mib() {
    use std::os::unix::process::CommandExt;

    let refuses = |fixture: &Fixture, line: &str, cause: &str| {
        let mut command = fixture.command(line);
        for (resource, most) in [(libc::RLIMIT_DATA, 256 << 20), (libc::RLIMIT_CPU, 20)] {
            let limit = libc::rlimit { rlim_cur: most, rlim_max: most };
            // SAFETY: `setrlimit` is a bare system call, which is allowed between fork and exec.
            unsafe { command.pre_exec(move || Ok(_ = libc::setrlimit(resource, &limit))) };
        }
        let output = command.output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && message.contains(cause), "{message:.500}");
        assert!(message.len() < 2000 && message.lines().count() == 1, "{message:.500}");
    };
    for (template, cause) in [
        ("{% for i in range(100) %}{{ 'ab' * 100000 }}{% endfor %}", "grow without end"),
        ("{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('ab') }}", "grow without end"),
        ("{{ raise_exception('no\n' * 50000) }}", "refuses this conversation"),
        (
            "{% set r = range(9999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}",
            "too long",
        ),
    ] {
        let mut file = model("llama");
        file.set("tokenizer.chat_template", text(template));
        refuses(&Fixture::new(&file), "run hi", cause);
    }
    let mut fixture = Fixture::new(&File::default());
    // The counts of tensors and of keys, then a key's length, in a sparse file that could hold them.
    for numbers in [[1u64 << 26, 0, 0], [0, 1 << 26, 0], [0, 1, 1 << 30]] {
        let header = [&b"GGUF\x03\0\0\0"[..], &numbers.map(u64::to_le_bytes).concat()].concat();
        fs::write(&fixture.model, header).unwrap();
        fs::File::options().write(true).open(&fixture.model).unwrap().set_len(8 << 30).unwrap();
        refuses(&fixture, "inspect", "is damaged");
    }
    fixture.model = fixture.path("");
    for name in ["model.safetensors", "tokenizer.json"] {
        fs::write(fixture.path(name), "{}").unwrap();
    }
    fs::write(fixture.path("config.json"), format!("{{\"a\":[{}0]}}", "[0],".repeat(1_000_000)))
        .unwrap();
    refuses(&fixture, "convert out.gguf", "over 65536 values");
}

#[test]
fn metadata_that_is_wrong_or_would_change_the_answer() {
    let cases: [(&str, Value, &str); 24] = [
        ("general.architecture", text("mamba\x1b[2J"), r#"architecture "mamba\u{1b}[2J""#),
        ("general.architecture", text(&"x".repeat(257)), "at most 256 bytes"),
        ("split.count", int(1 << 20), "1048576 shards"),
        ("qwen3moe.attention.layer_norm_rms_epsilon", float(-1e-9), "is negative"),
        ("qwen3moe.block_count", int(1 << 20), "1048576 layers"),
        ("tokenizer.ggml.eos_token_id", int(258), "out of range"),
        ("qwen3moe.rope.scaling.type", text("longrope"), "lacks the tensor rope_factors_short"),
        ("prism.hadamard.version", int(1), "prism.hadamard.version"),
        ("qwen3moe.swiglu_clamp_exp", ints([0, 0, 7]), "swiglu_clamp_exp to 7"),
        ("qwen3moe.attention.rope_pattern", flags([true, false, true]), "rope_pattern"),
        ("qwen3moe.attention.causal", flag(false), "attention.causal"),
        ("qwen3moe.attention.clamp_kqv", text("8"), "clamp_kqv is not a number"),
        ("qwen3moe.final_logit_softcapping", float(30.0), "final_logit_softcapping"),
        ("qwen3moe.attention.sliding_window", int(8), "sliding_window"),
        ("qwen3moe.expert_gating_func", int(2), "expert_gating_func"),
        ("qwen3moe.attention.head_count", int(0), "head_count is missing or zero"),
        ("qwen3moe.attention.head_count_kv", int(3), "cannot share"),
        ("qwen3moe.attention.head_count_kv", ints([2]), "layer 1"),
        ("qwen3moe.expert_used_count", int(9), "has only 8"),
        ("qwen3moe.block_count", int(1000), "lacks the tensor blk.3"),
        ("qwen3moe.embedding_length", int(128), "has the shape"),
        ("qwen3moe.rope.dimension_count", int(64), "RoPE"),
        ("tokenizer.ggml.pre", text("klingon"), "klingon"),
        ("tokenizer.chat_template", text("{{ raise_exception('no') }}"), "template"),
    ];
    let original = model("qwen3moe");
    for (key, value, cause) in cases {
        let mut file = original.clone();
        file.set(key, value);
        Fixture::new(&file).refuses("run hi", cause);
    }
    let mut without_rope = model("granitemoe");
    without_rope.set("granitemoe.rope.scaling.finetuned", flag(false));
    Fixture::new(&without_rope).refuses("run hi", "rope.scaling.finetuned");
    for key in ["yarn_ext_factor", "yarn_log_multiplier"] {
        let mut file = model("qwen3-yarn");
        file.set(&format!("qwen3.rope.scaling.{key}"), float(0.5));
        Fixture::new(&file).refuses("run hi", key);
    }
    let mut ollama = as_ollama_lays_it_out(model("qwen35"));
    ollama.keys.remove("qwen35.ssm.v_head_reordered");
    Fixture::new(&ollama).refuses("run hi", "v_head_reordered");
}

#[test]
fn templates_that_make_the_engine_panic() {
    for template in [
        "{{ 1 is divisibleby 0 }}",
        "{{ '%.70000f' | format(1.0) }}",
        "{% for i in [1] %}{% with %}{% break %}{% endwith %}{% endfor %}",
    ] {
        let mut file = model("llama");
        file.set("tokenizer.chat_template", text(template));
        assert_eq!(Fixture::new(&file).refuses("run hi", "template failed").lines().count(), 1);
    }
}

#[test]
fn tensors_that_are_wrong() {
    let refused = |change: &dyn Fn(&mut File), cause: &str| {
        let mut file = model("granitemoe");
        change(&mut file);
        Fixture::new(&file).refuses("run hi", cause);
    };
    let query = "blk.1.attn_q.weight";
    refused(&|file| file.tensors.get_mut(query).unwrap().kind = 34, "unsupported type TQ1_0");
    refused(&|file| file.tensors.get_mut(query).unwrap().kind = 777, "type number 777");
    refused(&|file| _ = file.tensors.remove(query), query);
    // A scale must belong to a matrix that is multiplied, and have one value for each expert. A
    // bias must belong to a dense matrix, and have one value for each row.
    for (name, cause) in [
        ("blk.1.attn_norm.bias", "attn_norm.bias"),
        ("blk.1.ffn_up_exps.bias", "ffn_up_exps.bias"),
        ("blk.1.attn_q.bias", "implies [128]"),
        ("token_embd.scale", "token_embd.scale"),
        ("blk.1.attn_q.scale", "implies [1]"),
        ("blk.1.ffn_up_exps.scale", "implies [8]"),
    ] {
        let norm = |file: &File| file.tensors["output_norm.weight"].clone();
        refused(&|file| _ = file.tensors.insert(name.into(), norm(file)), cause);
    }
    // A matrix is either in a merged tensor or in its own, and a merged tensor holds all its parts.
    let (qkv, all_merged) = ("blk.1.attn_qkv.weight", merged(model("granitemoe")));
    refused(&|file| _ = file.tensors.insert(qkv.into(), all_merged.tensors[qkv].clone()), "attn_k");
    refused(&|file| _ = file.tensors.insert(qkv.into(), file.tensors[query].clone()), "[64, 256]");
    for name in [query, "blk.0.ffn_gate_inp.weight", "blk.2.attn_v.weight"] {
        refused(&|file| file.tensors.get_mut(name).unwrap().data[400..404].fill(0xff), "NaN");
    }
}

#[test]
fn prompts_and_settings_that_cannot_work() {
    let fixture = Fixture::new(&model("llama"));
    fixture
        .refuses("run --raw 123456789 --ctx 8", "the prompt has 9 tokens but the context holds 8");
    fixture.refuses("run --raw", "empty");
    fixture.refuses("run -f absent.txt", "absent.txt");
    fixture.refuses("run hi --device cuda:99", "CUDA");
    fixture.refuses(
        if cfg!(target_arch = "aarch64") {
            "run hi --kernels avx2"
        } else {
            "run hi --kernels neon"
        },
        "cannot run",
    );
    fixture.refuses("logits out.npy --tokens 1,258", "no token 258");
    assert!(!fixture.path("out.npy").exists());
    for flags in [
        "--memory lots",
        "-t 0",
        "--ctx 0",
        "--top-p 2",
        "--temp nan",
        "--kernels mmx",
        "--device tpu",
    ] {
        let output = fixture.pipe(&format!("run hi {flags}"), b"");
        assert!(output.status.code() == Some(2) && output.stderr.starts_with(b"error:"), "{flags}");
    }
}

#[test]
fn a_text_gives_the_same_result_however_it_was_saved() {
    let fixture = Fixture::new(&model("llama"));
    let score = |bytes: &[u8]| {
        fs::write(fixture.path("text"), bytes).unwrap();
        let bench = fixture.json("bench --prompt-file text -p 3 -n 3 --runs 1 --memory 64M");
        [
            fixture.json("perplexity text --ctx 4"),
            fixture.json("run -f text -n 0")["prompt_tokens"].take(),
            bench["results"][0]["runs"][0]["logits_hash"].clone(),
        ]
    };
    let utf16: Vec<_> =
        "\u{FEFF}one\r\ntwö\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let clean = score("one\ntwö\n".as_bytes());
    let typed = fixture.command("run -n 0 --json").arg("one\ntwö").output().unwrap().stdout;
    assert_eq!(
        clean[1],
        serde_json::from_slice::<serde_json::Value>(&typed).unwrap()["prompt_tokens"]
    );
    assert!(clean[1].is_array() && clean[2].is_string());
    for saved in ["one\ntwö".as_bytes(), "\u{FEFF}one\r\ntwö\r\n".as_bytes(), &utf16] {
        assert_eq!(score(saved), clean);
    }
    fs::write(fixture.path("text"), b"one\ntw\xF6").unwrap();
    fixture.refuses("perplexity text", "line 2 has the byte 0xF6");

    let chat = |input: &[u8]| fixture.pipe("chat -n 8 --temp 0", input);
    let clean = chat(b"one\n").stdout;
    assert!(clean.len() > 1 && chat("\u{FEFF}one\r\n".as_bytes()).stdout == clean);
    assert!(String::from_utf8(chat(b"o\0n\0e\0").stderr).unwrap().contains("UTF-16"));
}

#[cfg(unix)]
#[test]
fn the_model_s_folder_is_never_written_to() {
    use std::os::unix::fs::PermissionsExt;

    let mut fixture = Fixture::new(&model("granitemoe"));
    let folder = fixture.path("только чтение");
    fs::create_dir(&folder).unwrap();
    fs::rename(&fixture.model, folder.join("m")).unwrap();
    fixture.model = folder.join("m");
    let set_mode =
        |path, mode| fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    set_mode(&fixture.model, 0o444);
    set_mode(&folder, 0o555);
    // Permissions do not stop root, but its writes would show here.
    let changed = || folder.metadata().unwrap().modified().unwrap();
    let before = changed();
    fixture.stdout("run hi -n 2");
    fixture.stdout(&format!("run hi -n 2 --memory {}", fixture.minimum("")));
    fixture.stdout("bench -p 2 -n 2 --runs 1 --memory 64M");
    fixture.stdout("convert out.gguf");
    assert_eq!(changed(), before);
    set_mode(&folder, 0o755);
}

/// Clears the screen in two ways, rings the bell, and forges a line.
const HOSTILE: &str = "\x1b[2J\u{9b}2J\x07\nerror: <b>";

#[test]
fn control_characters_in_metadata_are_escaped() {
    let is_plain = |text: &str| {
        !text.contains(|c: char| c.is_control() && c != '\n') && !text.contains("\nerror")
    };
    let mut file = model("llama");
    file.set("general.name", text(HOSTILE));
    let fixture = Fixture::new(&file);
    assert!(is_plain(&fixture.stdout("inspect")) && is_plain(&fixture.stdout("inspect --json")));
    assert_eq!(fixture.json("inspect")["name"], HOSTILE);
    for (key, value) in [
        ("general.architecture", HOSTILE),
        ("llama.rope.scaling.type", HOSTILE),
        ("tokenizer.ggml.model", HOSTILE),
        ("tokenizer.ggml.pre", HOSTILE),
        ("tokenizer.chat_template", &format!("{{{{ raise_exception('{HOSTILE}') }}}}")),
    ] {
        let mut file = file.clone();
        file.set(key, text(value));
        let fixture = Fixture::new(&file);
        assert!(is_plain(&fixture.refuses("run hi", r"\u{1b}[2J")), "{key}");
        assert!(is_plain(&fixture.stdout("inspect")), "{key}");
    }
}

#[cfg(unix)]
#[test]
fn a_plot_shows_a_hostile_name_as_text() {
    let mut fixture = Fixture::new(&model("llama"));
    fs::rename(&fixture.model, fixture.path(HOSTILE)).unwrap();
    fixture.model = fixture.path(HOSTILE);
    let table = fixture.stdout("bench -p 0 -n 1 --runs 1 --memory 64M --plot out.svg");
    assert!(table.starts_with("?[2J?2J??error: <b>"), "{table:?}");
    assert!(
        fs::read_to_string(fixture.path("out.svg")).unwrap().contains("?[2J?2J??error: &lt;b&gt;")
    );
}

#[cfg(target_os = "linux")]
#[test]
fn a_token_cannot_drive_a_terminal() {
    use std::io::Read;
    use std::os::fd::FromRawFd;
    use std::ptr::{null, null_mut};

    use crate::gguf::texts;
    use crate::models::END;

    let mut file = model("llama");
    let tokens: Vec<_> = (0..END).map(|id| format!("\x1b[{id}m")).chain(["<end>".into()]).collect();
    file.set("tokenizer.ggml.tokens", texts(&tokens));
    let (fixture, line) = (Fixture::new(&file), "run --raw <end> -n 1 --ignore-eos");
    assert!(fixture.stdout(line).starts_with("\x1b["));

    let (mut ours, mut theirs) = (0, 0);
    // SAFETY: `openpty` takes null for the last three, and on success gives two new descriptors.
    let [mut screen, terminal] = unsafe {
        assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null(), null()), 0);
        [fs::File::from_raw_fd(ours), fs::File::from_raw_fd(theirs)]
    };
    assert!(fixture.command(line).stdout(terminal).output().unwrap().status.success());
    let mut shown = [0; 7];
    let len = screen.read(&mut shown).unwrap();
    assert_eq!(&shown[..len], br"\u{1b}[");
}

#[test]
fn an_output_never_replaces_the_model() {
    let fixture = Fixture::new(&model("llama"));
    let before = fs::read(&fixture.model).unwrap();
    let output = fixture.command("logits --tokens 1").arg(&fixture.model).output().unwrap();
    assert!(output.status.code() == Some(1) && fs::read(&fixture.model).unwrap() == before);
}

#[cfg(unix)]
#[test]
fn a_mapped_model_that_shrinks() {
    use std::io::Read;

    let fixture = Fixture::new(&model("llama"));
    let mut child = fixture.command("run --raw hi --ignore-eos --ctx 100000").spawn().unwrap();
    child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    fs::write(&fixture.model, "").unwrap();
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    let last = said.lines().last().unwrap();
    assert!(output.status.code() == Some(1) && last.starts_with("error: the model was truncated"));
}
