//! `cluster init` and `cluster add`: the certificates, keys and configuration files of a secure cluster.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use miette::{IntoDiagnostic, Result, WrapErr, bail, ensure, miette};
use muster_api::identity::hash_secret;
use muster_api::transport::{Authority, NewKey, Role, Subject};
use muster_model::id::AccessorId;
use muster_model::time::Span;

use super::files::{
    ADMIN, AGENTS, AUTHORITY, AuthorityFiles, CA, CA_KEY, CERTIFICATE, CONFIGURATION,
    INSTEAD_OF_PACKAGED, KEY, PACKAGED, ROSTER, VARIABLES_KEY,
};
use super::member::{Member, Placement, Roster, host_name};
use crate::output::say;
use crate::output::units::now;
use crate::private_file::write;

#[derive(Args)]
pub(crate) struct Members {
    /// Where the cluster's files are
    directory: PathBuf,
    /// A server and its HTTP address; RPC and serf take the next two ports. May be repeated
    #[arg(long, value_name = "NAME=IP[:PORT]")]
    server: Vec<Member>,
    /// A node; without an address it listens on loopback only. May be repeated
    #[arg(long, value_name = "NAME[=IP[:PORT]]")]
    node: Vec<Member>,
    /// How long these certificates last, unless the servers renew them
    #[arg(long, default_value_t = 365, value_parser = clap::value_parser!(i64).range(1..=3650))]
    days: i64,
}

#[derive(Args)]
pub(crate) struct Init {
    #[command(flatten)]
    members: Members,
    /// The cluster's region
    #[arg(long, default_value = "global", value_parser = host_name)]
    region: String,
    /// The agents' datacenter
    #[arg(long, default_value = "dc1", value_name = "NAME")]
    dc: String,
    /// A further name under which users reach the servers; may be repeated
    #[arg(long, value_name = "NAME", value_parser = host_name)]
    dns_name: Vec<String>,
    /// Where each machine will have its agent's files
    #[arg(long, default_value = "/etc/muster.d", value_name = "DIR")]
    config_dir: PathBuf,
    /// Where each machine will keep its agent's data
    #[arg(long, default_value = "/var/lib/muster", value_name = "DIR")]
    data_dir: PathBuf,
    /// Let the agents run from where their files are written, all on this machine
    #[arg(long, conflicts_with_all = ["config_dir", "data_dir"])]
    in_place: bool,
}

impl Init {
    /// The directory appears whole or not at all.
    pub(super) fn run(self) -> Result<()> {
        let target = path::absolute(&self.members.directory).into_diagnostic()?;
        let name = target.display();
        self.check(&target)?;
        let unwritable = |error| miette!("cannot write {name}: {error}");
        let parent = target.parent().unwrap_or(&target);
        fs::create_dir_all(parent).map_err(unwritable)?;
        let draft = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o711))
            .tempdir_in(parent)
            .map_err(unwritable)?;

        let token = AccessorId::from_bits(rand::random()).to_string();
        let (own, authority) = (draft.path().join(AUTHORITY), Authority::create()?);
        let variables_key = BASE64_STANDARD.encode(rand::random::<[u8; 32]>());
        write(&own, CA, &authority.certificate)?;
        write(&own, CA_KEY, &authority.key)?;
        write(&own, VARIABLES_KEY, &format!("{variables_key}\n"))?;
        save(&own, &self.roster(&target, &token))?;
        let roster = self.members.add_to(draft.path())?;

        let admin = draft.path().join(ADMIN);
        let address = format!("https://{}", roster.server_ports(0)[0]);
        let ca = target.join(ADMIN).join(CA);
        let exports = [
            ("ADDR", address),
            ("CACERT", ca.display().to_string()),
            ("TOKEN", token),
        ];
        let exports =
            exports.map(|(key, value)| format!("export NOMAD_{key}={}\n", for_shell(&value)));
        write(&admin, CA, &authority.certificate)?;
        write(&admin, "env.sh", &exports.concat())?;
        fs::rename(draft.path(), &target).map_err(unwritable)?;

        say!("Wrote {name}. Keep {AUTHORITY}/ and {ADMIN}/ off the cluster's machines.\n");
        let directory = self.members.directory.display();
        let config = self.config_dir.display();
        if self.in_place {
            say!("Start each agent:\n  muster agent -config {directory}/{AGENTS}/NAME");
        } else {
            say!(
                "Copy {AGENTS}/NAME to {config} on each machine, and start there:\n  muster agent -config {config}"
            );
        }
        say!(
            "Then, with the management token:\n  . {directory}/{ADMIN}/env.sh\n  muster node status"
        );
        say!("Further nodes join with `muster cluster token create`.");
        Ok(())
    }

    fn check(&self, target: &Path) -> Result<()> {
        let name = target.display();
        ensure!(
            fs::read_dir(target).map_or(!target.exists(), |mut entries| entries.next().is_none()),
            help = "to add machines to a cluster, use `muster cluster add`",
            "{name} exists already"
        );
        ensure!(
            !self.members.server.is_empty(),
            "a cluster needs a server: give -server NAME=IP"
        );
        ensure!(
            !self.dc.is_empty() && !self.dc.contains(|c: char| c == '*' || c.is_control()),
            "-dc must not be empty, or contain `*` or a control character"
        );
        for path in [target, &self.config_dir, &self.data_dir] {
            let usable = path.is_absolute() && path.to_str().is_some();
            ensure!(
                usable,
                "{} must be an absolute path in UTF-8",
                path.display()
            );
        }
        Ok(())
    }

    fn roster(&self, target: &Path, token: &str) -> Roster {
        let hash = hash_secret(token.as_bytes()).0;
        Roster {
            region: self.region.clone(),
            datacenter: self.dc.clone(),
            dns_names: self.dns_name.clone(),
            placement: match self.in_place {
                true => Placement::InPlace(target.join(AGENTS)),
                false => Placement::Installed {
                    config: self.config_dir.clone(),
                    data: self.data_dir.clone(),
                },
            },
            initial_token_hash: hash.map(|byte| format!("{byte:02x}")).concat(),
            bootstrap_expect: self.members.server.len(),
            servers: Vec::new(),
            nodes: Vec::new(),
        }
    }
}

impl Members {
    pub(super) fn run(self) -> Result<()> {
        self.add_to(&self.directory)?;
        for member in self.server.iter().chain(&self.node) {
            say!(
                "Wrote {}",
                self.directory.join(AGENTS).join(&member.name).display()
            );
        }
        say!("An agent that is running takes up its new certificate on SIGHUP.");
        Ok(())
    }

    fn add_to(&self, directory: &Path) -> Result<Roster> {
        let (own, files) = (directory.join(AUTHORITY), AuthorityFiles::of(directory));
        let roster = serde_json::from_str(&files.read(ROSTER)?).into_diagnostic();
        let mut roster: Roster =
            roster.wrap_err(format!("cannot use {}", own.join(ROSTER).display()))?;
        let (pair, authority) = files.current()?;
        let (ca, variables_key) = (files.bundle()?, files.read(VARIABLES_KEY)?);
        for (member, role) in self.enrol(&mut roster)? {
            let (home, key) = (
                directory.join(AGENTS).join(&member.name),
                NewKey::generate()?,
            );
            let subject = Subject {
                agent: member.name.clone(),
                names: roster.certificate_names(&member, role),
                pool: None,
            };
            let certificate =
                authority.issue(&subject, &key.public, now(), Span::hours(24 * self.days))?;
            write(&home, CA, &ca)?;
            write(&home, KEY, &key.private)?;
            write(&home, CERTIFICATE, &certificate)?;
            if role == Role::Server {
                write(&home, CA_KEY, &pair.key)?;
            }
            // These two may have been edited since.
            if role == Role::Server && !home.join(VARIABLES_KEY).exists() {
                write(&home, VARIABLES_KEY, &variables_key)?;
            }
            if !home.join(CONFIGURATION).exists() {
                write(&home, CONFIGURATION, &roster.configuration(&member, role))?;
                write(&home, PACKAGED, INSTEAD_OF_PACKAGED)?;
            }
        }
        save(&own, &roster)?;
        Ok(roster)
    }

    /// Puts the new members on the roster, and returns all that were named as it has them.
    fn enrol(&self, roster: &mut Roster) -> Result<Vec<(Member, Role)>> {
        let servers = self.server.iter().map(|member| (member, Role::Server));
        let nodes = self.node.iter().map(|member| (member, Role::Client));
        let mut named: Vec<(Member, Role)> = Vec::new();
        for (member, role) in servers.chain(nodes) {
            let name = &member.name;
            let (alike, others) = match role {
                Role::Server => (&mut roster.servers, &roster.nodes),
                Role::Client => (&mut roster.nodes, &roster.servers),
            };
            let mut rivals = others.iter().chain(named.iter().map(|(member, _)| member));
            ensure!(
                rivals.all(|it| it.name != *name),
                "two agents are called {name:?}"
            );
            let mut all = others.iter().chain(&*alike).filter(|it| it.name != *name);
            if let Some(other) = all.find(|it| it.shares_a_port_with(member)) {
                bail!(
                    "{name:?} and {:?} would share a port; each takes three",
                    other.name
                );
            }
            match alike.iter().find(|it| it.name == *name) {
                Some(known) if member.address.is_none() || member == known => {
                    named.push((known.clone(), role));
                }
                Some(_) => bail!("{name:?} has another address; to renew it, give only its name"),
                None if role == Role::Server && member.address.is_none() => {
                    bail!("the server {name:?} needs an address: write -server {name}=IP");
                }
                None => {
                    alike.push(member.clone());
                    named.push((member.clone(), role));
                }
            }
        }
        ensure!(!named.is_empty(), "give -server or -node");
        Ok(named)
    }
}

fn save(directory: &Path, roster: &Roster) -> Result<()> {
    let json = serde_json::to_string_pretty(roster).into_diagnostic()?;
    write(directory, ROSTER, &format!("{json}\n"))
}

fn for_shell(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
