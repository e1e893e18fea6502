//! A command inside a task, joined to this process's own streams.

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

use crate::flags::optional_bool;

/// Proxies close connections that are silent for long.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(10);
const READ_BYTES: usize = 32 << 10;

/// What becomes of our standard input.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum InputMode {
    Unused,
    Plain,
    /// Each piece follows its length in eight bytes, and a length of 0 ends it. So the command can tell its end from a
    /// broken connection.
    Framed,
}

/// The flags that say how a command is joined to this process's streams.
#[derive(Args)]
#[command(mut_args = |flag| if ["input", "terminal"].contains(&flag.get_id().as_str()) {
    optional_bool(flag)
} else {
    flag
})]
pub(crate) struct Streams {
    /// Pass standard input on [default: true]
    #[arg(short)]
    input: Option<bool>,
    /// Give the command a terminal [default: if this command has one]
    #[arg(short)]
    terminal: Option<bool>,
}

impl Streams {
    pub(crate) fn session<'a>(&self, allocation: &'a str, task: &'a str) -> Session<'a> {
        let input = self.input.unwrap_or(true);
        let at_terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
        Session {
            allocation,
            task,
            input: if input {
                InputMode::Plain
            } else {
                InputMode::Unused
            },
            terminal: self.terminal.unwrap_or(input && at_terminal),
        }
    }
}

pub(crate) struct Session<'a> {
    pub(crate) allocation: &'a str,
    pub(crate) task: &'a str,
    pub(crate) input: InputMode,
    pub(crate) terminal: bool,
}

impl Session<'_> {
    pub(crate) async fn open(
        &self,
        client: &Client,
        command: &[String],
    ) -> Result<(Sender, Receiver)> {
        let call = client
            .exec(self.allocation)
            .with("task", self.task)
            .with("tty", self.terminal);
        let command = serde_json::to_string(command).into_diagnostic()?;
        Ok(call.with("command", command).converse().await?)
    }

    pub(crate) async fn run(&self, client: &Client, command: &[String]) -> Result<ExitCode> {
        let (mut sender, receiver) = self.open(client, command).await?;
        let _raw = self.terminal.then(RawMode::enter);
        let talk = async {
            // The other side says why it has stopped listening.
            let _ = talk(&mut sender, self.input, self.terminal).await;
            std::future::pending().await
        };
        tokio::select! {
            code = listen(receiver) => code.map(ExitCode::from),
            never = talk => never,
        }
    }
}

/// Copies the command's output, and gives its exit status.
pub(crate) async fn listen(mut receiver: Receiver) -> Result<u8> {
    let write = |stream: &mut dyn Write, chunk: Option<Chunk>| {
        let data = chunk.unwrap_or_default().data;
        stream.write_all(&data).and_then(|()| stream.flush())
    };
    while let Some(frame) = receiver.receive().await.into_diagnostic()? {
        let written =
            write(&mut io::stdout(), frame.stdout).and(write(&mut io::stderr(), frame.stderr));
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(1);
            }
            other => other.into_diagnostic()?,
        }
        if let Some(status) = frame.result {
            return Ok(u8::try_from(status.exit_code).unwrap_or(1));
        }
    }
    Err(miette!("the session ended before the command did"))
}

async fn talk(sender: &mut Sender, input: InputMode, terminal: bool) -> Result<()> {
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
fn read_input(mode: InputMode) -> mpsc::Receiver<Chunk> {
    let (sender, chunks) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = vec![0; READ_BYTES];
        loop {
            let read =
                (mode != InputMode::Unused).then(|| io::stdin().read(&mut buffer).unwrap_or(0));
            let length = read.unwrap_or(0);
            let mut chunk = Chunk::of(&buffer[..length]);
            if mode == InputMode::Framed {
                chunk.data.splice(..0, (length as u64).to_be_bytes());
            }
            if sender.blocking_send(chunk).is_err() || length == 0 {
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
