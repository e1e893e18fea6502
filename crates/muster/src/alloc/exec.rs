//! `muster alloc exec`.

use std::io::{self, IsTerminal, Read, Write};
use std::process::ExitCode;

use clap::Args;
use console::Term;
use miette::{IntoDiagnostic, Result, miette};
use muster_api::client::Client;
use muster_api::exec::{Chunk, Frame, Receiver, Sender, Size};
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Duration, sleep};

use super::files::Target;
use crate::flags::optional_bool;
use crate::lookup;

/// Proxies close connections that are silent for long.
const HEARTBEAT: Duration = Duration::from_secs(10);
const READ_BYTES: usize = 32 << 10;

#[derive(Args)]
#[command(
    mut_arg("input", optional_bool),
    mut_arg("terminal", crate::flags::optional_bool)
)]
pub(crate) struct Exec {
    #[command(flatten)]
    target: Target,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
    /// The task, if there are several
    #[arg(long)]
    task: Option<String>,
    /// Pass standard input on [default: true]
    #[arg(short)]
    input: Option<bool>,
    /// Give the command a terminal [default: if this command has one]
    #[arg(short)]
    terminal: Option<bool>,
}

impl Exec {
    pub(super) async fn run(self, client: &Client) -> Result<ExitCode> {
        let (client, found) = self.target.resolve(client).await?;
        let given = client.allocation(&found.id).await?.task_resources;
        let names: Vec<&str> = given.keys().map(String::as_str).collect();
        let task = lookup::member("task", self.task, &names)?;
        let input = self.input.unwrap_or(true);
        let at_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
        let terminal = self.terminal.unwrap_or(input && at_terminal);
        let call = client
            .exec(&found.id)
            .with("task", task)
            .with("tty", terminal);
        let command = serde_json::to_string(&self.command).into_diagnostic()?;
        let (mut sender, receiver) = call.with("command", command).converse().await?;
        let _raw = terminal.then(RawMode::enter);
        let talk = async {
            // The other side says why it has stopped listening.
            let _ = talk(&mut sender, input, terminal).await;
            std::future::pending().await
        };
        tokio::select! {
            code = listen(receiver) => code,
            never = talk => never,
        }
    }
}

async fn listen(mut receiver: Receiver) -> Result<ExitCode> {
    let write = |stream: &mut dyn Write, chunk: Option<Chunk>| {
        let data = chunk.unwrap_or_default().data;
        stream.write_all(&data).and_then(|()| stream.flush())
    };
    while let Some(frame) = receiver.receive().await.into_diagnostic()? {
        let written =
            write(&mut io::stdout(), frame.stdout).and(write(&mut io::stderr(), frame.stderr));
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(ExitCode::FAILURE);
            }
            other => other.into_diagnostic()?,
        }
        if let Some(status) = frame.result {
            return Ok(u8::try_from(status.exit_code).map_or(ExitCode::FAILURE, ExitCode::from));
        }
    }
    Err(miette!("the session ended before the command did"))
}

async fn talk(sender: &mut Sender, input: bool, terminal: bool) -> Result<()> {
    let mut resized = signal(SignalKind::window_change()).into_diagnostic()?;
    let size = || {
        let (height, width) = Term::stdout().size();
        terminal.then_some(Size { height, width })
    };
    let mut chunks = read_input(input);
    let mut frame = Frame {
        tty_size: size(),
        ..Frame::default()
    };
    loop {
        sender
            .send(&std::mem::take(&mut frame))
            .await
            .into_diagnostic()?;
        tokio::select! {
            Some(chunk) = chunks.recv() => frame.stdin = Some(chunk),
            _ = resized.recv() => frame.tty_size = size(),
            () = sleep(HEARTBEAT) => {}
        }
    }
}

/// On a thread that nothing waits for, because a read of standard input cannot be cancelled.
fn read_input(wanted: bool) -> mpsc::Receiver<Chunk> {
    let (sender, chunks) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = vec![0; READ_BYTES];
        loop {
            let read = wanted.then(|| io::stdin().read(&mut buffer).unwrap_or(0));
            let length = read.unwrap_or(0);
            if sender.blocking_send(Chunk::of(&buffer[..length])).is_err() || length == 0 {
                return;
            }
        }
    });
    chunks
}

/// While it lasts, every key goes to the command, Ctrl-C included.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Option<Self> {
        let before = tcgetattr(io::stdin()).ok()?;
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        tcsetattr(io::stdin(), SetArg::TCSANOW, &raw).ok()?;
        Some(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}
