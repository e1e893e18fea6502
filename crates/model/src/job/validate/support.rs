//! The settings that muster reads but does not act on. None is dropped in silence: those that a job
//! cannot do without are refused, and the others draw a warning.

use super::Place;
use crate::job::{Job, Network, Service, Task, TaskGroup};
use crate::queue::QueuePath;

pub(super) fn check_support(at: &Place<'_>, job: &Job) {
    let meta = |key| job.meta.get(key).map(String::as_str);
    for queue in job.queue.as_deref().into_iter().chain(meta("muster_queue")) {
        require!(
            at,
            queue == "default" || queue == QueuePath::DEFAULT.as_str(),
            "queue {queue:?} does not exist; the only one is \"{}\"",
            QueuePath::DEFAULT
        );
    }
    refuse(
        at,
        [
            ("multiregion", job.multiregion.is_some()),
            ("after", !job.after.is_empty()),
            ("gang", job.gang.is_some()),
            ("revocable", job.revocable),
            ("controller", job.controller),
            (
                "muster_after",
                meta("muster_after").is_some_and(|jobs| !jobs.is_empty()),
            ),
            (
                "muster_gang",
                meta("muster_gang").is_some_and(|gang| gang != "false"),
            ),
        ],
    );
    for group in &job.groups {
        let at = at.named("group", group.name());
        check_group(&at, group);
        for task in &group.tasks {
            check_task(&at.named("task", &task.name), task);
        }
    }
}

fn check_group(at: &Place<'_>, group: &TaskGroup) {
    refuse(
        at,
        [
            (
                "a CSI volume",
                group.volumes.values().any(|volume| volume.kind == "csi"),
            ),
            ("Consul Connect", uses_connect(&group.services)),
            ("max_run_duration", group.max_run_duration.is_some()),
        ],
    );
    let network = |test: fn(&Network) -> bool| group.networks.iter().any(test);
    ignore(
        at,
        [
            ("service", NO_REGISTRY, !group.services.is_empty()),
            (
                "consul",
                "muster does not talk to Consul",
                group.consul.is_some(),
            ),
            (
                "network mode",
                "tasks use the host's network",
                network(|network| !network.is_host()),
            ),
            (
                "dns",
                "tasks use the host's resolver",
                network(|network| network.dns.is_some()),
            ),
            (
                "hostname",
                "tasks use the host's name",
                network(|network| !network.hostname.is_empty()),
            ),
            (
                "max_client_disconnect",
                "use lost_after in a disconnect block",
                group.max_client_disconnect.is_some(),
            ),
            (
                "stop_after_client_disconnect",
                "use stop_on_client_after in a disconnect block",
                group.stop_after_client_disconnect.is_some(),
            ),
            (
                "prevent_reschedule_on_lost",
                "use replace = false in a disconnect block",
                group.prevent_reschedule_on_lost(),
            ),
        ],
    );
}

const NO_REGISTRY: &str = "nothing is registered and no check runs";

fn check_task(at: &Place<'_>, task: &Task) {
    let resources = task.resources();
    refuse(
        at,
        [
            (
                "Vault",
                task.vault.is_some()
                    || task.secrets.iter().any(|secret| secret.provider == "vault"),
            ),
            ("csi_plugin", task.csi_plugin.is_some()),
            ("Consul Connect", uses_connect(&task.services)),
            ("schedule", task.schedule.is_some()),
            (
                "numa",
                resources
                    .numa
                    .as_ref()
                    .is_some_and(|numa| !matches!(&*numa.affinity, "" | "none")),
            ),
            (
                "a device fraction",
                resources
                    .devices
                    .iter()
                    .any(|device| device.fraction.is_some()),
            ),
        ],
    );
    let wants_token = task
        .default_identity
        .as_ref()
        .is_some_and(|identity| identity.env || identity.file);
    ignore(
        at,
        [
            (
                "template",
                "no file is rendered",
                !task.templates.is_empty(),
            ),
            (
                "artifact",
                "nothing is downloaded",
                !task.artifacts.is_empty(),
            ),
            ("service", NO_REGISTRY, !task.services.is_empty()),
            (
                "volume_mount",
                "nothing is mounted",
                !task.volume_mounts.is_empty(),
            ),
            (
                "identity",
                "the task gets no token",
                wants_token || !task.identities.is_empty(),
            ),
            ("secret", "nothing is fetched", !task.secrets.is_empty()),
            ("action", "actions cannot be run", !task.actions.is_empty()),
            (
                "consul",
                "muster does not talk to Consul",
                task.consul.is_some(),
            ),
            ("scaling", "only groups scale", !task.scaling.is_empty()),
            (
                "disk",
                "use the group's ephemeral_disk",
                resources.disk_mb() != 0,
            ),
            ("iops", "remove it", resources.iops() != 0),
        ],
    );
}

fn uses_connect(services: &[Service]) -> bool {
    services.iter().any(|service| service.connect.is_some())
}

fn refuse<const N: usize>(at: &Place<'_>, features: [(&str, bool); N]) {
    for (feature, used) in features {
        require!(
            at,
            !used,
            "{feature} is not supported by this release of muster"
        );
    }
}

fn ignore<const N: usize>(at: &Place<'_>, settings: [(&str, &str, bool); N]) {
    for (setting, consequence, used) in settings {
        if used {
            at.warn(format!(
                "{setting} has no effect in this release of muster: {consequence}"
            ));
        }
    }
}
