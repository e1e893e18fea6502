//! What the user hands over besides flags: files, standard input and answers to questions.

use std::io;
use std::path::Path;

use miette::{Diagnostic, IntoDiagnostic, Result, bail};
use muster_jobspec::{Error, Source};

use crate::output;

/// `-` stands for standard input.
pub(crate) fn source(path: &Path) -> Result<Source> {
    if path == "-" {
        return Ok(Source::from_reader("<stdin>", io::stdin())?);
    }
    Ok(Source::read(path)?)
}

/// For a file that may hold secrets: the error's place and help, with `message` and without the line.
pub(crate) fn without_excerpt(error: &Error, message: &str) -> Error {
    let (text, own) = (error.to_plain_text(), error.to_string());
    let place = text.split_once(own.as_str()).map_or("", |(place, _)| place);
    let bare = Error::new(format!("{place}{message}"));
    match Diagnostic::help(error) {
        Some(help) => bare.with_help(help.to_string()),
        None => bare,
    }
}

/// The answer is empty if standard input has ended.
pub(crate) fn ask(question: &str) -> Result<String> {
    output::write_to_stderr(output::printable(&format!("{question} ")).as_bytes());
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).into_diagnostic()?;
    Ok(answer.trim().to_lowercase())
}

pub(crate) fn agrees(question: &str) -> Result<bool> {
    Ok(matches!(
        ask(&format!("{question} [y/N]"))?.as_str(),
        "y" | "yes"
    ))
}

/// Asks before acting on something that the user has not named in full.
pub(crate) fn confirm(question: &str) -> Result<()> {
    if !agrees(question)? {
        bail!(
            help = "give the whole ID, or -yes",
            "not confirmed; nothing was changed"
        );
    }
    Ok(())
}
