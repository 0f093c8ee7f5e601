//! Saying what a file is when it is not a GGUF.

/// What a file that begins with `start` seems to be, and what to do about it.
pub fn describe(start: &[u8]) -> &'static str {
    let text = start.trim_ascii_start().to_ascii_lowercase();
    if start.is_empty() {
        "it is empty; download it again"
    } else if start.starts_with(b"version https://git-lfs") {
        "it is a Git LFS pointer; run `git lfs pull` to get the file itself"
    } else if text.starts_with(b"<!doctype") || text.starts_with(b"<html") {
        "it is a web page; download the file itself, or name the model as hf:OWNER/REPO"
    } else if [b"lmgg", b"fmgg", b"tjgg"].iter().any(|magic| start.starts_with(*magic)) {
        "it is in the old GGML format; get a GGUF version of the model"
    } else if start.get(8..10) == Some(b"{\"") {
        "it is a safetensors file; name its folder instead, and nibmul converts it"
    } else {
        "it does not start with the bytes \"GGUF\""
    }
}
