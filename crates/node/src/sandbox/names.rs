//! A task's host name, and how it looks up others.

use std::fs::{self, Permissions};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;

use muster_model::allocation::Allocation;
use muster_model::environment::Environment;
use muster_model::id::AllocId;
use muster_model::job::Dns;
use muster_model::node::Fingerprint;

use super::Sandbox;
use crate::config::Config;
use crate::files::{self, FileError, PRIVATE, failed};
use crate::host;
use crate::process::Mount;

const RESOLVER: &str = "/etc/resolv.conf";
/// The servers behind systemd's stub on the loopback address.
const UPSTREAM_RESOLVER: &str = "/run/systemd/resolve/resolv.conf";

#[derive(Default)]
pub(crate) struct Names {
    pub(crate) hostname: Option<String>,
    pub(crate) dns: Dns,
    /// Lines of `/etc/hosts`: an address and a name.
    pub(crate) hosts: Vec<(String, String)>,
    own_network: bool,
}

pub(super) fn hostname(
    config: &Config,
    node: &Fingerprint,
    allocation: &Allocation,
) -> Option<String> {
    let name = &allocation.group().own_network()?.hostname;
    (!name.is_empty()).then(|| super::group_environment(config, node, allocation).interpolate(name))
}

impl Names {
    /// `environment` is the task's. It fills in `dns`, but not the host name, which the group shares.
    pub(crate) fn of(
        config: &Config,
        node: &Fingerprint,
        allocation: &Allocation,
        sandbox: Option<&Sandbox>,
        environment: &Environment<'_>,
    ) -> Self {
        let mut networks = allocation.group().networks.iter();
        let dns = networks.find_map(|network| network.dns.as_deref());
        let mut dns = dns.cloned().unwrap_or_default();
        for list in [&mut dns.servers, &mut dns.searches, &mut dns.options] {
            list.iter_mut()
                .for_each(|text| *text = environment.interpolate(text));
        }
        let hostname = hostname(config, node, allocation);
        // The engine names a container after the start of its id.
        let holder =
            sandbox.and_then(|sandbox| Some(sandbox.holder.as_ref()?.get(..12)?.to_owned()));
        let address = sandbox.and_then(|sandbox| Some(sandbox.address?.to_string()));
        Self {
            hosts: Vec::from_iter(address.zip(hostname.clone().or(holder))),
            hostname,
            dns,
            own_network: sandbox.is_some(),
        }
    }

    /// Writes the files that have to differ from the host's.
    pub(crate) fn mounts(
        &self,
        config: &Config,
        id: AllocId,
        task: &str,
    ) -> Result<Vec<Mount>, FileError> {
        let directory = super::path(config, id, "names").join(task);
        let write = |name: &str, text: String| {
            let path = directory.join(name);
            files::create_dir(&directory, PRIVATE)?;
            fs::write(&path, text)
                .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o644)))
                .map_err(failed("write", &path))?;
            Ok(Mount::new(path, format!("/etc/{name}"), false))
        };
        let resolver = self.resolver().map(|text| write("resolv.conf", text));
        let hosts = (!self.hosts.is_empty()).then(|| {
            let lines = self.hosts.iter().map(|(ip, name)| format!("{ip} {name}\n"));
            let local = "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n";
            write("hosts", local.to_owned() + &lines.collect::<String>())
        });
        resolver.into_iter().chain(hosts).collect()
    }

    fn resolver(&self) -> Option<String> {
        let mut of_host = host::read(RESOLVER);
        let is_local = |text: &str| {
            let servers = values(text, "nameserver");
            servers
                .iter()
                .all(|server| server.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()))
        };
        if self.own_network && is_local(&of_host) && !is_local(&host::read(UPSTREAM_RESOLVER)) {
            of_host = host::read(UPSTREAM_RESOLVER);
        } else if self.dns == Dns::default() {
            return None;
        }
        Some(resolver(&self.dns, &of_host))
    }
}

fn values(resolver: &str, key: &str) -> Vec<String> {
    let lines = resolver.lines().map(str::split_whitespace);
    let own = lines.filter_map(|mut words| (words.next() == Some(key)).then_some(words));
    own.flatten().map(String::from).collect()
}

/// What the job leaves out is the host's.
fn resolver(dns: &Dns, of_host: &str) -> String {
    let chosen = |given: &Vec<String>, key| match given.is_empty() {
        true => values(of_host, key),
        false => given.clone(),
    };
    let servers = chosen(&dns.servers, "nameserver").into_iter();
    let mut text: String = servers
        .map(|server| format!("nameserver {server}\n"))
        .collect();
    for (given, key) in [(&dns.searches, "search"), (&dns.options, "options")] {
        let words = chosen(given, key);
        if !words.is_empty() {
            text += &format!("{key} {}\n", words.join(" "));
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_fills_in_what_the_job_leaves_out() {
        let dns = Dns {
            servers: vec!["192.0.2.1".into(), "192.0.2.2".into()],
            ..Dns::default()
        };
        assert_eq!(
            resolver(&dns, "# own\nnameserver 192.0.2.9\nsearch a\tb\n"),
            "nameserver 192.0.2.1\nnameserver 192.0.2.2\nsearch a b\n"
        );
    }
}
