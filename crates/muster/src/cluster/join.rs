//! `cluster join`: a new node trades a join token for its certificate and its configuration.

use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use clap::Args;
use miette::{IntoDiagnostic, Result, bail, ensure, miette};
use muster_api::client::{Client, TlsOptions};
use muster_api::transport::{Certificate, NewKey, Role, Subject};
use muster_api::view::{EnrolRequest, Enrolment};
use serde_json::json;
use tokio::runtime::Builder;

use super::files::{CA, CERTIFICATE, CONFIGURATION, INSTEAD_OF_PACKAGED, KEY, PACKAGED};
use super::member::{Member, common_configuration, host_name};
use super::tokens::Invitation;
use crate::connection::from_environment;
use crate::output::say;
use crate::private_file::write;

const TOKEN_VARIABLE: &str = "MUSTER_JOIN_TOKEN";
const MAX_TOKEN_BYTES: u64 = 16 << 10;
const PACKAGED_TEXT: &str = include_str!("../../../../deploy/package/muster.hcl");

#[derive(Args)]
pub(crate) struct Join {
    /// The join token, or - to read it from standard input [env: MUSTER_JOIN_TOKEN]
    token: Option<String>,
    /// The node's name [default: the one that it had, or else the machine's]
    #[arg(long, value_parser = host_name)]
    name: Option<String>,
    /// Listen on this address, so that other nodes can fetch disks directly [default: loopback only]
    #[arg(long, value_name = "IP")]
    bind: Option<IpAddr>,
    /// The node's HTTP port
    #[arg(long, default_value_t = 4646, value_parser = clap::value_parser!(u16).range(1..=65533))]
    port: u16,
    /// The node's datacenter [default: the leader's]
    #[arg(long, value_name = "NAME")]
    dc: Option<String>,
    /// A server's HTTP address [default: the one at which the token was made]
    #[arg(long, value_name = "URL")]
    address: Option<String>,
    /// A certificate to show, where the servers have verify_https_client
    #[arg(long, value_name = "FILE", requires = "client_key")]
    client_cert: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "client_cert")]
    client_key: Option<PathBuf>,
    /// Where to write the agent's files. A configuration that is there already is kept
    #[arg(long, default_value = "/etc/muster.d", value_name = "DIR")]
    config_dir: PathBuf,
    /// Where the agent will keep its data
    #[arg(long, default_value = "/var/lib/muster", value_name = "DIR")]
    data_dir: PathBuf,
    /// Then run the agent, in place of this command
    #[arg(long)]
    run: bool,
}

impl Join {
    pub(super) fn run(self) -> Result<ExitCode> {
        let (invitation, name) = (self.invitation()?, self.name()?);
        let [config, data] = [&self.config_dir, &self.data_dir]
            .map(|directory| path::absolute(directory).into_diagnostic());
        let (config, data) = (config?, data?);
        ensure!(
            self.bind.is_none_or(|ip| !ip.is_unspecified()),
            "-bind must be one of this machine's addresses"
        );
        ensure!(
            self.dc.as_ref().is_none_or(
                |dc| !dc.is_empty() && !dc.contains(|c: char| c == '*' || c.is_control())
            ),
            "-dc must not be empty, or contain `*` or a control character"
        );
        if let Some(earlier) =
            earlier_subject(&config).filter(|_| config.join(CONFIGURATION).exists())
        {
            ensure!(
                earlier.agent == name,
                help = "leave out -name, or delete that directory and the data directory to make a new node",
                "{} holds the files of {}",
                config.display(),
                earlier.agent
            );
        }
        // Before a use of the token is spent.
        let draft = (fs::create_dir_all(&config).and_then(|()| tempfile::tempdir_in(&config)))
            .map_err(|error| miette!("cannot write in {}: {error}", config.display()))?;
        let key = NewKey::generate()?;
        let request = EnrolRequest {
            secret: invitation.secret.clone(),
            node: name.clone(),
            address: (self
                .bind
                .or_else(|| earlier_address(&config))
                .map(|ip| ip.to_string()))
            .unwrap_or_default(),
            public_key: key.public,
        };
        let runtime = Builder::new_current_thread()
            .enable_all()
            .build()
            .into_diagnostic()?;
        let enrolment = runtime.block_on(self.enrol(&invitation, &request, draft.path()))?;
        drop(draft);
        write(&config, CA, &enrolment.authorities)?;
        write(&config, KEY, &key.private)?;
        write(&config, CERTIFICATE, &enrolment.certificate)?;
        if !config.join(CONFIGURATION).exists() {
            write(
                &config,
                CONFIGURATION,
                &self.configuration(&name, &invitation.region, &enrolment, (&config, &data)),
            )?;
        }
        disarm_packaged_configuration(&config)?;
        say!(
            "{name} may enter the pool {}. Its files are in {}.",
            enrolment.pool,
            config.display()
        );
        if self.run {
            let mut agent = Command::new(env::current_exe().into_diagnostic()?);
            bail!(
                "cannot run the agent: {}",
                agent
                    .args(["agent", "-config"])
                    .arg(&config)
                    .env_remove(TOKEN_VARIABLE)
                    .exec()
            );
        }
        say!(
            "Start it with `systemctl restart muster`, or:\n  muster agent -config {}",
            config.display()
        );
        Ok(ExitCode::SUCCESS)
    }

    fn invitation(&self) -> Result<Invitation> {
        match self
            .token
            .clone()
            .or_else(|| from_environment(TOKEN_VARIABLE))
            .as_deref()
        {
            None => bail!("give a join token: `muster cluster token create` makes one"),
            Some("-") => {
                let mut bytes = Vec::new();
                io::stdin()
                    .take(MAX_TOKEN_BYTES)
                    .read_to_end(&mut bytes)
                    .into_diagnostic()?;
                muster_model::text::decode(&bytes)
                    .into_diagnostic()?
                    .parse()
            }
            Some(token) => token.parse(),
        }
    }

    fn name(&self) -> Result<String> {
        let machine = nix::unistd::gethostname()
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase();
        let earlier = earlier_subject(&self.config_dir).map(|subject| subject.agent);
        host_name(self.name.as_ref().or(earlier.as_ref()).unwrap_or(&machine))
            .map_err(|why| miette!(help = "give -name", "{why}"))
    }

    /// The secret goes only to one who proves to be a server, under the authority that the token names.
    async fn enrol(
        &self,
        invitation: &Invitation,
        request: &EnrolRequest,
        draft: &Path,
    ) -> Result<Enrolment> {
        let address = self.address.as_ref().unwrap_or(&invitation.address);
        ensure!(
            address.starts_with("https://"),
            "-address must begin with https://"
        );
        let own = TlsOptions {
            client_cert: self.client_cert.clone(),
            client_key: self.client_key.clone(),
            ..TlsOptions::default()
        };
        let stranger = Client::with_tls(
            address,
            &TlsOptions {
                skip_verify: true,
                ..own.clone()
            },
        )?;
        let offered = Certificate::all_in(&stranger.authorities().await?.certificates);
        let Some(authority) = offered
            .iter()
            .find(|each| each.id() == invitation.authority)
        else {
            bail!(
                "{address} is not of the cluster that made this token, or that has rotated its authority since"
            );
        };
        write(draft, CA, &authority.pem())?;
        let server_name = Some(Role::Server.certificate_name(&invitation.region));
        let server = Client::with_tls(
            address,
            &TlsOptions {
                ca_cert: Some(draft.join(CA)),
                server_name,
                ..own
            },
        )?;
        Ok(server.enrol(request).await?)
    }

    fn configuration(
        &self,
        name: &str,
        region: &str,
        enrolment: &Enrolment,
        directories: (&Path, &Path),
    ) -> String {
        let ip = self.bind.unwrap_or(Ipv4Addr::LOCALHOST.into());
        let member = Member {
            name: name.into(),
            address: Some((ip, self.port).into()),
        };
        let datacenter = self.dc.as_ref().unwrap_or(&enrolment.datacenter);
        format!(
            "{}}}\n\nclient {{\n  enabled   = true\n  node_pool = {}\n  servers   = {}\n}}\n",
            common_configuration(&member, (region, datacenter), directories),
            json!(enrolment.pool),
            json!(enrolment.servers),
        )
    }
}

/// A machine that joins again keeps its configuration, and so its name and the address that it listens on.
fn earlier_subject(directory: &Path) -> Option<Subject> {
    let text = fs::read_to_string(directory.join(CERTIFICATE)).ok()?;
    Some(Certificate::all_in(&text).pop()?.subject)
}

fn earlier_address(directory: &Path) -> Option<IpAddr> {
    let mut addresses = earlier_subject(directory)?
        .names
        .into_iter()
        .filter_map(|name| name.parse().ok());
    addresses.find(|ip: &IpAddr| *ip != Ipv4Addr::LOCALHOST)
}

/// It would make the node a server too. An operator's own version of it is left alone.
fn disarm_packaged_configuration(directory: &Path) -> Result<()> {
    if fs::read_to_string(directory.join(PACKAGED)).is_ok_and(|found| found == PACKAGED_TEXT) {
        write(directory, PACKAGED, INSTEAD_OF_PACKAGED)?;
    }
    Ok(())
}
