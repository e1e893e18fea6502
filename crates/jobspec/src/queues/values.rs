//! The simple values of a queue file.

use std::ops::RangeInclusive;

use muster_model::queue::{Quota, quantity};
use muster_model::resources::Resource;
use muster_model::time::Span;

use super::document::{Node, Result};

pub(super) fn flag(node: &Node<'_>) -> Result<bool> {
    let text = node.text()?;
    match &*text.to_ascii_lowercase() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err(node.error(format!("{text:?} is neither true nor false"))),
    }
}

pub(super) fn number<T: TryFrom<i64>>(node: &Node<'_>, range: RangeInclusive<i64>) -> Result<T> {
    let (text, least, most) = (node.text()?, range.start(), range.end());
    let number = text
        .trim()
        .parse()
        .ok()
        .filter(|number| range.contains(number));
    (number.and_then(|number: i64| number.try_into().ok())).ok_or_else(|| {
        node.error(format!(
            "{text:?} is not a whole number from {least} to {most}"
        ))
    })
}

/// Zero stands for no limit.
pub(super) fn application_limit(node: Option<&Node<'_>>) -> Result<Option<u32>> {
    let limit = node.map(|node| number(node, 0..=u32::MAX.into()));
    Ok(limit.transpose()?.filter(|limit| *limit > 0))
}

pub(super) fn span(node: &Node<'_>, least: Span) -> Result<Span> {
    let span = node.read(|text| text.trim().parse::<Span>())?;
    if span < least {
        return Err(node.error(format!("{:?} is less than {least}", node.text()?)));
    }
    Ok(span)
}

pub(super) fn word<T: Copy>(node: &Node<'_>, choices: &[(&str, T)]) -> Result<T> {
    let text = node.text()?;
    let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
    let chosen = (choices.iter()).find(|(name, _)| name.eq_ignore_ascii_case(text.trim()));
    (chosen.map(|(_, value)| *value))
        .ok_or_else(|| node.error(format!("{text:?} is not one of {}", names.join(", "))))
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
