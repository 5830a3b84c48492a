fn main() -> std::process::ExitCode {
    ravelin::main()
}
