fn main() -> std::process::ExitCode {
    ksr::cli::main()
}
