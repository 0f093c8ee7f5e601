//! Listing and removing what the cache holds.

use super::super::cache::{children, descendants};
use super::*;

impl User {
    fn list(&self) -> Vec<(String, Kind)> {
        let models = stored::all(Job::local(&self.settings, &self.progress));
        models.into_iter().map(|model| (model.name.replace(MODEL, ""), model.kind)).collect()
    }

    fn remove(&self, model: impl AsRef<OsStr>, keeps_conversion: bool) -> Result<remove::Removed> {
        remove::remove(model.as_ref(), keeps_conversion, Job::local(&self.settings, &self.progress))
    }

    /// No link is broken, no blob is left without one, and the main branch has its snapshot.
    fn assert_sound(&self) {
        let links = descendants(&self.cached("snapshots"));
        let real = |paths: Vec<PathBuf>| {
            std::collections::BTreeSet::from_iter(paths.iter().map(|it| it.canonicalize().unwrap()))
        };
        assert!(cfg!(windows) || real(links) == real(children(&self.cached("blobs"))));
        let main = fs::read_to_string(self.cached("refs/main")).unwrap();
        assert!(self.cached("snapshots").join(main).is_dir());
    }
}

#[test]
fn a_quant_goes_from_every_revision_and_a_blob_only_with_its_last_link() {
    let hub = Hub::new(named(&["m-Q4_0.gguf", "m-UD-Q4_0.gguf"]));
    hub.upload("m-Q8_0.gguf", "m-Q4_0.gguf");
    let user = User::of(&hub);
    let pull = |quant: &str| user.pull(&format!("{MODEL}:{quant}")).unwrap();
    let [_, twin, _] = ["Q4_0", "Q8_0", "UD-Q4_0"].map(pull);
    hub.upload("m-Q4_0.gguf", "newer");
    pull("Q4_0");
    let names = [":Q4_0", ":Q8_0", ":m-UD-Q4_0.gguf"];
    assert_eq!(user.list(), names.map(|name| (name.into(), Kind::Gguf)));

    for quant in ["Q4_0", "UD-Q4_0"] {
        assert_eq!(user.remove(format!("{MODEL}:{quant}"), false).unwrap().len(), 1);
        user.assert_sound();
        assert_refused(user.remove(format!("{MODEL}:Q4_0"), false), "not in the cache");
    }
    assert_eq!(descendants(&user.cached("snapshots")), std::slice::from_ref(&twin));
    assert_eq!(fs::read(twin).unwrap(), b"m-Q4_0.gguf");
}

#[test]
fn a_conversion_serves_without_its_safetensors() {
    let hub = Hub::new(TinyModel::llama().files());
    let user = User::of(&hub);
    let (path, other) = (user.resolve(MODEL).unwrap(), format!("{MODEL}:q8_0"));
    user.resolve(&other).unwrap();
    let source = stored::all(Job::local(&user.settings, &user.progress)).remove(0);
    assert_eq!(source.kind, Kind::Safetensors);
    assert_refused(source.check(), "heads have size 4");

    user.remove(&other, false).unwrap();
    user.remove(MODEL, true).unwrap();
    user.assert_sound();
    assert_eq!(user.list(), [(":Q4_K_M".into(), Kind::Conversion)]);
    hub.requests();
    assert!(user.resolve(MODEL).unwrap() == path && user.pull(MODEL).unwrap() == path);
    assert!(hub.downloads().is_empty());

    user.resolve(&other).unwrap();
    user.remove(&other, false).unwrap();
    user.remove(format!("{MODEL}:q4_k_m"), false).unwrap();
    assert_refused(user.remove(MODEL, true), "no conversion to keep");
    assert_eq!(user.list(), [(String::new(), Kind::Safetensors)]);
    user.resolve(MODEL).unwrap();
    assert_eq!(user.remove(MODEL, false).unwrap().len(), 2);
    assert!(!user.cached("").exists());
}

#[test]
fn nothing_is_removed_while_it_is_downloaded() {
    let hub = Hub::new(named(&["m.gguf"]));
    let user = User::of(&hub);
    user.resolve(MODEL).unwrap();
    write(&user.cached("blobs/a.incomplete"), "half");
    assert_eq!(user.list()[1], (":partial".into(), Kind::Partial));
    let lock = fs::File::create(user.cached("../.locks/models--owner--repo/a.lock")).unwrap();
    lock.lock().unwrap();
    assert_refused(user.remove(MODEL, false), "another process");
    lock.unlock().unwrap();
    user.remove(MODEL, false).unwrap();
    assert_eq!(user.list(), []);
}

#[test]
fn a_broken_download_is_removed_by_its_listed_name_and_finished_models_stay() {
    let hub = Hub::new(named(&["m-Q4_0.gguf"]));
    let user = User::of(&hub);
    user.resolve(MODEL).unwrap();
    write(&user.cached("blobs/a.incomplete"), "half");
    let (name, _) = user.list().pop().unwrap();
    user.remove(format!("{MODEL}{name}"), false).unwrap();
    assert_eq!(user.list(), [(":Q4_0".into(), Kind::Gguf)]);
    user.assert_sound();
}

#[test]
fn of_a_local_folder_only_the_conversion_is_removed() {
    let user = User::of(&Hub::new(named(&[])));
    let (folder, files) = (user.home.path().join("mine"), TinyModel::llama().files());
    files.iter().for_each(|(name, bytes)| write(&folder.join(name), bytes));
    for by_folder in [true, false] {
        let path = user.resolve(&folder).unwrap();
        assert_eq!(user.list(), [(path.display().to_string(), Kind::Conversion)]);
        user.remove(if by_folder { &folder } else { &path }, false).unwrap();
        assert!(!path.exists());
    }
    assert_refused(user.remove(&folder, false), "your own");
    assert_eq!(children(&folder).len(), files.len());
}
