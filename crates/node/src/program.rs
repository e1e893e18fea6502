//! Asking one of the host's programs, such as a plugin or a helper.

use std::process::{Output, Stdio};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ProgramError {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("it did not end within {0:?}")]
    TimedOut(Duration),
    /// With the program's own words.
    #[error("{0}")]
    Failed(String),
}

/// Gives it `input`, and kills it after `limit`. Where its standard error goes is the caller's choice.
pub(crate) async fn run(
    mut command: Command,
    input: &str,
    limit: Duration,
) -> Result<Output, ProgramError> {
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    command.kill_on_drop(true);
    let finish = async {
        let mut child = command.spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // One that does not read its input says why in its output.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
        child.wait_with_output().await
    };
    match tokio::time::timeout(limit, finish).await {
        Ok(output) => output.map_err(ProgramError::Io),
        Err(_) => Err(ProgramError::TimedOut(limit)),
    }
}
