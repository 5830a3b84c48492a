// The standard library wants an unwinder. Loading the shared one would add to every start.
#[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
#[link(name = "gcc_eh", kind = "static", modifiers = "+whole-archive")]
unsafe extern "C" {}

fn main() -> std::process::ExitCode {
    ravelin::main()
}
