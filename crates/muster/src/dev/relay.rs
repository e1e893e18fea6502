//! Copies a task's output to ours, with the task's name before each line.

use std::sync::atomic::{AtomicUsize, Ordering};

use console::{Color, Style};
use muster_api::client::{self, Call, Client};
use muster_api::view::AllocationStub;
use tokio::task::JoinSet;

use crate::output;

/// A longer line is printed in pieces.
const MAX_LINE_BYTES: usize = 64 << 10;
const COLOURS: [Color; 5] = [
    Color::Cyan,
    Color::Green,
    Color::Magenta,
    Color::Blue,
    Color::Yellow,
];

static STARTED: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Relay(JoinSet<()>);

impl Relay {
    /// Starts from the first byte of each log, so it does not matter how late it is called.
    pub(super) fn start(client: &Client, allocation: &AllocationStub, task: &str) -> Self {
        let label = output::printable(&format!("{}/{task}", allocation.name));
        let style =
            Style::new().fg(COLOURS[STARTED.fetch_add(1, Ordering::Relaxed) % COLOURS.len()]);
        let log = client
            .in_namespace(&allocation.namespace)
            .logs(&allocation.id);
        let log = log
            .with("task", task)
            .with("plain", true)
            .with("follow", true);
        let mut copies = JoinSet::new();
        for (kind, style, to) in [
            ("stdout", style.clone(), output::write as fn(&[u8])),
            ("stderr", style.for_stderr(), output::write_to_stderr),
        ] {
            let log = log.clone().with("type", kind).with("origin", "start");
            let lines = Lines::new(format!("{} ", style.apply_to(format!("{label} |"))));
            let lost = format!("some of the {kind} of {label} is missing");
            copies.spawn(async move {
                if let Err(error) = copy(log, lines, to).await {
                    output::warn(&format!("{lost}: {error}"));
                }
            });
        }
        Self(copies)
    }

    /// Waits until all is printed. The logs end once the task is dead.
    pub(super) async fn finish(&mut self) {
        while self.0.join_next().await.is_some() {}
    }
}

async fn copy(log: Call<()>, mut lines: Lines, to: fn(&[u8])) -> Result<(), client::Error> {
    let mut chunks = log.stream().await?;
    while let Some(chunk) = chunks.next().await? {
        let text = lines.feed(&chunk);
        // A pager that has stopped reading must not hold up the cluster's threads.
        tokio::task::block_in_place(|| to(&text));
    }
    to(&lines.rest());
    Ok(())
}

/// Holds a line back until it is whole, so that tasks do not write into each other's.
struct Lines {
    prefix: String,
    unfinished: Vec<u8>,
}

impl Lines {
    fn new(prefix: String) -> Self {
        Self {
            prefix,
            unfinished: Vec::new(),
        }
    }

    fn feed(&mut self, chunk: &[u8]) -> Vec<u8> {
        let mut text = Vec::new();
        for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
            self.unfinished.extend_from_slice(piece);
            if piece.ends_with(b"\n") || self.unfinished.len() >= MAX_LINE_BYTES {
                text.append(&mut self.rest());
            }
        }
        text
    }

    fn rest(&mut self) -> Vec<u8> {
        let line = std::mem::take(&mut self.unfinished);
        if line.is_empty() {
            return line;
        }
        [
            self.prefix.as_bytes(),
            line.strip_suffix(b"\n").unwrap_or(&line),
            b"\n",
        ]
        .concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_come_out_whole_and_the_last_needs_no_end() {
        let mut lines = Lines::new("t | ".into());
        assert_eq!(lines.feed(b"one\n\ntw"), b"t | one\nt | \n");
        assert_eq!(lines.feed(b"o\nthree"), b"t | two\n");
        assert_eq!(lines.rest(), b"t | three\n");
        assert_eq!(lines.rest(), b"");
    }
}
