//! Everything that the command line prints.
//!
//! Writing never panics. Once standard output fails, [`closed`] resolves and the command winds up.

mod table;
pub(crate) mod units;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use console::Style;
use indicatif::{ProgressBar, ProgressFinish};
use miette::{GraphicalReportHandler, GraphicalTheme, IntoDiagnostic};
use serde::Serialize;
use tokio::sync::SetOnce;

pub(crate) use table::{Pairs, Table, row};

/// What a shell reports for a process that a closed pipe ended.
const BROKEN_PIPE_EXIT: u8 = 141;

static WRITE_FAILURE: SetOnce<io::Error> = SetOnce::const_new();

/// Like `println!`, with control characters made harmless.
macro_rules! say {
    () => { $crate::output::write(b"\n") };
    ($($format:tt)+) => { $crate::output::say_in(&console::Style::new(), &format!($($format)+)) };
}
pub(crate) use say;

pub(crate) fn say_in(style: &Style, text: &str) {
    write(format!("{}\n", style.apply_to(printable(text))).as_bytes());
}

pub(crate) fn heading(title: &str) {
    say!();
    say_in(&Style::new().bold(), title);
}

/// Writes bytes as they are: a file's contents, a task's output, JSON.
pub(crate) fn write(bytes: &[u8]) {
    let mut stdout = io::stdout().lock();
    if let Err(error) = stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        let _ = WRITE_FAILURE.set(error);
    }
}

pub(crate) fn write_to_stderr(bytes: &[u8]) {
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(bytes);
}

pub(crate) fn warn(text: &str) {
    if !text.trim().is_empty() {
        let label = console::style("Warning:").yellow().for_stderr();
        write_to_stderr(format!("{label} {}\n", printable(text.trim())).as_bytes());
    }
}

pub(crate) fn json(value: &impl Serialize) -> miette::Result<()> {
    let mut text = Vec::new();
    let layout = serde_json::ser::PrettyFormatter::with_indent(b"    ");
    let mut serializer = serde_json::Serializer::with_formatter(&mut text, layout);
    value.serialize(&mut serializer).into_diagnostic()?;
    text.push(b'\n');
    write(&text);
    Ok(())
}

/// An error that points into a file gets the line and a caret; others get one plain line.
pub(crate) fn report(error: &miette::Report) {
    let mut text = String::new();
    if error.source_code().is_some() || error.related().is_some() {
        let theme = if console::colors_enabled_stderr() {
            GraphicalTheme::unicode()
        } else {
            GraphicalTheme::none()
        };
        let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false);
        let _ = handler.render_report(&mut text, error.as_ref());
    } else {
        let label = console::style("Error:").red().for_stderr();
        let causes: Vec<String> = error.chain().map(ToString::to_string).collect();
        text = format!("{label} {}\n", printable(causes.join(": ").trim_end()));
        text.extend(
            error
                .help()
                .map(|help| format!("Help: {}\n", printable(&help.to_string()))),
        );
    }
    write_to_stderr(text.as_bytes());
}

/// Resolves once standard output can no longer be written.
pub(crate) async fn closed() {
    WRITE_FAILURE.wait().await;
}

/// The exit code that lost output calls for, if any was lost.
pub(crate) fn failure(failed: ExitCode) -> Option<ExitCode> {
    let error = WRITE_FAILURE.get()?;
    if error.kind() == io::ErrorKind::BrokenPipe {
        return Some(BROKEN_PIPE_EXIT.into());
    }
    report(&miette::miette!("cannot write the output: {error}"));
    Some(failed)
}

/// Shown on a terminal only, and gone when dropped.
pub(crate) fn spinner(message: &str) -> ProgressBar {
    if !io::stdout().is_terminal() {
        return ProgressBar::hidden();
    }
    let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    spinner.set_message(printable(message));
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

/// Escapes whatever could steer a terminal, but for line ends and tabs.
pub(crate) fn printable(text: &str) -> String {
    let reorders =
        |character| matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut safe = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '\n' | '\t' => safe.push(character),
            _ if character.is_control() || reorders(character) => {
                safe.extend(character.escape_default())
            }
            _ => safe.push(character),
        }
    }
    safe
}
