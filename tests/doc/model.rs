// Included by the examples in the crate's documentation, so that they have a model to run.

#[path = "../product/gguf.rs"]
mod gguf;
#[path = "../product/models.rs"]
mod models;

/// The current folder has a small `model.gguf` until the result is dropped.
fn enter_folder_with_model() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    models::model("granitemoe").write(&folder.path().join("model.gguf"));
    std::env::set_current_dir(&folder).unwrap();
    folder
}
