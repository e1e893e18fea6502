//! Running a command inside a container.

use std::time::Duration;

use bollard::Docker;
use bollard::container::LogOutput;
use bollard::errors::Error;
use bollard::exec::{StartExecOptions, StartExecResults};
use bollard::models::ExecConfig;
use bollard::query_parameters::ResizeExecOptions;
use futures::{FutureExt, StreamExt, stream};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::Engine;
use crate::host;
use crate::process::command::{Command, OutputChunk, Session};

/// The engine ends the output a moment before it knows the exit status.
const STATUS_PAUSE: Duration = Duration::from_millis(20);
const STATUS_ATTEMPTS: usize = 500;

pub(super) async fn begin(
    engine: &Engine,
    container: &str,
    command: Command,
) -> Result<Session, Error> {
    let client = engine.client()?;
    let config = ExecConfig {
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        tty: Some(command.terminal),
        cmd: Some(command.words),
        ..Default::default()
    };
    let id = client.create_exec(container, config).await?.id;
    let running = Running {
        client: client.clone(),
        id: id.clone(),
        container: Some(container.into()),
    };
    let options = StartExecOptions {
        tty: command.terminal,
        ..Default::default()
    };
    let StartExecResults::Attached { output, input } =
        client.start_exec(&id, Some(options)).await?
    else {
        return Err(std::io::Error::other("the engine did not attach to the command").into());
    };
    let pieces = output.scan((), |(), read| {
        std::future::ready(read.ok().map(|each| match each {
            LogOutput::StdErr { message } => OutputChunk::Stderr(message),
            other => OutputChunk::Stdout(other.into_bytes()),
        }))
    });
    let end = stream::once(running.status()).filter_map(std::future::ready);
    let resize = move |rows: u16, columns: u16| {
        let (client, id, h, w) = (client.clone(), id.clone(), rows.into(), columns.into());
        async move { drop(client.resize_exec(&id, ResizeExecOptions { h, w }).await) }.boxed()
    };
    Ok(Session {
        input,
        output: pieces.chain(end).boxed(),
        resize: Box::new(resize),
    })
}

struct Running {
    client: Docker,
    id: String,
    /// `None` once the command is known to have ended.
    container: Option<String>,
}

impl Running {
    async fn status(mut self) -> Option<OutputChunk> {
        for _ in 0..STATUS_ATTEMPTS {
            let found = self.client.inspect_exec(&self.id).await.ok()?;
            if let (Some(false), Some(code)) = (found.running, found.exit_code) {
                self.container = None;
                return Some(OutputChunk::Exited(code.try_into().ok()?));
            }
            tokio::time::sleep(STATUS_PAUSE).await;
        }
        None
    }
}

impl Drop for Running {
    /// The engine has no way to end a command, but it tells the process's id.
    fn drop(&mut self) {
        let (client, id) = (self.client.clone(), std::mem::take(&mut self.id));
        let (Some(container), Ok(runtime)) =
            (self.container.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        runtime.spawn(async move {
            let found = client.inspect_exec(&id).await.ok()?;
            let pid = found
                .pid
                .filter(|pid| *pid > 0 && found.running == Some(true))?;
            // If the agent runs in a container itself, that id is some other process's here.
            let is_inside = host::read(format!("/proc/{pid}/cgroup")).contains(&container);
            let pid = Pid::from_raw(pid.try_into().ok().filter(|_| is_inside)?);
            killpg(pid, Signal::SIGKILL)
                .or_else(|_| kill(pid, Signal::SIGKILL))
                .ok()
        });
    }
}
