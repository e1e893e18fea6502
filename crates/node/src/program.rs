//! Asking one of the host's programs, such as a plugin or a helper.

use std::process::{Output, Stdio};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

/// Gives it `input`, and kills it after `limit`. Where its standard error goes is the caller's choice.
pub(crate) async fn run(
    mut command: Command,
    input: &str,
    limit: Duration,
) -> Result<Output, String> {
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
        Ok(output) => output.map_err(|error| error.to_string()),
        Err(_) => Err(format!("it did not end within {limit:?}")),
    }
}
