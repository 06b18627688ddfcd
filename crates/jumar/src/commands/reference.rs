//! Writes `docs/cli.md` from the commands' own definitions, and checks that the page is current.

use clap::{Arg, Command, CommandFactory};

use super::Cli;

const INTRODUCTION: &str = "\
# Commands and flags

This page has what `jumar COMMAND --help` prints. A flag overrides the environment, which overrides a
[config file](mindie-config.md). [vLLM's flags](flags.md) has those that are ignored or refused.

<!-- Generated. After changing a flag, run: UPDATE_EXPECT=1 cargo test --lib reference -->
";

fn usage(arg: &Arg) -> String {
    let short = arg.get_short().map_or(String::new(), |short| format!("-{short}, "));
    format!("`{short}{}`", arg.to_string().replace(['<', '>'], ""))
}

fn meaning(arg: &Arg) -> String {
    let mut text = arg.get_help().map(ToString::to_string).unwrap_or_default();
    if arg.get_action().takes_values() {
        let values = arg.get_possible_values();
        let shown = values.iter().filter(|value| !value.is_hide_set());
        let names: Vec<_> = shown.map(|value| format!("`{}`", value.get_name())).collect();
        text.extend((!names.is_empty()).then(|| format!(" [values: {}]", names.join(", "))));
        let default = arg.get_default_values().first();
        text.extend(default.map(|value| format!(" [default: {}]", value.display())));
    }
    text.replace('*', r"\*").replace('|', r"\|")
}

fn arguments(command: &Command) -> impl Iterator<Item = &Arg> {
    command.get_arguments().filter(|arg| !arg.is_hide_set() && arg.get_id() != "help")
}

/// A table for each heading of `args`.
fn tables(args: &[&Arg]) -> String {
    let mut headings = Vec::new();
    for heading in args.iter().map(|arg| arg.get_help_heading()) {
        headings.extend((!headings.contains(&heading)).then_some(heading));
    }
    let table = |heading: Option<&str>| {
        let own = args.iter().filter(|arg| arg.get_help_heading() == heading);
        let rows = own.map(|arg| format!("| {} | {} |\n", usage(arg), meaning(arg)));
        let heading = heading.unwrap_or("Argument");
        format!("\n| {heading} | Meaning |\n| --- | --- |\n{}", rows.collect::<String>())
    };
    headings.into_iter().map(table).collect()
}

/// A command's section. It only names the flags that mean what they do for `serve`.
fn section(command: &Command, serve: &Command) -> String {
    let is_serves = |arg: &&Arg| {
        let is_same = |its: &Arg| (usage(its), meaning(its)) == (usage(arg), meaning(arg));
        command.get_name() != serve.get_name() && arguments(serve).any(is_same)
    };
    let (shared, own): (Vec<_>, Vec<_>) = arguments(command).partition(is_serves);
    let name = |arg: &&Arg| arg.get_long().map_or(usage(arg), |long| format!("`--{long}`"));
    let shared = match shared.len() {
        0 => String::new(),
        all if all == arguments(serve).count() => "\nIt takes all the flags of `serve`.\n".into(),
        _ => format!("\nAs for `serve`: {}.\n", Vec::from_iter(shared.iter().map(name)).join(", ")),
    };
    let about = command.get_about().expect("every command has a summary");
    format!("\n## jumar {}\n\n{about}.\n{shared}{}", command.get_name(), tables(&own))
}

#[test]
fn the_reference_page_is_current() {
    let mut cli = Cli::command().disable_help_subcommand(true);
    cli.build();
    let serve = cli.find_subcommand("serve").unwrap();
    let commands = cli.get_subcommands().filter(|command| !command.is_hide_set());
    let sections: String = commands.map(|command| section(command, serve)).collect();
    expect_test::expect_file!["../../../../docs/cli.md"]
        .assert_eq(&(INTRODUCTION.to_owned() + &sections));
}
