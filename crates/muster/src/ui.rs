//! `muster ui`.

use std::process::{Command, Stdio};

use clap::Args;
use miette::{Result, bail};
use muster_api::client::Client;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::connection::Connection;
use crate::output::{self, say};
use crate::{lookup, status};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

#[derive(Args)]
pub(crate) struct Ui {
    /// A job, an allocation or a node, by its id or a prefix of it
    id: Option<String>,
    /// Only print the address
    #[arg(long)]
    show_url: bool,
    #[command(flatten)]
    pub connection: Connection,
}

impl Ui {
    pub(crate) async fn run(&self, client: &Client) -> Result<()> {
        let page = match &self.id {
            Some(prefix) => page_of(client, prefix).await?,
            None => String::new(),
        };
        let url = format!("{}/ui/{page}", client.address());
        say!("{url}");
        if !self.show_url {
            // The opener may last as long as the browser does, so it is not waited for.
            let mut opener = Command::new("xdg-open");
            opener
                .arg(&url)
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            if let Err(error) = opener.spawn() {
                output::warn(&format!(
                    "cannot run xdg-open, so open the address yourself: {error}"
                ));
            }
        }
        Ok(())
    }
}

async fn page_of(client: &Client, prefix: &str) -> Result<String> {
    let escaped = |text: &str| utf8_percent_encode(text, ESCAPED).to_string();
    Ok(match status::find(client, prefix).await? {
        ("jobs", id) => {
            let (client, _) = lookup::job(client, &id).await?;
            let namespace = client.namespace().unwrap_or("default");
            format!("jobs/{}@{}", escaped(&id), escaped(namespace))
        }
        ("allocs", id) => format!("allocations/{}", escaped(&id)),
        ("nodes", id) => format!("clients/{}", escaped(&id)),
        _ => bail!("{prefix:?} is not a job, an allocation or a node"),
    })
}
