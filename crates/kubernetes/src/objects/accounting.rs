//! How much of a node a pod takes, by the rules that its kubelet admits it by.

use muster_model::resources::Resource;

use super::{Container, ContainerStatus, Pod};
use crate::quantity::Amounts;

pub(crate) fn requests(pod: &Pod) -> Amounts {
    let (spec, status) = (&pod.spec, &pod.status);
    let resize = pod.condition("PodResizePending");
    let is_infeasible = resize.map_or(&status.resize, |it| &it.reason) == "Infeasible";
    let (mut total, mut peak) = (Amounts::default(), Amounts::default());
    for container in &spec.init_containers {
        let mut own = held(container, &status.init_container_statuses, is_infeasible);
        if container.is_sidecar() {
            total.add(&own);
        } else {
            own.add(&total);
            peak.raise_to(&own);
        }
    }
    for container in &spec.containers {
        total.add(&held(container, &status.container_statuses, is_infeasible));
    }
    total.raise_to(&peak);
    for (resource, amount) in spec.resources.requests.iter() {
        let is_huge = resource.name().starts_with("hugepages-");
        if is_huge || [Resource::VCORE, Resource::MEMORY].contains(resource) {
            total.set(resource, amount);
        }
    }
    total.add(&spec.overhead);
    total.set(&Resource::PODS, 1);
    total
}

/// During a resize a container holds the larger of its two sizes, unless the kubelet has refused.
fn held(container: &Container, statuses: &[ContainerStatus], is_infeasible: bool) -> Amounts {
    let status = statuses.iter().find(|it| it.name == container.name);
    let allocated = status.and_then(|it| it.allocated_resources.as_ref());
    let actual = status.and_then(|it| Some(&it.resources.as_ref()?.requests));
    let mut amounts = match allocated.or(actual) {
        Some(_) if is_infeasible => Amounts::default(),
        _ => container.resources.requests.clone(),
    };
    for reported in [allocated, actual].into_iter().flatten() {
        amounts.raise_to(reported);
    }
    amounts
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn container(cpu: &str) -> Value {
        json!({"name": "c", "resources": {"requests": {"cpu": cpu}}})
    }

    fn sidecar(cpu: &str) -> Value {
        json!({"restartPolicy": "Always", "resources": {"requests": {"cpu": cpu}}})
    }

    fn millicores(spec: Value, status: Value) -> i64 {
        let text = json!({"spec": spec, "status": status}).to_string();
        let total = requests(&serde_json::from_str(&text).unwrap());
        let of = |wanted| total.iter().find(|it| *it.0 == wanted).unwrap().1;
        assert_eq!(of(Resource::PODS), 1);
        of(Resource::VCORE)
    }

    #[test]
    fn an_init_container_runs_beside_the_sidecars_before_it() {
        for (init, expected) in [
            (json!([sidecar("1"), container("4")]), 5000),
            (json!([container("4"), sidecar("1")]), 4000),
            (json!([container("1"), sidecar("2"), sidecar("2")]), 5000),
        ] {
            let spec = json!({"initContainers": init, "containers": [container("1")]});
            assert_eq!(millicores(spec, json!({})), expected);
        }
    }

    #[test]
    fn the_pods_own_request_wins_and_overhead_is_added() {
        let spec = json!({"containers": [container("1")], "overhead": {"cpu": "250m"},
            "resources": {"requests": {"cpu": "3"}}});
        assert_eq!(millicores(spec, json!({})), 3250);
    }

    #[test]
    fn a_resize_holds_the_larger_size_unless_it_is_infeasible() {
        let statuses = json!([{"name": "c", "allocatedResources": {"cpu": "2"},
            "resources": {"requests": {"cpu": "3"}}}]);
        for (wanted, reason, expected) in [
            ("1", "Deferred", 3000),
            ("8", "Deferred", 8000),
            ("8", "Infeasible", 3000),
        ] {
            let status = json!({"containerStatuses": statuses,
                "conditions": [{"type": "PodResizePending", "reason": reason}]});
            let spec = json!({"containers": [container(wanted)]});
            assert_eq!(millicores(spec, status), expected);
        }
    }
}
