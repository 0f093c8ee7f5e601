//! Writes the Rust twin of each `ARGUMENTS` structure in `kernels/`, so that the two cannot differ.
//!
//! The twins derive `Pod`, which fails to compile if one has padding.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;
use std::{env, fs};

fn main() {
    let mut paths = Vec::new();
    for folder in ["kernels", "kernels/formats", "kernels/variants"] {
        println!("cargo::rerun-if-changed={folder}");
        paths.extend(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()));
    }
    paths.retain(|path| path.is_file());
    paths.sort();
    let source: String = paths.iter().map(|path| fs::read_to_string(path).unwrap()).collect();

    let constants = constants(&source);
    let (mut lines, mut rust) = (source.lines().map(str::trim), String::new());
    while let Some(line) = lines.next() {
        let Some(name) = line.strip_prefix("ARGUMENTS ") else { continue };
        rust += "#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]\n#[repr(C)]\n";
        writeln!(rust, "pub struct {name}").unwrap();
        let fields = lines.by_ref().take_while(|line| !["", "};"].contains(line));
        for declaration in fields.filter(|line| !line.starts_with("//")) {
            rust += &fields_of(declaration, &constants);
        }
        rust += "}\n";
    }
    fs::write(PathBuf::from(env::var_os("OUT_DIR").unwrap()).join("arguments.rs"), rust).unwrap();
}

/// The `constexpr int`s that are plain numbers.
fn constants(source: &str) -> BTreeMap<&str, usize> {
    let lists = source.lines().filter_map(|line| line.strip_prefix("constexpr int "));
    let definitions = lists.flat_map(|list| list.trim_end_matches(';').split(", "));
    let pairs = definitions.filter_map(|definition| definition.split_once(" = "));
    pairs.filter_map(|(name, value)| Some((name, value.parse().ok()?))).collect()
}

/// Translates a line such as `const float* values;` or `int rows, sizes[2];`.
fn fields_of(declaration: &str, constants: &BTreeMap<&str, usize>) -> String {
    let declaration = declaration.trim_start_matches("const ").trim_end_matches(';');
    let (kind, names) = declaration.split_once(' ').expect("a field has a type and a name");
    let kind = match kind {
        "float" => "f32",
        "int" | "Effect" | "Format" | "Gating" => "i32",
        _ if kind == "size_t" || kind.ends_with('*') => "u64",
        structure => structure,
    };
    let field = |name: &str| match name.trim_end_matches(']').split_once('[') {
        Some((name, len)) => {
            let len = len.parse().unwrap_or_else(|_| constants[len]);
            format!("    pub {name}: [{kind}; {len}],\n")
        }
        None => format!("    pub {name}: {kind},\n"),
    };
    names.split(", ").map(field).collect()
}
