//! Services and their checks.

use super::Place;
use super::network::labels;
use crate::job::{Check, Service, Task, TaskGroup};
use crate::time::Span;

const ON_UPDATE: [&str; 3] = ["require_healthy", "ignore_warnings", "ignore"];
const METHODS: [&str; 10] = [
    "", "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "CONNECT", "OPTIONS", "TRACE",
];
const KINDS: [&str; 6] = [
    "",
    "api-gateway",
    "ingress-gateway",
    "mesh-gateway",
    "terminating-gateway",
    "connect-proxy",
];
const MAX_NOTES_BYTES: usize = 255;

pub(super) fn check_services(at: &Place<'_>, group: &TaskGroup) {
    let of_tasks = group.tasks.iter().flat_map(|task| &task.services);
    let mut all = group.services.iter().chain(of_tasks);
    let Some(first) = all.next() else {
        return;
    };
    require!(
        at,
        all.all(|service| service.provider == first.provider),
        "all services of a group must use the same provider"
    );
    check_list(at, &group.services, group, None);
    for task in &group.tasks {
        check_list(
            &at.named("task", &task.name),
            &task.services,
            group,
            Some(task),
        );
    }
}

fn check_list(at: &Place<'_>, services: &[Service], group: &TaskGroup, task: Option<&Task>) {
    at.unique(
        "service and port",
        services
            .iter()
            .map(|service| (&service.name, &service.port)),
    );
    for service in services {
        let at = at.named("service", &service.name);
        check_service(&at, service);
        match task {
            Some(task) => check_in_task(&at, service, group, task),
            None => check_in_group(&at, service, group),
        }
    }
}

fn check_service(at: &Place<'_>, service: &Service) {
    require!(
        at,
        is_dns_label(&service.name),
        "the name may have only letters, digits and inner dashes, and at most 63 of them"
    );
    at.choice("provider", &service.provider, &["consul", "nomad"]);
    at.choice("on_update", &service.on_update, &ON_UPDATE);
    at.choice(
        "address_mode",
        &service.address_mode,
        &["auto", "host", "driver", "alloc", "alloc_ipv6"],
    );
    at.choice("kind", &service.kind, &KINDS);
    require!(
        at,
        service.address.is_empty() || service.address_mode == "auto",
        "address_mode must be \"auto\" if address is set"
    );
    for check in &service.checks {
        let at = at.named("check", &check.name);
        check_check(&at, check);
        if service.provider == "nomad" {
            check_native(&at, check);
        }
        require!(
            at,
            !needs_port(check) || !check.port.is_empty() || !service.port.is_empty(),
            "the check needs a port, but neither it nor its service has one"
        );
    }
}

/// What `${...}` will become is not known yet, so each counts as one letter.
fn is_dns_label(name: &str) -> bool {
    let mut pieces = name.split("${");
    let mut plain = pieces.next().unwrap_or("").to_owned();
    for piece in pieces {
        plain.push('x');
        plain.push_str(piece.split_once('}').map_or("$", |(_, rest)| rest));
    }
    name.len() <= super::MAX_NAME_BYTES
        && (1..=63).contains(&plain.len())
        && plain.trim_matches('-') == plain
        && plain.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}

fn needs_port(check: &Check) -> bool {
    !check.kind.eq_ignore_ascii_case("script")
}

fn check_in_group(at: &Place<'_>, service: &Service, group: &TaskGroup) {
    require!(
        at,
        service.address_mode != "driver",
        "address_mode \"driver\" is for a task's services"
    );
    for check in &service.checks {
        let at = at.named("check", &check.name);
        require!(
            at,
            check.task.is_empty() || group.task(&check.task).is_some(),
            "the group has no task {:?}",
            check.task
        );
        require!(
            at,
            needs_port(check) || !check.task.is_empty() || !service.task.is_empty(),
            "a script check must name its task"
        );
    }
}

fn check_in_task(at: &Place<'_>, service: &Service, group: &TaskGroup, task: &Task) {
    require!(
        at,
        !service.address_mode.starts_with("alloc"),
        "address_mode {:?} is for a group's services",
        service.address_mode
    );
    require!(
        at,
        service.task == task.name,
        "a task's service cannot name another task"
    );
    let check_port = |at: &Place<'_>, port: &str, address_mode: &str| {
        let mut known = labels(&group.networks).chain(labels(&task.resources().networks));
        if port.is_empty() || known.any(|label| label == port) {
            return;
        }
        match port.parse::<u16>() {
            Ok(_) => require!(
                at,
                address_mode == "driver",
                "a numeric port needs address_mode = \"driver\""
            ),
            Err(_) => at.error(format!("no network has a port labelled {port:?}")),
        }
    };
    check_port(at, &service.port, &service.address_mode);
    for check in service.checks.iter().filter(|check| needs_port(check)) {
        let port = if check.port.is_empty() {
            &service.port
        } else {
            &check.port
        };
        check_port(&at.named("check", &check.name), port, &check.address_mode);
    }
}

fn check_check(at: &Place<'_>, check: &Check) {
    let kind = check.kind.to_lowercase();
    at.choice("type", &kind, &["http", "tcp", "grpc", "script"]);
    require!(
        at,
        kind != "http"
            || (!check.path.is_empty()
                && !check
                    .path
                    .split('?')
                    .take(1)
                    .any(|path| path.contains("://"))),
        "an http check needs a path, without scheme or host"
    );
    require!(
        at,
        kind != "script" || !check.command.is_empty(),
        "a script check needs a command"
    );
    require!(
        at,
        !check.expose || matches!(&*kind, "http" | "grpc"),
        "expose is for http and grpc checks"
    );
    at.at_least("interval", check.interval, Span::seconds(1));
    at.at_least("timeout", check.timeout, Span::seconds(1));
    at.choice(
        "initial_status",
        &check.initial_status,
        &["", "passing", "warning", "critical"],
    );
    at.choice(
        "address_mode",
        &check.address_mode,
        &["", "host", "driver", "alloc", "alloc_ipv6"],
    );
    at.choice("on_update", &check.on_update, &ON_UPDATE);
    require!(
        at,
        check.notes.len() <= MAX_NOTES_BYTES,
        "notes may have at most {MAX_NOTES_BYTES} bytes"
    );
    if let Some(restart) = &check.check_restart {
        require!(
            at,
            restart.limit >= 0,
            "check_restart's limit must not be negative"
        );
        at.at_least("check_restart's grace", restart.grace(), Span::ZERO);
        require!(
            at,
            check.on_update != "ignore"
                && (check.on_update != "ignore_warnings" || restart.ignore_warnings),
            "on_update = {:?} contradicts check_restart",
            check.on_update
        );
    }
}

/// The built-in registry has fewer features than Consul.
fn check_native(at: &Place<'_>, check: &Check) {
    let kind = check.kind.to_lowercase();
    if kind == "http" {
        at.choice("method", &check.method.to_uppercase(), &METHODS);
    }
    let ignores_warnings = check
        .check_restart
        .as_ref()
        .is_some_and(|restart| restart.ignore_warnings);
    for (setting, used) in [
        (
            "a script or grpc check",
            matches!(&*kind, "script" | "grpc"),
        ),
        ("address_mode \"driver\"", check.address_mode == "driver"),
        (
            "ignore_warnings",
            ignores_warnings || check.on_update == "ignore_warnings",
        ),
        ("expose", check.expose),
        ("tls_server_name", !check.tls_server_name.is_empty()),
        ("success_before_passing", check.success_before_passing > 0),
        (
            "failures_before_critical",
            check.failures_before_critical > 0,
        ),
        ("failures_before_warning", check.failures_before_warning > 0),
    ] {
        require!(at, !used, "{setting} needs provider = \"consul\"");
    }
}
