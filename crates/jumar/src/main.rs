//! The `jumar` command.

fn main() -> std::process::ExitCode {
    jumar::command_line()
}
