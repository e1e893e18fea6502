//! Connecting a network namespace with the plugins of the Container Network Interface.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};
use std::time::Duration;

use muster_model::allocation::Allocation;
use muster_model::id::AllocId;
use muster_model::job::Network;
use muster_model::node::Fingerprint;
use muster_model::text::without_bom;
use nix::unistd::Uid;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::config::Config;
use crate::program::ProgramError;
use crate::{host, plugins};

const VERSION: &str = "0.4.0";
const BRIDGE_PLUGINS: [&str; 5] = ["bridge", "firewall", "host-local", "loopback", "portmap"];
/// The firewall plugin sends forwarded packets through this chain first.
const ADMIN_CHAIN: &str = "NOMAD-ADMIN";
const PLUGIN_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Debug, thiserror::Error)]
pub(crate) enum CniError {
    #[error("there is no CNI plugin {plugin:?} in {path}")]
    NoPlugin { plugin: String, path: String },
    #[error("{directory} has no network {name:?}")]
    NoNetwork { directory: PathBuf, name: String },
    #[error("one of its plugins has no type")]
    Untyped,
    #[error("CNI plugin {0:?}: {1}")]
    Plugin(String, ProgramError),
    #[error("{0}: {1}")]
    Firewall(&'static str, ProgramError),
}

/// The network modes that this node provides, apart from `host`.
pub(crate) fn modes(config: &Config) -> Vec<String> {
    let settings = &config.plugins.network;
    let has = |plugin| locate(settings, plugin).is_ok();
    if !Uid::effective().is_root() || !has("loopback") {
        return Vec::new();
    }
    let bridge = BRIDGE_PLUGINS.into_iter().all(has).then_some("bridge");
    let named = configured(settings).into_keys();
    let built_in = bridge.into_iter().chain(["none"]).map(String::from);
    built_in
        .chain(named.map(|name| format!("cni/{name}")))
        .collect()
}

fn locate(settings: &plugins::Network, plugin: &str) -> Result<PathBuf, CniError> {
    let mut places = std::env::split_paths(&settings.cni_path).map(|dir| dir.join(plugin));
    let missing = || CniError::NoPlugin {
        plugin: plugin.into(),
        path: settings.cni_path.clone(),
    };
    places.find(|path| path.is_file()).ok_or_else(missing)
}

/// The operator's networks, by name. Each is a list of plugins, or a single one.
fn configured(settings: &plugins::Network) -> BTreeMap<String, Value> {
    let entries = fs::read_dir(&settings.cni_config_dir).into_iter().flatten();
    let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    files.sort_by(|a, b| b.cmp(a));
    let read = |path: PathBuf| {
        let kind = path.extension().and_then(OsStr::to_str)?;
        if !["conflist", "conf", "json"].contains(&kind) {
            return None;
        }
        let text = host::read(path);
        let list: Value = serde_json::from_str(&without_bom(&text)).ok()?;
        Some((list["name"].as_str()?.to_owned(), list))
    };
    files.into_iter().filter_map(read).collect()
}

fn bridge(settings: &plugins::Network) -> Value {
    let families = [
        (Some(&settings.subnet), "0.0.0.0/0"),
        (settings.subnet_ipv6.as_ref(), "::/0"),
    ];
    let (ranges, routes): (Vec<_>, Vec<_>) = (families.into_iter())
        .filter_map(|(subnet, all)| Some((json!([{"subnet": subnet?}]), json!({"dst": all}))))
        .unzip();
    json!({"cniVersion": VERSION, "name": settings.bridge_name, "plugins": [
        {
            "type": "bridge", "bridge": settings.bridge_name, "hairpinMode": settings.hairpin,
            "ipMasq": true, "isGateway": true, "forceAddress": true,
            "ipam": {"type": "host-local", "ranges": ranges, "routes": routes},
        },
        {"type": "firewall", "backend": "iptables", "iptablesAdminChainName": ADMIN_CHAIN},
        {"type": "portmap", "capabilities": {"portMappings": true}, "snat": true},
    ]})
}

/// All that it takes to connect one namespace, and later to undo that, whatever has been reconfigured.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Attachment {
    allocation: AllocId,
    /// Each plugin's input, in order.
    steps: Vec<Value>,
    arguments: String,
    is_bridge: bool,
    /// What the last plugin said.
    result: Value,
}

impl Attachment {
    pub(super) fn new(
        config: &Config,
        node: &Fingerprint,
        allocation: &Allocation,
        network: &Network,
    ) -> Result<Self, CniError> {
        let settings = &config.plugins.network;
        let list = match network.mode.strip_prefix("cni/") {
            Some(name) => configured(settings)
                .remove(name)
                .ok_or_else(|| CniError::NoNetwork {
                    directory: settings.cni_config_dir.clone(),
                    name: name.into(),
                })?,
            None if network.mode == "bridge" => bridge(settings),
            None => json!({"plugins": []}),
        };
        let ports = allocation.grant().ports.iter().flat_map(|port| {
            ["tcp", "udp"].map(|protocol| {
                json!({
                    "hostIP": port.address, "hostPort": port.port,
                    "containerPort": port.inner(), "protocol": protocol,
                })
            })
        });
        let ports: Value = ports.collect();
        let mut steps = list["plugins"]
            .as_array()
            .cloned()
            .unwrap_or_else(|| vec![list.clone()]);
        for step in &mut steps {
            if !step["type"].is_string() {
                return Err(CniError::Untyped);
            }
            step["name"] = list["name"].clone();
            step["cniVersion"] = list["cniVersion"].clone();
            if step["capabilities"]["portMappings"] == true {
                step["runtimeConfig"] = json!({"portMappings": ports});
            }
        }
        Ok(Self {
            allocation: allocation.id(),
            steps,
            arguments: arguments(config, node, allocation, network),
            is_bridge: network.mode == "bridge",
            result: Value::Null,
        })
    }

    /// Enough to disconnect an allocation, since the plugins find what they made by its id.
    pub(super) fn presumed_on_bridge(config: &Config, allocation: AllocId) -> Self {
        let list = bridge(&config.plugins.network);
        // `portmap` does nothing unless it is given some port.
        let any_port = json!([{"hostPort": 1, "containerPort": 1, "protocol": "tcp"}]);
        let mut steps = list["plugins"].as_array().cloned().unwrap_or_default();
        for step in &mut steps {
            step["name"] = list["name"].clone();
            step["cniVersion"] = VERSION.into();
            step["runtimeConfig"] = json!({"portMappings": any_port});
        }
        Self {
            allocation,
            steps,
            arguments: String::new(),
            is_bridge: true,
            result: Value::Null,
        }
    }

    /// Returns the namespace's address.
    pub(super) async fn add(
        &mut self,
        config: &Config,
        namespace: &Path,
    ) -> Result<Option<IpAddr>, CniError> {
        let loopback = json!({"cniVersion": VERSION, "name": "loopback", "type": "loopback"});
        self.call(config, "ADD", Some(namespace), &loopback).await?;
        for step in self.steps.clone() {
            self.result = self.call(config, "ADD", Some(namespace), &step).await?;
        }
        if self.is_bridge {
            admit_forwarded(&config.plugins.network).await?;
        }
        let addresses = self.result["ips"].as_array().into_iter().flatten();
        let address = |ip: &Value| ip["address"].as_str()?.split('/').next()?.parse().ok();
        Ok(addresses.filter_map(address).min_by_key(IpAddr::is_ipv6))
    }

    /// Each plugin gets its turn, whatever became of the others.
    pub(super) async fn delete(&self, config: &Config, namespace: Option<&Path>) {
        for step in self.steps.iter().rev() {
            if let Err(why) = self.call(config, "DEL", namespace, step).await {
                tracing::warn!("cannot disconnect allocation {}: {why}", self.allocation);
            }
        }
    }

    async fn call(
        &self,
        config: &Config,
        verb: &str,
        namespace: Option<&Path>,
        step: &Value,
    ) -> Result<Value, CniError> {
        let settings = &config.plugins.network;
        let plugin = step["type"].as_str().unwrap_or_default();
        let mut input = step.clone();
        if !self.result.is_null() {
            input["prevResult"] = self.result.clone();
        }
        let mut command = Command::new(locate(settings, plugin)?);
        command
            .env("CNI_COMMAND", verb)
            .env("CNI_CONTAINERID", self.allocation.to_string())
            .env("CNI_NETNS", namespace.unwrap_or("".as_ref()))
            .env("CNI_IFNAME", "eth0")
            .env("CNI_ARGS", &self.arguments)
            .env("CNI_PATH", &settings.cni_path);
        let failure = |cause| CniError::Plugin(plugin.into(), cause);
        let output = run(command, &input.to_string()).await;
        let output = output.map_err(failure)?;
        let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        if output.status.success() {
            return Ok(answer);
        }
        let complaint = String::from_utf8_lossy(&output.stderr);
        let message = answer["msg"].as_str().unwrap_or(complaint.trim());
        Err(failure(ProgramError::Failed(message.into())))
    }
}

fn arguments(
    config: &Config,
    node: &Fingerprint,
    allocation: &Allocation,
    network: &Network,
) -> String {
    let (job, id) = (allocation.job(), allocation.id().to_string());
    let standard = [
        ("IgnoreUnknown", "true"),
        ("NOMAD_ALLOC_ID", &id),
        ("NOMAD_GROUP_NAME", allocation.group().name()),
        ("NOMAD_JOB_ID", job.id()),
        ("NOMAD_NAMESPACE", job.namespace()),
        ("NOMAD_REGION", &config.region),
    ];
    let mut pairs: Vec<_> = standard
        .map(|(name, value)| (name.into(), value.into()))
        .into();
    let environment = super::group_environment(config, node, allocation);
    let own = network.cni.iter().flat_map(|cni| &cni.args);
    pairs.extend(own.map(|(name, value)| (name.clone(), environment.interpolate(value))));
    // The format has no way to quote its separators.
    let plain = |text: &String| text.replace([';', '='], "_");
    let pairs = pairs
        .iter()
        .map(|(name, value)| format!("{}={}", plain(name), plain(value)));
    pairs.collect::<Vec<_>>().join(";")
}

/// Docker has the host drop what it forwards, and the firewall plugin lets in only replies.
async fn admit_forwarded(settings: &plugins::Network) -> Result<(), CniError> {
    let families = [
        ("iptables", Some(&settings.subnet)),
        ("ip6tables", settings.subnet_ipv6.as_ref()),
    ];
    for (program, subnet) in families {
        let Some(subnet) = subnet else { continue };
        let rule = async |verb| {
            let mut command = Command::new(program);
            command.args(["-w", verb, ADMIN_CHAIN, "-o", &settings.bridge_name]);
            command.args(["-d", subnet, "-j", "ACCEPT"]);
            let output = run(command, "").await?;
            if output.status.success() {
                return Ok(());
            }
            Err(ProgramError::Failed(
                String::from_utf8_lossy(&output.stderr).trim().into(),
            ))
        };
        if rule("-C").await.is_err() {
            rule("-A")
                .await
                .map_err(|why| CniError::Firewall(program, why))?;
        }
    }
    Ok(())
}

async fn run(mut command: Command, input: &str) -> Result<Output, ProgramError> {
    command.stderr(Stdio::piped());
    crate::program::run(command, input, PLUGIN_TIMEOUT).await
}
