//! Compiles the C programs that the tool carries: each subject in `suite/`, and the interpreter of
//! generated sequences.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;
use std::{env, fs, thread};

use regex_lite::Regex;

fn main() {
    println!("cargo::rerun-if-changed=suite\ncargo::rerun-if-changed=guest");
    println!("cargo::rerun-if-changed=sequences/calls.txt");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    let subjects = files("suite", "c");
    let program = |source: &Path| out.join(source.file_stem().unwrap());

    let headers = files("suite", "h").iter().filter_map(|header| modified(header)).max();
    let is_stale = |source: &&PathBuf| modified(&program(source)) <= modified(source).max(headers);
    let stale: Vec<_> = subjects.iter().filter(is_stale).collect();
    let jobs = env::var("NUM_JOBS").map_or(1, |jobs| jobs.parse().unwrap());
    thread::scope(|scope| {
        for share in stale.chunks(stale.len().div_ceil(jobs).max(1)) {
            scope.spawn(|| share.iter().for_each(|source| compile(source, &program(source), &out)));
        }
    });
    let entries = subjects.iter().map(|source| {
        format!("({:?}, include_bytes!({:?})),\n", source.file_stem().unwrap(), program(source))
    });
    fs::write(out.join("subjects.rs"), format!("&[{}]", entries.collect::<String>())).unwrap();

    fs::write(out.join("constants.h"), constants()).unwrap();
    compile(Path::new("guest/interpreter.c"), &out.join("sequence-interpreter"), &out);
}

/// The constants that the grammar names, for the C compiler to give values to.
fn constants() -> String {
    let grammar = fs::read_to_string("sequences/calls.txt").unwrap();
    let rules = Regex::new("#.*").unwrap().replace_all(&grammar, "");
    let constant = Regex::new(r"\b[A-Z][A-Z0-9_]+\b").unwrap();
    let names: BTreeSet<_> = constant.find_iter(&rules).map(|name| name.as_str()).collect();
    names.iter().map(|name| format!("{{\"{name}\", (long){name}}},\n")).collect()
}

fn compile(source: &Path, program: &Path, includes: &Path) {
    let compiler = env::var("CC").unwrap_or("cc".into());
    let mut command = Command::new(&compiler);
    command.args(["-O1", "-Wall", "-pthread", "-s", "-I"]).args([includes, source]);
    let output = command.args(["-lm", "-o"]).arg(program).output();
    let output = output.unwrap_or_else(|error| panic!("cannot run {compiler}: {error}"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn files(folder: &str, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> = paths.filter(|it| it.extension() == Some(extension.as_ref())).collect();
    paths.sort();
    paths
}

fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|metadata| metadata.modified()).ok()
}
