//! Constraints, affinities and spreads.

use super::Place;
use crate::job::operator::{Matcher, Operator};
use crate::job::{Affinity, Constraint, JobType, Spread};
use crate::suggest::did_you_mean;

/// Compiling one can take milliseconds.
const MAX_PATTERNS: usize = 1000;

const NODE_FIELDS: [&str; 5] = [
    "${node.unique.id}",
    "${node.unique.name}",
    "${node.datacenter}",
    "${node.class}",
    "${node.pool}",
];

pub(super) fn check_rules(
    at: &Place<'_>,
    job_type: JobType,
    constraints: &[Constraint],
    affinities: &[Affinity],
    spreads: &[Spread],
) {
    for (at, constraint) in at.each("constraint", constraints) {
        check_constraint(&at, constraint);
    }
    for (at, affinity) in at.each("affinity", affinities) {
        check_affinity(&at, affinity);
    }
    for (at, spread) in at.each("spread", spreads) {
        check_spread(&at, spread);
    }
    match job_type {
        _ if affinities.is_empty() && spreads.is_empty() => {}
        JobType::System => at.error("system jobs may not have affinity or spread blocks"),
        JobType::Sysbatch => at.warn("affinity and spread have no effect in a sysbatch job"),
        JobType::Service | JobType::Batch => {}
    }
}

/// For a task or a device, which cannot be apart from other allocations on their own.
pub(super) fn check_inner_rules(
    at: &Place<'_>,
    job_type: JobType,
    constraints: &[Constraint],
    affinities: &[Affinity],
) {
    check_rules(at, job_type, constraints, affinities, &[]);
    for (at, Constraint { operator, .. }) in at.each("constraint", constraints) {
        require!(
            at,
            !Operator::parse(operator).is_some_and(Operator::is_distinctness),
            "{operator} belongs in a job or a group"
        );
    }
}

fn check_constraint(at: &Place<'_>, constraint: &Constraint) {
    let Constraint {
        attribute,
        value,
        operator,
    } = constraint;
    match check_operands(at, attribute, operator, value) {
        Some(Operator::DistinctHosts) => return,
        Some(Operator::DistinctProperty) => require!(
            at,
            value.is_empty() || value.parse::<u64>().is_ok_and(|limit| limit > 0),
            "distinct_property needs a count of 1 or more as its value, not {value:?}"
        ),
        _ => {}
    }
    if attribute.starts_with('$') && !is_reference(attribute) {
        let advice = did_you_mean(attribute, NODE_FIELDS).unwrap_or_else(|| {
            format!(
                "use ${{attr.NAME}}, ${{meta.NAME}} or one of {}",
                NODE_FIELDS.join(", ")
            )
        });
        at.error(format!("unsupported attribute {attribute:?}; {advice}"));
    }
}

fn is_reference(operand: &str) -> bool {
    let in_family = |family| operand.starts_with(family) && operand.ends_with('}');
    NODE_FIELDS.contains(&operand)
        || ["${attr.", "${meta.", "${device."]
            .into_iter()
            .any(in_family)
}

fn check_affinity(at: &Place<'_>, affinity: &Affinity) {
    let operator = check_operands(at, &affinity.attribute, &affinity.operator, &affinity.value);
    require!(
        at,
        !operator.is_some_and(|operator| operator.is_distinctness()
            || matches!(operator, Operator::IsSet | Operator::IsNotSet)),
        "an affinity cannot use the operator {:?}",
        affinity.operator
    );
    require!(at, affinity.weight() != 0, "weight cannot be zero");
    at.range("weight", affinity.weight().into(), -100, 100);
}

fn check_operands(
    at: &Place<'_>,
    attribute: &str,
    spelling: &str,
    value: &str,
) -> Option<Operator> {
    let Some(operator) = Operator::parse(spelling) else {
        at.choice(
            "operator",
            spelling,
            &Operator::spellings().collect::<Vec<_>>(),
        );
        return None;
    };
    require!(
        at,
        !attribute.is_empty() || operator == Operator::DistinctHosts,
        "operator {spelling:?} needs an attribute"
    );
    match operator {
        Operator::DistinctHosts | Operator::DistinctProperty => {}
        Operator::IsSet | Operator::IsNotSet => {
            require!(at, value.is_empty(), "operator {spelling:?} takes no value");
        }
        _ if is_reference(value) => {}
        Operator::Regexp if at.count_pattern() > MAX_PATTERNS => {
            at.error(format!(
                "a job may have at most {MAX_PATTERNS} regular expressions"
            ));
        }
        Operator::Regexp | Operator::Version | Operator::Semver => {
            if let Err(reason) = Matcher::new(operator, Some(value)) {
                at.error(reason.to_string());
            }
        }
        _ => require!(at, !value.is_empty(), "operator {spelling:?} needs a value"),
    }
    Some(operator)
}

fn check_spread(at: &Place<'_>, spread: &Spread) {
    require!(at, !spread.attribute.is_empty(), "Missing spread attribute");
    at.range("weight", spread.weight().into(), 1, 100);
    at.unique("target", spread.targets.iter().map(|target| &target.value));
    let total: u32 = spread
        .targets
        .iter()
        .map(|target| u32::from(target.percent))
        .sum();
    require!(
        at,
        total <= 100,
        "the targets add up to {total}%, which is more than 100%"
    );
}
