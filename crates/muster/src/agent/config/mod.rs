//! Nomad's agent configuration. Every key is acted on, warned about, or refused by name.

mod addresses;
mod batch_systems;
mod kubernetes;
mod plugins;
mod rules;
mod security;
mod settings;
mod unused;
mod upkeep;
mod value;

use std::fs;
use std::path::{Path, PathBuf};

use miette::{Result, miette};
use muster_jobspec::config::{self, Entry, Node, Value};
use muster_jobspec::{Error, Source};
use muster_model::suggest::did_you_mean;

pub(super) use settings::Settings;

use self::value::{Field, Problem};
use crate::input::without_excerpt;

/// Merges a file, or a directory's `.hcl` and `.json` files in order of name, into `settings`.
pub(super) fn read(path: &Path, settings: &mut Settings) -> Result<()> {
    for file in files_of(path)? {
        merge(&Source::read(&file)?, &file, settings)?;
        settings.node.plugins.exec.hidden.push(file);
    }
    // A hidden file comes to light when an editor replaces it, but a hidden directory does not.
    // Tasks need the top directories, such as /etc.
    let directory = path.canonicalize().ok().filter(|path| path.is_dir());
    let own = directory.filter(|directory| directory.iter().count() > 2);
    settings.node.plugins.exec.hidden.extend(own);
    Ok(())
}

impl Settings {
    /// Keeps the agent's data and credentials out of the host's directories that `exec` tasks see.
    pub(crate) fn hide_from_tasks(&mut self) {
        let hidden = &mut self.node.plugins.exec.hidden;
        hidden.push(self.security.tls.key_file.clone());
        hidden.extend(self.data_dir.clone());
        hidden.extend(
            [&self.node.consul.tls, &self.node.vault.tls]
                .into_iter()
                .filter_map(|tls| tls.client_key.clone()),
        );
        let clusters = self.kubernetes.values();
        hidden.extend(clusters.filter_map(|cluster| cluster.kubeconfig.clone()));
    }
}

/// Sets one key from a flag, by the same rule as from a file.
pub(super) fn set(key: &str, text: String, settings: &mut Settings) -> Result<(), Problem> {
    let node = Node {
        span: 0..0,
        value: Value::Text(text),
    };
    settings.refusals.remove(key);
    let rule = rules::find(key).ok_or_else(|| Problem::Invalid("no such setting".into()))?;
    let node = settings.resolved.resolve(key, &node)?;
    rule(settings, Field::new(&node, ""))
}

fn files_of(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let unreadable = |error| miette!("cannot read {}: {error}", path.display());
    let mut files = Vec::new();
    for entry in fs::read_dir(path).map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        let name = entry.file_name().to_string_lossy().into_owned();
        // Editors keep their drafts and locks under such names.
        let hidden = name.starts_with(['.', '#']);
        if !hidden && (name.ends_with(".hcl") || name.ends_with(".json")) && !entry.path().is_dir()
        {
            files.push(entry.path());
        }
    }
    files.sort();
    Ok(files)
}

fn merge(source: &Source, file: &Path, settings: &mut Settings) -> Result<()> {
    let mut walk = Walk {
        source,
        file,
        settings,
        labels: Vec::new(),
    };
    let root = config::parse(source).map_err(|error| discreet(source, error))?;
    walk.block(&root, "", "")
}

/// A cloud discovery string may hold credentials, so no line of a file with one is shown.
fn discreet(source: &Source, error: Error) -> Error {
    match source.text().contains("provider=") {
        true => without_excerpt(&error, &error.to_string()),
        false => error,
    }
}

struct Walk<'a> {
    source: &'a Source,
    file: &'a Path,
    settings: &'a mut Settings,
    /// Of the blocks that it is in, outermost first.
    labels: Vec<String>,
}

impl Walk<'_> {
    /// `prefix` is the block's path with a dot after it. A label stands in it as `*`.
    fn block(&mut self, node: &Node, prefix: &str, label: &str) -> Result<()> {
        let entries = Field::new(node, label).entries().map_err(|problem| {
            let message = format!("{}: {}", prefix.trim_end_matches('.'), problem);
            discreet(self.source, self.source.error(node.span.clone(), message))
        })?;
        for entry in entries {
            let known = |key| keys_in(prefix).any(|each| each == key);
            if known(entry.key.as_str()) && entry.key != "*" {
                self.entry(entry, &format!("{prefix}{}", entry.key), label)?;
            } else if known("*") {
                self.labels.push(entry.key.clone());
                self.entry(entry, &format!("{prefix}*"), &entry.key)?;
                self.labels.pop();
            } else {
                return Err(self.unknown(entry, prefix));
            }
        }
        Ok(())
    }

    fn entry(&mut self, entry: &Entry, path: &str, label: &str) -> Result<()> {
        let field = Field::new(&entry.node, label);
        let outcome = match rules::find(path) {
            _ if matches!(entry.node.value, Value::Null) => Ok(()),
            Some(rule) => {
                self.settings.refusals.remove(path);
                let resolved = self.settings.resolved.resolve(path, &entry.node);
                resolved.and_then(|node| rule(self.settings, Field::new(&node, label)))
            }
            None if let Some(it) =
                batch_systems::read(self.settings, path, &self.labels, field) =>
            {
                it
            }
            None => match unused::judge(path, field) {
                Some(outcome) => outcome,
                None if path == kubernetes::BLOCK => {
                    match kubernetes::declare(self.settings, label) {
                        Ok(_) => return self.block(&entry.node, &format!("{path}."), label),
                        Err(problem) => Err(problem),
                    }
                }
                None => return self.block(&entry.node, &format!("{path}."), label),
            },
        };
        let labelled = |name: String, label: &String| name.replacen('*', label, 1);
        let name = self.labels.iter().fold(path.into(), labelled);
        let located = |why| {
            let message = format!("{name}: {why}");
            discreet(
                self.source,
                self.source.error(entry.key_span.clone(), message),
            )
        };
        match outcome {
            Ok(()) => {}
            Err(Problem::Invalid(why)) => return Err(located(why).into()),
            Err(Problem::Refused(why)) => {
                // A later file, or a flag, may still override it.
                self.settings
                    .refusals
                    .insert(path.into(), located(why).into());
            }
            Err(Problem::Ignored(why)) => {
                let warning = format!("{}: {name}: {why}", self.file.display());
                self.settings.warnings.push(warning);
            }
        }
        Ok(())
    }

    fn unknown(&self, entry: &Entry, prefix: &str) -> miette::Report {
        let place = match prefix.trim_end_matches(['.', '*']) {
            "" => "the agent's configuration".into(),
            block => format!("`{block}`"),
        };
        let message = format!("{:?} is not a setting of {place}", entry.key);
        let error = discreet(
            self.source,
            self.source.error(entry.key_span.clone(), message),
        );
        let elsewhere = || {
            let path = paths().find(|path| path.rsplit('.').next() == Some(&entry.key))?;
            Some(format!("there is a setting `{path}`"))
        };
        match did_you_mean(&entry.key, keys_in(prefix)).or_else(elsewhere) {
            Some(hint) => error.with_help(hint).into(),
            None => error.into(),
        }
    }
}

fn paths() -> impl Iterator<Item = &'static str> {
    (rules::paths().chain(unused::paths())).chain(batch_systems::paths())
}

fn keys_in(prefix: &str) -> impl Iterator<Item = &'static str> {
    paths().filter_map(move |path| path.strip_prefix(prefix)?.split('.').next())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const SERVER: &str = "data_dir = \"/data\"\nserver { enabled = true }\n";

    fn load(files: &[&str]) -> Result<Settings> {
        let mut settings = Settings::default();
        for text in [SERVER].iter().chain(files) {
            let source = Source::new("agent.hcl", *text);
            merge(&source, "agent.hcl".as_ref(), &mut settings)?;
        }
        settings.check()
    }

    fn complaint(text: &str) -> String {
        let error = load(&[text]).err().expect(text);
        let help = error.help().map(|help| help.to_string());
        format!("{error} {}", help.unwrap_or_default())
    }

    #[test]
    fn later_files_override_values_and_add_to_collections() {
        let first = r#"
            bind_addr = "0.0.0.0"
            server { heartbeat_grace = "1m" }
            client {
              servers = ["a"]
              meta { rack = "r1" }
              host_volume "certs" { path = "/" }
            }"#;
        let second = r#"{"bind_addr": "127.0.0.2", "plugin": [{"raw_exec": {"config": {"enabled": true}}}],
            "client": {"servers": ["::1"], "meta": {"row": 4}}}"#;
        let settings = load(&[first, second]).unwrap();
        assert_eq!(settings.http_address().to_string(), "127.0.0.2:4646");
        assert_eq!(settings.server.heartbeats.grace, Duration::from_mins(1));
        assert_eq!(settings.node.servers, ["a:4647", "[::1]:4647"]);
        assert_eq!(settings.node.meta.values().collect::<Vec<_>>(), ["r1", "4"]);
        assert_eq!(settings.node.host_volumes["certs"].path, "/");
        assert!(settings.node.raw_exec && settings.warnings.is_empty());
    }

    #[test]
    fn what_is_wrong_or_unsafe_is_named() {
        for (text, expected) in [
            ("client { enabeld = true }", "did you mean \"enabled\"?"),
            (
                "bootstrap_expect = 1",
                "there is a setting `server.bootstrap_expect`",
            ),
            (
                "ports { http = 70000 }",
                "ports.http: must be a whole number from 0 to 65535",
            ),
            (
                "server { heartbeat_grace = \"soon\" }",
                "server.heartbeat_grace: ",
            ),
            ("# old Mac\racl { enabled = 2 }\r", "acl.enabled: "),
            ("tls { rpc = true }", "tls.ca_file"),
            ("tls { rpc_upgrade_mode = true }", "tls.rpc_upgrade_mode: "),
            ("bind_addr = \"0.0.0.0\"", "allow_insecure_network"),
            (
                "acl { enabled = true }\naddresses { rpc = \"192.0.2.1\" }",
                "192.0.2.1:4647 without tls.http and tls.rpc",
            ),
            (
                "server { bootstrap_expect = 30 }",
                "server.bootstrap_expect: ",
            ),
            ("server { retry_join = [\"provider=aws\"] }", "discovery"),
            ("advertise { rpc = \"0.0.0.0\" }", "advertise.rpc: "),
            ("client { min_dynamic_port = 40000 }", "min_dynamic_port"),
            ("kubernetes \"a/b\" {}", "kubernetes.a/b: must be up to"),
            ("kubernetes \"default\" {}", "muster's own nodes"),
            ("kubernetes \"k\" { kubeconfg = \"\" }", "\"kubeconfig\"?"),
            ("kubernetes \"k\" { namespace = \"a/b\" }", "k.namespace: "),
            ("slurm \"hpc\" {}", "slurm \"hpc\": job_dir is required"),
            ("slurm \"a b\" { job_dir = \"/j\" }", "cannot name a pool"),
            (
                "slurm \"h\" { job_dir = \"/%j\" }",
                "slurm.h.job_dir: must not",
            ),
            (
                "slurm \"h\" { jobdir = \"/j\" }",
                "did you mean \"job_dir\"?",
            ),
            ("slurm \"h\" {}\npbs \"h\" {}", "has this name already"),
            (
                "pbs \"h\" {\njob_dir = \"/j\"\nssh {}\n}",
                "ssh.host is required",
            ),
            (
                "pbs \"h\" {\nssh { host = \"-oProxyCommand=x\" }\n}",
                "pbs.h.ssh.host: ",
            ),
            (
                "pbs \"h\" {\njob_dir = \"/j\"\nusers { a = \"root\" }\n}",
                "allow_root",
            ),
            (
                "slurm \"h\" {\njob_dir = \"/j\"\npool \"p\" {}\n}",
                "pool \"p\": partition is required",
            ),
            (
                "slurm \"h\" {\npool \"p\" { options = [\"--part=x\"] }\n}",
                "slurm.h.pool.p.options: option \"--part=x\" (--partition) is not allowed",
            ),
        ] {
            assert!(complaint(text).contains(expected), "{}", complaint(text));
        }
    }

    #[test]
    fn addresses_may_be_templates_and_host_names() {
        let text = r#"
            bind_addr = "{{ GetInterfaceIP \"^lo$\" }}"
            addresses { http = "localhost" }
            advertise { rpc = "{{ GetAllInterfaces | include \"flags\" \"loopback\" | sort \"type,-name\" | limit 1 | attr \"address\" }}:5000" }
            client { network_interface = "{{ GetAllInterfaces | include \"network\" \"127.0.0.0/8\" | attr \"name\" }}" }"#;
        let settings = load(&[text]).unwrap();
        assert_eq!(settings.server.rpc_address.to_string(), "127.0.0.1:4647");
        assert_eq!(
            settings.server.servers.rpc_address.unwrap(),
            "127.0.0.1:5000"
        );
        assert_eq!(settings.node.network_interface.unwrap(), "lo");
        let missing = r#"bind_addr = "{{ GetInterfaceIP \"^absent$\" }}""#;
        assert!(complaint(missing).contains("bind_addr: this machine has no such address"));
        assert!(load(&[missing, "bind_addr = \"127.0.0.1\""]).is_ok());
    }

    #[test]
    fn a_cloud_discovery_string_is_never_shown() {
        for text in [
            r#"server { retry_join = ["provider=aws secret_access_key=hush"] }"#,
            r#"server { retry_jion = ["provider=aws secret_access_key=hush"] }"#,
            r#"client { servers = ["provider=aws secret_access_key=hush" }"#,
        ] {
            let error = load(&[text]).err().expect(text);
            assert!(error.source_code().is_none(), "{text}");
            let said = complaint(text);
            assert!(
                said.starts_with("agent.hcl:1:") && !said.contains("hush"),
                "{said}"
            );
        }
    }

    #[test]
    fn a_setting_without_effect_warns_unless_it_is_off() {
        let text = "consul { auto_advertise = false }\nvault { token = \"hush\" }";
        let warnings = load(&[text]).unwrap().warnings;
        assert_eq!(
            warnings,
            ["agent.hcl: vault.token: muster does not act on this setting"]
        );
    }
}
