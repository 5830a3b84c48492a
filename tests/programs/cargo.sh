mkdir -p crate/src
cd crate
cat >Cargo.toml <<'END'
[package]
name = "small"
version = "0.1.0"
edition = "2021"
END
echo 'fn main() { println!("cargo:rustc-env=BUILT_BY=a build script"); }' >build.rs
cat >src/main.rs <<'END'
fn main() {
    let threads: Vec<_> = (1..=4u64).map(|n| std::thread::spawn(move || n * n)).collect();
    let sum: u64 = threads.into_iter().map(|thread| thread.join().unwrap()).sum();
    println!("{sum}, and {}", env!("BUILT_BY"));
}
END
cargo build --offline --quiet
target/debug/small
cargo build --offline --verbose 2>&1 | grep -c Fresh
