//! Broken connections, wrong bytes, refusals and hostile answers.

use std::time::Instant;

use super::*;

fn weights() -> Vec<u8> {
    (0..10_000u32).map(|i| (i % 251) as u8).collect()
}

fn setting() -> (Hub, User) {
    let hub = Hub::new([("model.gguf".into(), weights())].into());
    let user = User::of(&hub);
    (hub, user)
}

fn incomplete(user: &User) -> PathBuf {
    user.cached(&format!("blobs/{}.incomplete", mock::sha256(&weights())))
}

fn range_starts(hub: &Hub) -> Vec<usize> {
    hub.downloads().iter().map(|request| request.range_start.unwrap()).collect()
}

#[track_caller]
fn assert_pulls(user: &User) {
    assert!(fs::read(user.pull(MODEL).unwrap()).unwrap() == weights());
    assert!(!incomplete(user).exists());
}

#[test]
fn a_download_resumes_however_often_it_is_cut() {
    let (hub, mut user) = setting();
    user.limits.memory = Some(64 << 20);
    hub.spoil_downloads(usize::MAX, |response| response.cut_at = Some(1000));
    assert_pulls(&user);
    assert_eq!(range_starts(&hub), Vec::from_iter((0..10_000).step_by(1000)));
    assert_eq!(*user.progress.tasks.lock().unwrap(), [("model.gguf".into(), 10_000, 10_000)]);
}

#[test]
fn a_silent_connection_times_out_and_resumes() {
    let (hub, mut user) = setting();
    user.settings.download_timeout = Duration::from_millis(500);
    hub.spoil_downloads(1, |response| (response.cut_at, response.stalls) = (Some(700), true));
    assert_pulls(&user);
    assert_eq!(range_starts(&hub).last(), Some(&700));
}

#[test]
fn a_failed_run_leaves_nothing_that_looks_complete_and_the_next_resumes() {
    let (hub, mut user) = setting();
    hub.spoil(|request, response| match request.range_start {
        Some(0) => response.cut_at = Some(4000),
        Some(_) => *response = Response::new(503, ""),
        None => {}
    });
    assert_refused(user.pull(MODEL), "503");
    user.settings.offline = true;
    assert_refused(user.resolve(MODEL), "not in the cache");
    user.settings.offline = false;
    hub.spoil(|_, _| {});
    hub.requests();
    assert_pulls(&user);
    assert_eq!(range_starts(&hub), [4000]);
}

#[test]
fn a_server_that_cannot_resume_makes_the_download_restart() {
    type Spoil = fn(&mut Response);
    let cases: [(Spoil, &[usize]); 3] = [
        (|response| *response = Response::new(200, weights()), &[4000]),
        (|response| *response = Response::new(416, ""), &[4000, 0]),
        (|response| response.headers[0].1 = "bytes 5-9999/10000".into(), &[4000, 0]),
    ];
    for (fault, starts) in cases {
        let (hub, user) = setting();
        write(&incomplete(&user), &weights()[..4000]);
        hub.spoil_downloads(1, fault);
        assert_pulls(&user);
        assert_eq!(range_starts(&hub), starts);
    }
}

#[test]
fn what_an_earlier_run_left_is_checked() {
    let too_long = [weights(), vec![1; 5]].concat();
    for (left, starts) in [(vec![9; 300], &[300, 0][..]), (weights(), &[]), (too_long, &[])] {
        let (hub, user) = setting();
        write(&incomplete(&user), left);
        assert_pulls(&user);
        assert_eq!(range_starts(&hub), starts);
    }
}

#[test]
fn a_wrong_byte_fails_the_hash_and_the_next_pull_works() {
    let (hub, user) = setting();
    hub.spoil_downloads(1, |response| response.body[5000] ^= 1);
    assert_refused(user.pull(MODEL), "model.gguf arrived damaged");
    assert_eq!(fs::read_dir(user.cached("blobs")).unwrap().count(), 0);
    assert_pulls(&user);

    let hub = Hub::new(TinyModel::llama().files());
    hub.spoil_downloads(1, |response| response.body[5] ^= 1);
    assert_refused(User::of(&hub).pull(MODEL), "config.json arrived damaged");
}

#[test]
fn a_busy_hub_is_retried_with_growing_waits() {
    let (hub, mut user) = setting();
    user.settings.first_retry_delay = Duration::from_millis(10);
    let mut statuses = [429, 500, 503].into_iter();
    hub.spoil(move |_, response| response.status = statuses.next().unwrap_or(response.status));
    assert_pulls(&user);
    let notes = user.progress.notes.lock().unwrap().clone();
    let waits: Vec<_> = notes.iter().filter_map(|note| note.rsplit(' ').next()).collect();
    assert_eq!(waits, ["10.0ms", "20.0ms", "40.0ms"]);

    hub.spoil_downloads(1, |response| *response = Response::new(429, "").header("Retry-After", 1));
    let start = Instant::now();
    assert_pulls(&User::of(&hub));
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn a_spent_quota_is_waited_out() {
    for (retry_after, rate_limit, seconds) in [
        (None, r#""api";r=0;t=55"#, 56),
        (None, r#""pages";r=9;t=200, "api"; t=7; r=0"#, 8),
        (Some("90"), r#""api";r=0;t=55"#, 90),
        (None, r#""api";r=0;t=18446744073709551615"#, 301),
        (None, r#""api";r=3;t=55"#, 0),
        (Some("soon"), "r=0;t=-1", 0),
    ] {
        assert_eq!(
            client::wait_asked(retry_after, Some(rate_limit)).as_secs(),
            seconds,
            "{rate_limit}"
        );
    }
    let (hub, user) = setting();
    let mut refusal = Some(Response::new(429, "").header("RateLimit", r#""api";r=0;t=0"#));
    hub.spoil(move |_, response| _ = refusal.take().map(|refusal| *response = refusal));
    assert_pulls(&user);
    assert!(user.progress.notes.lock().unwrap()[0].ends_with("trying again in 1.0s"));
}

#[test]
fn refusals_are_explained_and_not_retried() {
    for (status, code, cause) in [
        (401, "RepoNotFound", "does not exist, or is private; check the name, or set HF_TOKEN"),
        (401, "GatedRepo", "accept its terms"),
        (403, "", "403 Forbidden for owner/repo: access is denied"),
        (404, "RepoNotFound", "no such repository"),
        (404, "RevisionNotFound", "no branch called main"),
    ] {
        let (hub, user) = setting();
        hub.spoil(move |_, answer| {
            *answer = Response::new(status, "").header("X-Error-Code", code)
        });
        assert_refused(user.pull(MODEL), cause);
        assert_eq!(hub.requests().len(), 1);
    }
}

#[test]
fn a_refusal_of_the_file_itself_is_explained_too() {
    for (status, code, cause) in [
        (401, "", "your token is not valid"),
        (403, "GatedRepo", "accept its terms"),
        (404, "EntryNotFound", "a file that it lists is gone"),
    ] {
        let (hub, mut user) = setting();
        user.settings.token = Some("secret".into());
        hub.spoil_downloads(1, move |answer| {
            *answer = Response::new(status, "").header("X-Error-Code", code)
        });
        assert_refused(user.pull(MODEL), cause);
        assert_eq!(hub.downloads().len(), 1);
    }
}

#[test]
fn a_redirect_loop_ends() {
    let (hub, user) = setting();
    hub.spoil(|_, response| *response = Response::new(307, "").header("Location", "again"));
    assert_refused(user.pull(MODEL), "in circles");
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    let ((hub, user), (storage, _)) = (setting(), setting());
    write(&user.home.path().join(".cache/huggingface/token"), "secret\r\n");
    let elsewhere = format!("{}/owner/repo/resolve/{}/model.gguf", storage.url(), hub.commit());
    hub.spoil(move |request, response| match request.path.as_str() {
        "/moved" => *response = Response::new(302, "").header("Location", &elsewhere),
        _ if request.is_download() => {
            *response = Response::new(307, "").header("Location", "/moved")
        }
        _ => {}
    });
    storage.spoil_downloads(1, |response| response.cut_at = Some(10));
    assert_pulls(&user);
    assert!(hub.requests().iter().all(|r| r.authorization.as_deref() == Some("Bearer secret")));
    let seen: Vec<_> =
        storage.requests().into_iter().map(|r| (r.authorization, r.range_start)).collect();
    assert_eq!(seen, [(None, Some(0)), (None, Some(10))]);
}

#[test]
fn the_token_does_not_follow_a_listing_to_another_host() {
    let ((hub, mut user), (mirror, _)) = (setting(), setting());
    user.settings.token = Some("secret".into());
    let address = mirror.url();
    hub.spoil(move |request, response| {
        if request.path.contains("/tree/") {
            let link = format!("<{address}{}>; rel=\"next\"", request.path);
            *response = Response::new(200, "[]").header("Link", link);
        }
    });
    assert_pulls(&user);
    assert_eq!(Vec::from_iter(mirror.requests().into_iter().map(|r| r.authorization)), [None]);
}

#[test]
fn listed_names_cannot_leave_the_cache() {
    let outside = TempDir::new().unwrap();
    let absolute = outside.path().join("a.gguf").display().to_string();
    for name in ["../../../a.gguf", "b/../../a.gguf", r"..\a.gguf", "C:a.gguf", &absolute] {
        let hub = Hub::new(named(&[name]));
        assert_refused(User::of(&hub).pull(MODEL), "holds no GGUF model");
        assert_eq!(hub.downloads().len(), 0);
    }
    for (is_commit, cause) in [(true, "impossible revision"), (false, "gives no hash")] {
        let (hub, user) = setting();
        let honest = if is_commit { hub.commit() } else { mock::sha256(&weights()) };
        hub.spoil(move |_, response| {
            response.body = String::from_utf8_lossy(&response.body).replace(&honest, "../x").into();
        });
        assert_refused(user.pull(MODEL), cause);
    }
    let (hub, user) = setting();
    for name in ["hf:../repo", "hf:owner/..", "hf:a/b/c", "hf:owner", "hf:owner/repo:"] {
        assert_refused(user.pull(name), "does not name a repository");
    }
    assert_eq!(hub.requests().len(), 0);
}

#[test]
fn pulls_at_once_all_succeed_and_do_the_work_once() {
    let hub = Hub::new(TinyModel::llama().files());
    hub.spoil_downloads(usize::MAX, |_| std::thread::sleep(Duration::from_millis(20)));
    let user = User::of(&hub);
    let paths = std::thread::scope(|scope| {
        [(); 3].map(|()| scope.spawn(|| user.pull(MODEL).unwrap())).map(|t| t.join().unwrap())
    });
    assert!(paths.iter().all(|path| *path == paths[0] && path.is_file()));
    assert_eq!((hub.downloads().len(), user.conversions()), (4, 1));
}

#[test]
fn a_file_that_cannot_be_written_is_an_error_and_not_retried() {
    let (hub, user) = setting();
    write(&user.cached("blobs"), "in the way");
    assert_refused(user.pull(MODEL), "cannot create");
    assert!(hub.downloads().is_empty() && !user.cached("refs/main").exists());
}

#[test]
fn a_new_revision_that_fails_to_convert_leaves_the_old_one_in_use() {
    let mut model = TinyModel::llama();
    let hub = Hub::new(model.files());
    let user = User::of(&hub);
    let old = user.pull(MODEL).unwrap();
    let bytes = fs::read(&old).unwrap();
    model.tensors.get_mut("model.norm.weight").unwrap().1[0] = f32::NAN;
    hub.upload("model.safetensors", model.files().remove("model.safetensors").unwrap());
    assert_refused(user.pull(MODEL), "NaN");
    assert!(user.resolve(MODEL).unwrap() == old && fs::read(&old).unwrap() == bytes);
}
