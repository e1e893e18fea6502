//! The pod of an allocation, and the Secret that holds its variables and files.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use muster_backend::late::{LateValues, References};
use muster_model::allocation::Allocation;
use muster_model::dispatch::Dispatch;
use muster_model::environment::{Environment, Site};
use muster_model::job::{EphemeralDisk, Task, TextMap};
use muster_model::node::Fingerprint;
use muster_model::time::Span;
use serde_json::{Map, Value, json};

use super::container::{self, Config, DIRECTORIES, TaskError};
use super::placement;
use crate::job_pods::{self, label_for, pod_name};
use crate::metadata::{QUEUE, USER_INFO};
use crate::objects::{CONSUMES, PREFER};

/// The kubelet fills these in, in a container's command and in its later variables.
const REFERENCES: References = References {
    node: "$(MUSTER_POD_NODE)",
    address: "$(MUSTER_POD_IP)",
    peers: "$(MUSTER_POD_PEERS)",
    first_peer: "$(MUSTER_POD_FIRST_PEER)",
};
const PAYLOAD_MODE: u32 = 0o644;
/// The volume of the Secret.
const FILES: &str = "files";
/// What tasks expect to find in `/alloc`.
const SHARED_DIRECTORIES: [&str; 3] = ["data", "logs", "tmp"];

/// What all the pods of one dispatch have in common.
pub(super) struct Blueprint<'a> {
    pub(super) record: &'a Dispatch,
    pub(super) node: &'a Fingerprint,
    pub(super) region: &'a str,
    pub(super) installation: &'a str,
    pub(super) scheduler_name: &'a str,
    pub(super) priority: i32,
    pub(super) mhz_per_core: i64,
}

pub(super) struct Manifest {
    pub(super) pod: Value,
    /// It has yet to be given its owner.
    pub(super) secret: Value,
}

/// That of the Secret without which no container of a gang starts.
pub(super) fn peers_name(record: &Dispatch) -> String {
    format!("{}-peers", pod_name(&record.job, record.id, 0))
}

/// `addresses` are by rank.
/// Without addresses it has no keys. It is made so with the pods, since a ResourceQuota might have no room for it later.
pub(super) fn peers_secret(record: &Dispatch, addresses: &[&str]) -> Value {
    let data = addresses
        .first()
        .map(|first| json!({"all": addresses.join(","), "first": first}));
    json!({
        "metadata": {"name": peers_name(record), "labels": {job_pods::DISPATCH: record.id.to_string()}},
        "stringData": data,
    })
}

fn from_secret(name: &str, secret: &str, key: &str) -> Value {
    json!({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}})
}

fn whole_seconds(span: Span) -> u64 {
    span.to_duration()
        .as_millis()
        .div_ceil(1000)
        .try_into()
        .unwrap_or(u64::MAX)
}

impl Blueprint<'_> {
    pub(super) fn manifest(
        &self,
        real: &Allocation,
        receipt: Option<String>,
    ) -> Result<Manifest, TaskError> {
        let (record, late) = (self.record, LateValues::new(self.node, real, &REFERENCES));
        let (job, group, restarts) = (real.job(), real.group(), job_pods::restarts_of(record));
        let mut builder = Builder {
            blueprint: self,
            name: pod_name(&record.job, real.id(), restarts),
            allocation: late.allocation(real),
            late,
            data: Map::new(),
            files: Vec::new(),
            volumes: vec![json!({"name": "alloc", "emptyDir": {}})],
        };
        let (mut first, mut main, mut tolerations) = (Vec::new(), Vec::new(), BTreeMap::new());
        for (position, task) in group.tasks.iter().enumerate() {
            let made = builder.container(position, task)?;
            if task.hook().is_some() {
                &mut first
            } else {
                &mut main
            }
            .push(made);
            let resources = task
                .resources()
                .devices
                .iter()
                .filter_map(placement::resource_of);
            tolerations
                .extend(resources.map(|key| (key, json!({"key": key, "operator": "Exists"}))));
        }
        // Init containers start in turn, and a job's sidecars do not wait for its other prestart tasks.
        first.sort_by_key(|made| made["restartPolicy"].is_null());
        let size_mb = group.ephemeral_disk().size_mb();
        if let Some(made) = main
            .first_mut()
            .filter(|_| size_mb != EphemeralDisk::default().size_mb())
        {
            made["resources"]["requests"]["ephemeral-storage"] = format!("{size_mb}Mi").into();
        }
        let Builder {
            name,
            data,
            files,
            mut volumes,
            ..
        } = builder;
        volumes.extend(group.volumes.values().enumerate().map(|(position, volume)| {
            json!({"name": format!("volume-{position}"), "persistentVolumeClaim": {"claimName": volume.source}})
        }));
        volumes.extend(
            (!files.is_empty())
                .then(|| json!({"name": FILES, "secret": {"secretName": name, "items": files}})),
        );
        let labels = json!({
            job_pods::INSTALLATION: self.installation,
            job_pods::DISPATCH: record.id.to_string(),
            job_pods::ALLOCATION: real.id().to_string(),
            job_pods::RESTARTS: restarts.to_string(),
            job_pods::JOB: placement::job_label(job),
            job_pods::GROUP: label_for(group.name()),
        });
        let grace = group
            .tasks
            .iter()
            .map(|task| whole_seconds(task.kill_timeout()))
            .max();
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "labels": labels, "annotations": self.annotations(real, receipt), "finalizers": [job_pods::FINALIZER]},
            "spec": {
                "schedulerName": self.scheduler_name,
                "schedulingGates": [{"name": job_pods::GATE}],
                "restartPolicy": "Never",
                // With none, the API server would not wait for the kubelet, and a successor could run beside it.
                "terminationGracePeriodSeconds": grace.unwrap_or(0).max(1),
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
                "affinity": placement::of(job, group, &record.id.to_string()).affinity,
                "tolerations": tolerations.into_values().collect::<Vec<_>>(),
                "initContainers": first,
                "containers": main,
                "volumes": volumes,
            },
        });
        let secret = json!({"metadata": {"name": name, "labels": labels}, "data": data});
        Ok(Manifest { pod, secret })
    }

    fn annotations(&self, allocation: &Allocation, receipt: Option<String>) -> Map<String, Value> {
        let membership = &allocation.template.membership;
        let consumed = allocation
            .job()
            .consumed_by(allocation.group())
            .unwrap_or_default();
        let consumed: Vec<_> = consumed
            .iter()
            .map(|(resource, count)| format!("{}={count}", resource.name()))
            .collect();
        let levels = allocation.job().gang_levels().iter();
        let levels: Vec<_> = levels
            .filter_map(|level| placement::label_of(level))
            .collect();
        let user =
            json!({"user": membership.submitter.name(), "groups": membership.submitter.groups});
        let all = [
            // These two keep the pod in its queue if the state has lost its allocation.
            (QUEUE, Some(membership.queue.to_string())),
            (USER_INFO, Some(user.to_string())),
            (CONSUMES, (!consumed.is_empty()).then(|| consumed.join(","))),
            (PREFER, (!levels.is_empty()).then(|| levels.join(","))),
            (job_pods::PRIORITY, Some(self.priority.to_string())),
            (job_pods::RECEIPT, receipt),
        ];
        (all.into_iter()
            .filter_map(|(key, value)| Some((key.to_owned(), value?.into()))))
        .collect()
    }
}

struct Builder<'a> {
    blueprint: &'a Blueprint<'a>,
    /// Of the pod, and of its Secret.
    name: String,
    late: LateValues,
    /// With the made-up addresses.
    allocation: Allocation,
    data: Map<String, Value>,
    /// The items of the Secret's volume.
    files: Vec<Value>,
    volumes: Vec<Value>,
}

impl Builder<'_> {
    /// Returns its key in the Secret.
    fn keep(&mut self, bytes: &[u8]) -> String {
        let key = self.data.len().to_string();
        self.data
            .insert(key.clone(), BASE64_STANDARD.encode(bytes).into());
        key
    }

    /// Users' text stays text: the kubelet reads `$$` as `$`.
    fn word(&self, text: &str) -> String {
        self.late.swapped(text.replace('$', "$$"))
    }

    fn container(&mut self, position: usize, task: &Task) -> Result<Value, TaskError> {
        let (node, allocation) = (self.late.node.clone(), self.allocation.clone());
        let site = Site {
            node: &node,
            region: self.blueprint.region,
            alloc_dir: "/alloc",
            local_dir: "/local",
            secrets_dir: "/secrets",
            inherited: TextMap::new(),
            secrets: TextMap::new(),
        };
        let environment = Environment::new(&allocation, task, site);
        let config = Config::read(task, |text| environment.interpolate_strictly(text))?;
        let mounts = self.mounts(position, task, &config, &environment)?;
        environment.check_size()?;
        let mut variables = environment.into_variables();
        variables.retain(|name, _| !(name.is_empty() || (config.lacks_directory && name == "PWD")));
        let words = |texts: &[String]| texts.iter().map(|text| self.word(text)).collect::<Vec<_>>();
        let mut made = json!({
            "name": label_for(&task.name),
            "image": config.image,
            "imagePullPolicy": config.force_pull.then_some("Always"),
            "command": words(&config.entrypoint),
            "args": words(&config.args),
            "workingDir": config.work_dir,
            "resources": self.resources(task),
            "volumeMounts": mounts,
            "securityContext": security(task, &config)?,
            "restartPolicy": task.is_sidecar().then_some("Always"),
        });
        made["env"] = self.variables(&variables).into();
        // An init container that is no sidecar may have no hook. Without a shell the hook fails, and SIGTERM follows.
        if let Some(signal) =
            container::stop_signal(task)?.filter(|_| task.hook().is_none() || task.is_sidecar())
        {
            let script = format!(
                "kill -s {signal} 1 && exec sleep {}",
                whole_seconds(task.kill_timeout())
            );
            made["lifecycle"] =
                json!({"preStop": {"exec": {"command": ["/bin/sh", "-c", script]}}});
        }
        Ok(made)
    }

    /// Whoever may read pods must not see their values, so all that can are in the Secret.
    fn variables(&mut self, variables: &TextMap) -> Vec<Value> {
        let of_pod =
            |name, path| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}});
        let mut all = vec![
            of_pod("MUSTER_POD_NODE", "spec.nodeName"),
            of_pod("MUSTER_POD_IP", "status.podIP"),
        ];
        if self.allocation.template.roster.is_some() {
            let peers = peers_name(self.blueprint.record);
            all.extend([
                from_secret("MUSTER_POD_PEERS", &peers, "all"),
                from_secret("MUSTER_POD_FIRST_PEER", &peers, "first"),
            ]);
        }
        // Kubernetes takes no other names.
        let is_name = |name: &str| name.chars().all(|each| (' '..='~').contains(&each));
        for (name, value) in variables
            .iter()
            .filter(|(name, _)| is_name(name) && !name.starts_with("MUSTER_POD_"))
        {
            all.push(if self.late.are_in(value) {
                json!({"name": name, "value": self.word(value)})
            } else {
                let key = self.keep(value.as_bytes());
                from_secret(name, &self.name, &key)
            });
        }
        all
    }

    /// CPU is a share, as on muster's own nodes, so it has no limit.
    fn resources(&self, task: &Task) -> Value {
        let (asked, mhz_per_core) = (task.resources(), self.blueprint.mhz_per_core.max(1));
        let millicores = match asked.cores() {
            0 => (asked.cpu().saturating_mul(1000) / mhz_per_core).max(1),
            cores => i64::from(cores) * 1000,
        };
        let most_mb = match asked.memory_max_mb() {
            most if self.allocation.template.oversubscribed && most != 0 => {
                Some(most).filter(|most| *most > 0)
            }
            _ => Some(asked.memory_mb()),
        };
        let mut limits =
            Map::from_iter(most_mb.map(|mb| ("memory".to_owned(), format!("{mb}Mi").into())));
        for (resource, device) in asked
            .devices
            .iter()
            .filter_map(|device| Some((placement::resource_of(device)?, device)))
        {
            let before = limits.get(resource).and_then(Value::as_u64).unwrap_or(0);
            limits.insert(resource.into(), (before + u64::from(device.count())).into());
        }
        json!({"requests": {"cpu": format!("{millicores}m"), "memory": format!("{}Mi", asked.memory_mb())}, "limits": limits})
    }

    fn mounts(
        &mut self,
        position: usize,
        task: &Task,
        config: &Config,
        environment: &Environment<'_>,
    ) -> Result<Vec<Value>, TaskError> {
        let mut files = BTreeMap::new();
        for template in &task.templates {
            let path = container::inner_path(&environment.interpolate(template.destination()))?;
            files.insert(
                path,
                (
                    template.data().as_bytes().to_vec(),
                    container::file_mode(template)?,
                ),
            );
        }
        let payload = &self.allocation.job().payload.0;
        if let Some(wanted) = (task.dispatch_payload.as_ref())
            .filter(|wanted| !wanted.file.is_empty() && !payload.is_empty())
        {
            files.insert(
                container::inner_path(&format!("local/{}", wanted.file))?,
                (payload.to_vec(), PAYLOAD_MODE),
            );
        }
        let volume_of = |directory: &str| match directory {
            "alloc" => directory.to_owned(),
            own => format!("{own}-{position}"),
        };
        self.volumes.extend([
            json!({"name": volume_of("local"), "emptyDir": {}}),
            json!({"name": volume_of("secrets"), "emptyDir": {"medium": "Memory"}}),
        ]);
        let mut keys = BTreeMap::new();
        for (path, (bytes, mode)) in files {
            let key = self.keep(&bytes);
            self.files
                .push(json!({"key": key, "path": key, "mode": mode}));
            keys.insert(path, key);
        }
        let own = DIRECTORIES.map(|directory| container::Mount {
            source: directory.into(),
            target: format!("/{directory}"),
            is_read_only: false,
        });
        let mut mounts = Vec::new();
        for container::Mount {
            source,
            target,
            is_read_only,
        } in own.iter().chain(&config.mounts)
        {
            if !keys.contains_key(source) {
                let (directory, rest) = source.split_once('/').unwrap_or((source, ""));
                mounts.push(json!({"name": volume_of(directory), "subPath": rest, "mountPath": target, "readOnly": is_read_only}));
            }
            for (path, key) in &keys {
                if let Some(rest) = path
                    .strip_prefix(source)
                    .filter(|rest| rest.is_empty() || rest.starts_with('/'))
                {
                    mounts.push(json!({"name": FILES, "subPath": key, "mountPath": format!("{target}{rest}"), "readOnly": true}));
                }
            }
        }
        // The kubelet makes the directory of a `subPath`. Mounted elsewhere, it stays one file system with `/alloc`.
        mounts.extend(SHARED_DIRECTORIES.map(|name| json!({"name": "alloc", "subPath": name, "mountPath": format!("/run/muster/{name}")})));
        if let Some(bytes) = config.shm_bytes {
            self.volumes.push(json!({"name": volume_of("shm"), "emptyDir": {"medium": "Memory", "sizeLimit": bytes}}));
            mounts.push(json!({"name": volume_of("shm"), "mountPath": "/dev/shm"}));
        }
        for mount in &task.volume_mounts {
            let mut volumes = self.allocation.group().volumes.iter().enumerate();
            if let Some((position, (_, volume))) =
                volumes.find(|(_, (name, _))| *name == mount.volume())
            {
                let target = format!(
                    "/{}",
                    environment
                        .interpolate(mount.destination())
                        .trim_start_matches('/')
                );
                mounts.push(json!({"name": format!("volume-{position}"), "mountPath": target, "readOnly": volume.read_only || mount.read_only()}));
            }
        }
        Ok(mounts)
    }
}

/// It meets the `baseline` pod security standard, and with a user other than root `restricted`.
fn security(task: &Task, config: &Config) -> Result<Value, TaskError> {
    let mut context = json!({"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": config.is_read_only,
        "capabilities": {"drop": ["NET_RAW"]}});
    if let Some((user, group)) = container::user(task)? {
        (context["runAsUser"], context["runAsGroup"]) = (user.into(), group.into());
        if user != 0 {
            (context["runAsNonRoot"], context["capabilities"]) =
                (true.into(), json!({"drop": ["ALL"]}));
        }
    }
    Ok(context)
}
