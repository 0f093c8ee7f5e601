fn main() -> std::process::ExitCode {
    nibmul::cli::main()
}
