//! Rewrites a command line in Go's style (`-flag`, `-flag value`, `-flag=false`) into clap's.

use std::ffi::OsString;

use clap::{Arg, ArgAction, Command};
use muster_model::text;

/// Top-level words that stand for a subcommand.
const SHORTCUTS: [(&str, &str); 11] = [
    ("start", "job"),
    ("action", "job"),
    ("run", "job"),
    ("stop", "job"),
    ("plan", "job"),
    ("validate", "job"),
    ("inspect", "job"),
    ("init", "job"),
    ("logs", "alloc"),
    ("fs", "alloc"),
    ("exec", "alloc"),
];

/// Nomad's flags that ask for more detail, or about features that cannot be present here.
/// Scripts pass them freely, so a command that has no use for one lets it by.
const MOOT_FLAGS: [&str; 4] = ["verbose", "stats", "policy-override", "global"];

/// Only words in a flag's place are touched: a flag's value, and all after `--`, stay as they are.
pub(crate) fn normalize(
    root: &mut Command,
    arguments: impl IntoIterator<Item = OsString>,
) -> Vec<OsString> {
    root.build();
    let mut words = expand_shortcut(arguments.into_iter().collect()).into_iter();
    let mut rewritten: Vec<OsString> = words.next().into_iter().collect();
    let (mut command, mut arguments) = (&*root, 0);
    while let Some(word) = words.next() {
        if word == "--" {
            rewritten.push(word);
            rewritten.extend(words);
            break;
        }
        let Some((name, value)) = word.to_str().and_then(split_flag) else {
            let below = command.find_subcommand(&word);
            let mut positions = command.get_positionals().skip(arguments);
            if below.is_none() && positions.next().is_some_and(Arg::is_trailing_var_arg_set) {
                // The rest is another program's command line.
                rewritten.extend(["--".into(), word].into_iter().chain(words));
                break;
            }
            (command, arguments) = below.map_or((command, arguments + 1), |below| (below, 0));
            rewritten.push(word);
            continue;
        };
        let Some((flag, spelling)) = find_flag(command, name) else {
            if MOOT_FLAGS.contains(&name) && find_flag(command, "address").is_some() {
                continue;
            }
            // With two dashes clap names the whole word, and suggests a near one.
            rewritten.push(format!("--{name}").into());
            continue;
        };
        let is_switch = matches!(flag.get_action(), ArgAction::SetTrue);
        let wants_next = flag.get_action().takes_values() && !flag.is_require_equals_set();
        match (value, value.and_then(text::parse_bool)) {
            (_, Some(true)) if is_switch => rewritten.push(spelling),
            (_, Some(false)) if is_switch => rewritten.retain(|earlier| *earlier != spelling),
            (Some(value), _) => rewritten.push(join(spelling, Some(value.into()))),
            (None, _) if wants_next => rewritten.push(join(spelling, words.next())),
            (None, _) => rewritten.push(spelling),
        }
    }
    rewritten
}

/// Makes an `Option<bool>` take `-flag`, `-flag=true` and `-flag=false`.
pub(crate) fn optional_bool(flag: Arg) -> Arg {
    flag.num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .value_name("BOOL")
        .value_parser(parse_bool)
}

/// For flags that take `NAME=VALUE`.
pub(crate) fn assignment(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
        _ => Err("write it as NAME=VALUE"),
    }
}

#[derive(Debug, thiserror::Error)]
#[error("write true or false")]
pub(crate) struct NotBool;

pub(crate) fn parse_bool(written: &str) -> Result<bool, NotBool> {
    text::parse_bool(written).ok_or(NotBool)
}

fn expand_shortcut(mut words: Vec<OsString>) -> Vec<OsString> {
    let first = words.get(1).and_then(|word| word.to_str());
    if matches!(first, Some("-v" | "-version" | "--version")) {
        words[1] = "version".into();
    } else if let Some((_, group)) = SHORTCUTS.iter().find(|(word, _)| Some(*word) == first) {
        words.insert(1, group.into());
    }
    words
}

/// `None` for what is not a flag, such as `-` and `-1`.
fn split_flag(word: &str) -> Option<(&str, Option<&str>)> {
    let rest = word.strip_prefix("--").or(word.strip_prefix('-'))?;
    if !rest.starts_with(|first: char| first.is_ascii_alphabetic()) {
        return None;
    }
    Some(match rest.split_once('=') {
        Some((name, value)) => (name, Some(value)),
        None => (rest, None),
    })
}

fn find_flag<'a>(command: &'a Command, name: &str) -> Option<(&'a Arg, OsString)> {
    command.get_arguments().find_map(|flag| {
        let aliases = flag.get_all_aliases().unwrap_or_default();
        if flag.get_long() == Some(name) || aliases.contains(&name) {
            return Some((flag, format!("--{}", flag.get_long()?).into()));
        }
        let is_short = flag.get_short()?.to_string() == name;
        is_short.then(|| (flag, format!("-{name}").into()))
    })
}

fn join(mut flag: OsString, value: Option<OsString>) -> OsString {
    if let Some(value) = value {
        flag.push("=");
        flag.push(value);
    }
    flag
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(typed: &str, expected: &str) {
        let run = Command::new("run")
            .arg(Arg::new("detach").long("detach").action(ArgAction::SetTrue))
            .arg(Arg::new("var").long("var"))
            .arg(Arg::new("lines").short('n'));
        let mut root = Command::new("muster").subcommand(Command::new("job").subcommand(run));
        let words = format!("muster {typed}");
        let rewritten = normalize(&mut root, words.split(' ').map(OsString::from));
        assert_eq!(rewritten[1..].join(" ".as_ref()), expected);
    }

    #[test]
    fn one_dash_is_as_good_as_two() {
        check(
            "job run -detach f --var a=b",
            "job run --detach f --var=a=b",
        );
        check("job run -n 5 --n=6 -help", "job run -n=5 -n=6 --help");
    }

    #[test]
    fn a_switch_takes_true_and_false() {
        check("job run -detach=true", "job run --detach");
        check("job run -detach -detach=false f", "job run f");
    }

    #[test]
    fn values_and_arguments_are_left_alone() {
        check("job run -var -detach - -1", "job run --var=-detach - -1");
        check("job run -- -detach", "job run -- -detach");
    }

    #[test]
    fn shortcuts_expand_only_in_first_place() {
        check("run -detach run", "job run --detach run");
    }
}
