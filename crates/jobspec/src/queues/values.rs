//! The simple values of a queue file.

use std::ops::RangeInclusive;

use muster_model::queue::{Quota, quantity};
use muster_model::resources::Resource;
use muster_model::time::Span;

use super::yaml::{Node, Result};

pub(super) fn flag(node: &Node<'_>) -> Result<bool> {
    node.read(|text| match &*text.to_ascii_lowercase() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err(format!("{text:?} is neither true nor false")),
    })
}

pub(super) fn number<T: TryFrom<i64>>(node: &Node<'_>, range: RangeInclusive<i64>) -> Result<T> {
    node.read(|text| {
        let number = text.trim().parse().ok().filter(|it| range.contains(it));
        number.and_then(|it: i64| it.try_into().ok()).ok_or(format!(
            "{text:?} is not a whole number from {} to {}",
            range.start(),
            range.end()
        ))
    })
}

/// Zero stands for no limit.
pub(super) fn application_limit(node: Option<&Node<'_>>) -> Result<Option<u32>> {
    let limit = node.map(|node| number(node, 0..=u32::MAX.into()));
    Ok(limit.transpose()?.filter(|limit| *limit > 0))
}

pub(super) fn span(node: &Node<'_>, least: Span) -> Result<Span> {
    node.read(|text| match text.trim().parse::<Span>() {
        Ok(span) if span >= least => Ok(span),
        Ok(_) => Err(format!("{text:?} is less than {least}")),
        Err(error) => Err(error.to_string()),
    })
}

pub(super) fn word<T: Copy>(node: &Node<'_>, choices: &[(&str, T)]) -> Result<T> {
    node.read(|text| {
        let mut choices = choices.iter();
        let names: Vec<_> = choices.clone().map(|(name, _)| *name).collect();
        let chosen = choices.find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
        (chosen.map(|(_, value)| *value))
            .ok_or_else(|| format!("{text:?} is not one of {}", names.join(", ")))
    })
}

/// A value for each of some resources.
pub(super) fn by_resource(
    node: &Node<'_>,
    read: impl Fn(&Resource, &Node<'_>) -> Result<i64>,
) -> Result<Quota> {
    let mut quota = Quota::new();
    for (key, value) in node.entries()? {
        let resource = quantity::resource(key.text()?);
        let amount = read(&resource, value)?;
        if quota.insert(resource.clone(), amount).is_some() {
            let message = format!("{} is given twice, under two names", resource.name());
            return Err(key.error(message));
        }
    }
    Ok(quota)
}

pub(super) fn quota(node: Option<&Node<'_>>) -> Result<Quota> {
    let read =
        |resource: &Resource, value: &Node<'_>| value.read(|it| quantity::parse(resource, it));
    node.map_or(Ok(Quota::new()), |node| by_resource(node, read))
}
