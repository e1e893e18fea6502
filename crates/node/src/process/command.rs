//! A command that runs inside a task, for an operator, a check or a change script.

use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::Process;
use crate::Cause;

const MAX_OUTPUT_BYTES: usize = 4096;

#[derive(Debug, thiserror::Error)]
pub(crate) enum CommandError {
    #[error("cannot start the command: {0}")]
    Spawn(std::io::Error),
    #[error(transparent)]
    Driver(Cause),
    #[error("the command's exit status was lost")]
    StatusLost,
    #[error("the command did not end within {0:?}")]
    TimedOut(Duration),
}

pub(crate) struct Command {
    /// The program, and its arguments.
    pub(crate) words: Vec<String>,
    pub(crate) terminal: bool,
}

pub(crate) struct Session {
    /// Shut it down and drop it to end the command's input.
    pub(crate) input: Pin<Box<dyn AsyncWrite + Send>>,
    /// Dropping this kills the command.
    pub(crate) output: BoxStream<'static, OutputChunk>,
    /// Takes the terminal's rows and columns.
    pub(crate) resize: Box<dyn Fn(u16, u16) -> BoxFuture<'static, ()> + Send + Sync>,
}

pub(crate) enum OutputChunk {
    Stdout(Bytes),
    Stderr(Bytes),
    /// The last piece, unless contact with the command was lost.
    Exited(i32),
}

pub(crate) struct Output {
    pub(crate) code: i32,
    /// The start of what it wrote to either stream.
    pub(crate) text: String,
}

impl dyn Process {
    /// Runs a command without input, and kills it after `timeout`.
    pub(crate) async fn run(
        &self,
        words: Vec<String>,
        timeout: Duration,
    ) -> Result<Output, CommandError> {
        let finish = async {
            let terminal = false;
            let mut session = self.enter(Command { words, terminal }).await?;
            let _ = session.input.shutdown().await;
            drop(session.input);
            let mut text = Vec::new();
            while let Some(piece) = session.output.next().await {
                match piece {
                    OutputChunk::Stdout(bytes) | OutputChunk::Stderr(bytes) => {
                        text.extend(bytes.iter().take(MAX_OUTPUT_BYTES - text.len()));
                    }
                    OutputChunk::Exited(code) => {
                        let text = String::from_utf8_lossy(&text).into();
                        return Ok(Output { code, text });
                    }
                }
            }
            Err(CommandError::StatusLost)
        };
        let outcome = tokio::time::timeout(timeout, finish).await;
        outcome.map_err(|_| CommandError::TimedOut(timeout))?
    }
}
