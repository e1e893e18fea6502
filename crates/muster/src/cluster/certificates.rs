//! `cluster status`, `adopt`, `rotate` and `revoke`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use hyper::StatusCode;
use miette::{Result, bail, ensure};
use muster_api::client::{Call, Client, Error};
use muster_api::transport::Authority;
use muster_api::view::{LifetimeRequest, TrustStatus};
use muster_model::time::Span;
use serde::de::IgnoredAny;

use super::files::AuthorityFiles;
use crate::connection::Connection;
use crate::listing::Format;
use crate::output::units::{date, parse_span, roughly};
use crate::output::{self, Table, heading, row, say};
use crate::tables::or_dash;

const POLL: Duration = Duration::from_millis(250);
const SHORT_ID: usize = 12;

fn short(id: &str) -> &str {
    id.get(..SHORT_ID).unwrap_or(id)
}

#[derive(Args)]
pub(crate) struct Status {
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    pub(super) connection: Connection,
}

impl Status {
    pub(super) async fn run(&self, client: &Client) -> Result<()> {
        self.format.show(client.trust(), print_status).await
    }
}

fn print_status(status: TrustStatus) {
    match status.trouble.is_empty() {
        true => say!(
            "The servers renew certificates, which last {}.",
            roughly(status.lifetime)
        ),
        false => output::warn(&format!("no certificate is renewed: {}", status.trouble)),
    }
    heading("Authorities");
    let rows = (status.authorities.iter())
        .map(|each| row![short(&each.id), each.state, date(each.expiry)]);
    Table::new("ID|State|Expires", rows).print_or("None");
    heading("Agents");
    let rows = status.agents.iter().map(|agent| {
        let expiry = agent.expiry.map(date).unwrap_or_default();
        row![
            agent.name,
            agent.role,
            or_dash(short(&agent.authority)),
            or_dash(&expiry),
            agent.state
        ]
    });
    Table::new("Name|Role|Authority|Expires|State", rows).print();
    if !status.revoked.is_empty() {
        heading("Revoked");
        let rows = status
            .revoked
            .iter()
            .map(|each| row![each.agent, date(each.time)]);
        Table::new("Agent|Certificates up to", rows).print();
    }
}

#[derive(Args)]
pub(crate) struct Adopt {
    /// Where `cluster init` wrote the cluster's files
    directory: PathBuf,
    /// How long certificates are to last; they are renewed about half way [default: as before, at first 365d]
    #[arg(long, value_name = "DURATION", value_parser = parse_span)]
    lifetime: Option<Span>,
    #[command(flatten)]
    pub(super) connection: Connection,
}

impl Adopt {
    pub(super) async fn run(&self, client: &Client) -> Result<()> {
        let (pair, _) = AuthorityFiles::of(&self.directory).current()?;
        check_encrypted(client)?;
        if let Some(lifetime) = self.lifetime {
            muster_model::trust::check_lifetime(lifetime)
                .map_err(|why| miette::miette!("-lifetime: {why}"))?;
        }
        client.adopt_authority(&pair).await?;
        if let Some(lifetime) = self.lifetime {
            client
                .set_certificate_lifetime(&LifetimeRequest { lifetime })
                .await?;
        }
        say!(
            "The servers now renew certificates, and nodes can join by token. See `muster cluster status`."
        );
        Ok(())
    }
}

fn check_encrypted(client: &Client) -> Result<()> {
    ensure!(
        client.address().starts_with("https://"),
        help = "run `. DIRECTORY/admin/env.sh` first",
        "the authority's key is sent only to an https:// address, and {} is none",
        client.address()
    );
    Ok(())
}

#[derive(Args)]
#[command(
    after_help = "Between the two steps, give everyone who uses the API the new admin/ca.pem."
)]
pub(crate) struct Rotate {
    /// Where `cluster init` wrote the cluster's files
    directory: PathBuf,
    /// The second step: renew every certificate under the new authority, and retire the old one
    #[arg(long)]
    finish: bool,
    /// How long to wait for agents that are not ready
    #[arg(long, default_value = "1m", value_name = "DURATION", value_parser = parse_span, requires = "finish")]
    timeout: Span,
    /// After that time, go on without the nodes that are not ready. They will have to join again
    #[arg(long, requires = "finish")]
    force: bool,
    #[command(flatten)]
    pub(super) connection: Connection,
}

impl Rotate {
    pub(super) async fn run(&self, client: &Client) -> Result<()> {
        let files = AuthorityFiles::of(&self.directory);
        check_encrypted(client)?;
        match self.finish {
            true => self.complete(client, &files).await,
            false => self.begin(client, &files).await,
        }
    }

    async fn begin(&self, client: &Client, files: &AuthorityFiles) -> Result<()> {
        let (current, authority) = files.current()?;
        let known = client.trust().await?.authorities;
        match known.first() {
            None => drop(client.adopt_authority(&current).await?),
            Some(signing) if signing.id == authority.certificate.id() => {}
            Some(_) => bail!(
                help = "if a rotation was interrupted, finish it with -finish",
                "the authority in {} is not the one that signs for this cluster",
                self.directory.display()
            ),
        }
        ensure!(
            known.iter().all(|each| each.state != "previous"),
            "the last rotation is not over: add -finish"
        );
        let next = match files.next()? {
            Some((pair, _)) => pair,
            None => Authority::create()?,
        };
        files.save_next(&next)?;
        client.prepare_authority(&next).await?;
        let path = files.tell_admin(&files.bundle()?)?;
        say!(
            "The agents now learn to trust a second authority. {} has both.",
            path.display()
        );
        say!(
            "Give that file to everyone who uses the API. Then:\n  muster cluster rotate -finish {}",
            self.directory.display()
        );
        Ok(())
    }

    async fn complete(&self, client: &Client, files: &AuthorityFiles) -> Result<()> {
        if let Some((pair, next)) = files.next()? {
            self.once_ready(client.activate_authority(&next.certificate.id()))
                .await?;
            files.promote(&pair)?;
            say!("The new authority signs, and the agents renew their certificates.");
        } else {
            let known = client.trust().await?.authorities;
            let is_begun =
                known.iter().any(|each| each.state == "previous") || files.admin_trusts_two();
            ensure!(is_begun, "no rotation has been begun: leave out -finish");
        }
        let (pair, current) = files.current()?;
        self.once_ready(client.retire_authority_before(&current.certificate.id()))
            .await?;
        let path = files.tell_admin(&pair.certificate)?;
        say!(
            "The old authority is retired, and {} has only the new one. Join tokens have been deleted.",
            path.display()
        );
        Ok(())
    }

    async fn once_ready(&self, step: Call<IgnoredAny>) -> Result<()> {
        let deadline = Instant::now() + self.timeout.to_duration();
        loop {
            let error = match step.clone().await {
                Ok(_) => return Ok(()),
                Err(error) => error,
            };
            let is_early = matches!(
                error,
                Error::Refused {
                    status: StatusCode::CONFLICT,
                    ..
                }
            );
            match (is_early, Instant::now() < deadline) {
                (true, false) if self.force => {
                    step.with("force", true).await?;
                    output::warn(&error.to_string());
                    return Ok(());
                }
                (true, false) => bail!(
                    help = "start or revoke them and repeat this command, or add -force",
                    "{error}"
                ),
                (_, true) if is_early || error.is_transient() => tokio::time::sleep(POLL).await,
                _ => return Err(error.into()),
            }
        }
    }
}

#[derive(Args)]
pub(crate) struct Revoke {
    /// The agent's name; or NAME.user, with -force, for a user's certificate
    agent: String,
    /// Also if the cluster knows no node of that name
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    pub(super) connection: Connection,
}

impl Revoke {
    pub(super) async fn run(&self, client: &Client) -> Result<()> {
        client
            .revoke(&self.agent)
            .optional("force", self.force.then_some(true))
            .await?;
        say!(
            "{} is shut out. If it is a node, its work is replaced once it has missed its heartbeats. A user goes by NAME.user here.",
            self.agent
        );
        Ok(())
    }
}
