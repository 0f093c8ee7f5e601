//! Kills, full disks, closed pipes and Ctrl-C, on the real process.

use std::fs;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output};
use std::time::Duration;

use libc::{SIGHUP, SIGINT, SIGKILL, SIGTERM};

use crate::gguf::text;
use crate::models::model;
use crate::program::{Fixture, program};
use crate::scene::Scene;

const CUT: usize = 100_000;
const ENDLESS_BENCH: &str = "bench -p 0 -n 500 -t 1 --runs 10000 --memory 64M --plot out.svg";

/// The file that `Scene::new` puts on the hub.
fn served() -> Vec<u8> {
    model("llama").bytes()
}

impl Scene {
    /// Returns when the download has stalled, with `CUT` bytes on the disk.
    fn stalled(&self, line: &str) -> Child {
        self.hub.spoil_downloads(1, |answer| (answer.cut_at, answer.stalls) = (Some(CUT), true));
        let mut child = spawn(&mut self.user.command(line));
        let blobs = self.user.path("cache/models--owner--repo/blobs");
        let is_cut = |path: &PathBuf| path.metadata().is_ok_and(|stat| stat.len() == CUT as u64);
        wait_until(&mut child, || ending_in(&blobs, ".incomplete").iter().any(is_cut));
        child
    }

    /// The bytes of what `pull` gives, if it succeeds.
    fn pull(&self, offline: bool) -> Option<Vec<u8>> {
        let mut command = self.user.command("pull");
        pulled(command.env("HF_HUB_OFFLINE", offline.to_string()).output().unwrap())
    }

    fn last_range_start(&self) -> Option<usize> {
        self.hub.downloads().last().unwrap().range_start
    }
}

fn pulled(output: Output) -> Option<Vec<u8>> {
    let path = String::from_utf8(output.stdout).unwrap();
    output.status.success().then(|| fs::read(path.trim_end()).unwrap())
}

fn ending_in(folder: &Path, end: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.to_string_lossy().ends_with(end)).collect()
}

fn unfinished(fixture: &Fixture) -> Vec<PathBuf> {
    ending_in(&fixture.path(""), ".nibmul-partial")
}

/// As a terminal starts a command: in a group of its own, and with no signal turned off.
fn spawn(command: &mut Command) -> Child {
    let listen = || {
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            // SAFETY: the default action needs no handler.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        Ok(())
    };
    // SAFETY: `signal` may be called between `fork` and `exec`.
    unsafe { command.pre_exec(listen) }.process_group(0).spawn().unwrap()
}

fn wait_until(child: &mut Child, is_ready: impl Fn() -> bool) {
    while !is_ready() {
        assert_eq!(child.try_wait().unwrap(), None, "it ended too soon");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn read_until(mut stream: impl Read, text: &str) {
    let (mut seen, mut byte) = (Vec::new(), [0]);
    while !seen.ends_with(text.as_bytes()) {
        stream.read_exact(&mut byte).expect(text);
        seen.push(byte[0]);
    }
}

#[track_caller]
fn assert_no_error(line: &str, stderr: &[u8]) {
    let said = String::from_utf8_lossy(stderr);
    assert!(!said.contains("error") && !said.contains("panic"), "{line}: {said}");
}

fn send(child: &Child, signal: i32) {
    // SAFETY: the call takes only numbers. The child leads this group, and has not been waited for.
    assert_eq!(unsafe { libc::killpg(child.id() as _, signal) }, 0);
}

/// Asserts that it dies of the signal, and says nothing about it.
#[track_caller]
fn stop(child: Child, signal: i32, line: &str) {
    send(&child, signal);
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.signal(), Some(signal), "{line}: {output:?}");
    assert_no_error(line, &output.stderr);
}

/// As `ulimit -f` does, lets no file grow beyond `bytes`.
#[track_caller]
fn assert_fills_the_disk(mut command: Command, bytes: usize) {
    let limit = libc::rlimit { rlim_cur: bytes as _, rlim_max: bytes as _ };
    // SAFETY: `setrlimit` is one system call, which only reads `limit`.
    let set = move || match unsafe { libc::setrlimit(libc::RLIMIT_FSIZE, &limit) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    };
    // SAFETY: that takes no lock and allocates nothing.
    let output = unsafe { command.pre_exec(set) }.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0), "{output:?}");
    assert!(said.contains("error: cannot write") && said.contains("make room"), "{said}");
}

#[test]
fn a_killed_pull_leaves_no_model_and_the_next_resumes() {
    let scene = Scene::new();
    stop(scene.stalled("pull"), SIGKILL, "pull");
    assert!(scene.pull(true).is_none());
    assert!(scene.pull(false).unwrap() == served() && scene.last_range_start() == Some(CUT));
}

#[test]
fn a_kill_or_a_full_disk_in_a_pull_keeps_the_earlier_revision() {
    let scene = Scene::new();
    scene.pull(false).unwrap();
    let newer = [&served()[..], &[0; 32]].concat();
    scene.hub.upload("m.gguf", newer.clone());
    stop(scene.stalled("pull"), SIGKILL, "pull");
    assert!(scene.pull(true).unwrap() == served());
    assert_fills_the_disk(scene.user.command("pull"), 2 * CUT);
    assert!(scene.pull(true).unwrap() == served());
    assert!(scene.pull(false).unwrap() == newer && scene.last_range_start() == Some(2 * CUT));
}

#[test]
fn pulls_that_wait_for_another_succeed_even_if_it_is_killed() {
    let scene = Scene::new();
    let first = scene.stalled("pull");
    let mut others = [(); 2].map(|()| scene.user.command("pull").spawn().unwrap());
    for other in &mut others {
        read_until(other.stderr.as_mut().unwrap(), "waiting for another process");
    }
    stop(first, SIGKILL, "pull");
    for other in others {
        assert!(pulled(other.wait_with_output().unwrap()).unwrap() == served());
    }
    assert_eq!(scene.hub.downloads().len(), 2);
}

/// Returns once `convert` has written its header. It cannot go on, because its stderr is full.
fn stalled_conversion(fixture: &Fixture) -> (Child, UnixStream) {
    let (unread, mut stderr) = UnixStream::pair().unwrap();
    stderr.set_nonblocking(true).unwrap();
    while stderr.write(b".").is_ok() {}
    stderr.set_nonblocking(false).unwrap();
    let mut child = spawn(fixture.command("convert out.gguf").stderr(OwnedFd::from(stderr)));
    let has_bytes = |path: &PathBuf| path.metadata().is_ok_and(|stat| stat.len() > 0);
    wait_until(&mut child, || unfinished(fixture).iter().any(has_bytes));
    (child, unread)
}

#[test]
fn a_stopped_conversion_keeps_the_earlier_output_and_its_remains_are_cleared() {
    let mut file = model("llama");
    file.set("general.description", text(&"longer than a buffer ".repeat(1000)));
    let fixture = Fixture::new(&file);
    let out = || fs::read(fixture.path("out.gguf")).unwrap();
    fs::write(fixture.path("out.gguf"), "earlier").unwrap();
    for signal in [SIGINT, SIGTERM, SIGHUP, SIGKILL] {
        let (mut child, mut stderr) = stalled_conversion(&fixture);
        send(&child, signal);
        let mut said = Vec::new();
        stderr.read_to_end(&mut said).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(signal));
        assert_no_error("convert", &said);
        assert_eq!(out(), b"earlier");
        assert_eq!(unfinished(&fixture).len(), usize::from(signal == SIGKILL));
    }
    fixture.stdout("convert out.gguf");
    assert!(out().starts_with(b"GGUF") && unfinished(&fixture).is_empty());
}

#[test]
fn a_full_disk_keeps_every_commands_earlier_output() {
    let fixture = Fixture::new(&model("llama"));
    for line in [
        "convert out.gguf",
        "logits out.npy --tokens 1,2,3",
        "bench -p 0 -n 1 --runs 1 --memory 64M --plot out.svg",
    ] {
        let out = fixture.path(line.split(' ').find(|word| word.starts_with("out.")).unwrap());
        fixture.stdout(line);
        let earlier = fs::read(&out).unwrap();
        // The plot's length varies with the rates.
        let nearly = if line.starts_with("bench") { 1000 } else { earlier.len() - 1 };
        for room in [0, nearly] {
            assert_fills_the_disk(fixture.command(line), room);
            assert!(fs::read(&out).unwrap() == earlier && unfinished(&fixture).is_empty());
        }
    }
}

#[test]
fn ctrl_c_ends_every_command_quietly_in_its_download() {
    let serve = cfg!(feature = "serve").then_some("serve --port 0");
    let lines = ["pull", "run hi", "chat", "bench", "tokenize", "logits a --tokens 1"];
    for line in lines.into_iter().chain(["perplexity text"]).chain(serve) {
        let scene = Scene::new();
        fs::write(scene.user.path("text"), "hi").unwrap();
        stop(scene.stalled(line), SIGINT, line);
    }
}

#[test]
fn ctrl_c_ends_long_work_quietly_and_leaves_no_file() {
    let fixture = Fixture::new(&model("llama"));
    fs::write(fixture.path("text"), "a word ".repeat(100_000)).unwrap();
    let logits = format!("logits out.npy -t 1 -b 1 --ctx 50000 --tokens 1{}", ",1".repeat(49_999));
    for (line, sign) in [
        ("run hi -t 1 --ignore-eos --ctx 100000", None),
        ("perplexity text -t 1 --ctx 8", Some("[1/")),
        (ENDLESS_BENCH, Some("run 1 of")),
        (&logits, None),
    ] {
        let mut child = spawn(&mut fixture.command(line));
        match sign {
            Some(sign) => read_until(child.stderr.as_mut().unwrap(), sign),
            None if line == logits => wait_until(&mut child, || !unfinished(&fixture).is_empty()),
            None => child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap(),
        }
        stop(child, SIGINT, &line[..20]);
        assert_eq!(fs::read_dir(fixture.path("")).unwrap().count(), 2, "{}", &line[..20]);
    }
}

#[test]
fn a_closed_pipe_ends_every_command_quietly() {
    let fixture = Fixture::new(&model("llama"));
    fs::write(fixture.path("text"), "a few words\n").unwrap();
    let closed = || std::io::pipe().unwrap().1;
    let with_model = [
        "run --ignore-eos --ctx 100000",
        "run -n 2 --json",
        "chat -n 2",
        "bench -p 0 -n 1 --runs 1 --memory 64M",
        "inspect",
        "inspect --json",
        "pull",
        "convert out.gguf",
        "tokenize",
        "logits /dev/stdout --tokens 1",
        "perplexity text --ctx 8",
    ];
    let mut commands = Vec::from(with_model.map(|line| (line, fixture.command(line))));
    for line in ["--help", "--version", "completions bash"] {
        let mut command = Command::new(program());
        command.args(line.split(' '));
        commands.push((line, command));
    }
    for (line, mut command) in commands {
        for stderr in [std::process::Stdio::piped(), closed().into()] {
            let text = fs::File::open(fixture.path("text")).unwrap();
            let output = command.stdin(text).stdout(closed()).stderr(stderr).output().unwrap();
            assert_eq!(output.status.code(), Some(0), "{line}: {output:?}");
            assert_no_error(line, &output.stderr);
        }
    }
}
