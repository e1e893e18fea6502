//! `muster alloc exec`.

use std::process::ExitCode;

use clap::Args;
use miette::Result;
use muster_api::client::Client;

use super::files::Target;
use crate::lookup;
use crate::session::Streams;

#[derive(Args)]
pub(crate) struct Exec {
    #[command(flatten)]
    target: Target,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
    /// The task, if there are several
    #[arg(long)]
    task: Option<String>,
    #[command(flatten)]
    streams: Streams,
}

impl Exec {
    pub(super) async fn run(self, client: &Client) -> Result<ExitCode> {
        let (client, found) = self.target.resolve(client).await?;
        let given = client.allocation(&found.id).await?.task_resources;
        let names: Vec<&str> = given.keys().map(String::as_str).collect();
        let task = lookup::member("task", self.task, &names)?;
        self.streams
            .session(&found.id, &task)
            .run(&client, &self.command)
            .await
    }
}
