fn main() -> std::process::ExitCode {
    servetune::cli::main()
}
