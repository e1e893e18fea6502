//! Versions such as `1.2.3-beta1`, and requirements such as `>= 1.2, < 2`.

use std::cmp::Ordering;

use super::Operator;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Dialect {
    /// Has `~>`, and passes over pre-releases unless the condition names one of the same version.
    Loose,
    /// Orders pre-releases like any other version.
    Semver,
}

#[derive(Clone, Debug)]
pub(super) struct Requirement {
    dialect: Dialect,
    conditions: Vec<(Comparison, Version)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Comparison {
    Plain(Operator),
    /// `~>`: only the last number that is written may grow.
    Compatible,
}

#[derive(Clone, Debug)]
struct Version {
    numbers: Vec<u64>,
    prerelease: Vec<Identifier>,
}

/// Numbers sort before words.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Identifier {
    Number(u64),
    Word(String),
}

impl Requirement {
    pub(super) fn parse(text: &str, dialect: Dialect) -> Option<Self> {
        let condition = |text: &str| {
            let text = text.trim();
            let version = text.trim_start_matches(['<', '>', '=', '!', '~']);
            let comparison = match &text[..text.len() - version.len()] {
                "" => Comparison::Plain(Operator::Equal),
                "~>" if dialect == Dialect::Loose => Comparison::Compatible,
                "==" => return None,
                sign => Comparison::Plain(Operator::parse(sign)?),
            };
            Some((comparison, Version::parse(version.trim_start(), dialect)?))
        };
        let conditions = text.split(',').map(condition).collect::<Option<_>>()?;
        Some(Self {
            dialect,
            conditions,
        })
    }

    pub(super) fn admits(&self, text: &str) -> bool {
        Version::parse(text, Dialect::Loose).is_some_and(|version| {
            self.conditions
                .iter()
                .all(|(comparison, bound)| self.holds(&version, *comparison, bound))
        })
    }

    fn holds(&self, version: &Version, comparison: Comparison, bound: &Version) -> bool {
        let order = version.order(bound);
        let comparable = self.dialect == Dialect::Semver
            || version.is_release()
            || (!bound.is_release() && version.order_of_numbers(bound).is_eq());
        match comparison {
            Comparison::Plain(Operator::NotEqual) => order.is_ne(),
            Comparison::Plain(operator) => comparable && operator.admits(order) == Some(true),
            Comparison::Compatible => {
                comparable
                    && version.is_release() == bound.is_release()
                    && order.is_ge()
                    && (0..bound.numbers.len() - 1).all(|at| version.number(at) == bound.number(at))
            }
        }
    }
}

impl Version {
    fn parse(text: &str, dialect: Dialect) -> Option<Self> {
        let text = text.strip_prefix('v').unwrap_or(text);
        let (text, build) = text.split_once('+').unwrap_or((text, "0"));
        identifiers(build)?;
        let suffix = text.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
        let numbers = text[..text.len() - suffix.len()].split('.');
        let prerelease = match suffix.strip_prefix('-') {
            _ if suffix.is_empty() => Vec::new(),
            Some(prerelease) => identifiers(prerelease)?,
            None if dialect == Dialect::Loose => identifiers(suffix)?,
            None => return None,
        };
        Some(Self {
            numbers: numbers
                .map(|text| text.parse().ok())
                .collect::<Option<_>>()?,
            prerelease,
        })
    }

    fn is_release(&self) -> bool {
        self.prerelease.is_empty()
    }

    fn number(&self, position: usize) -> u64 {
        self.numbers.get(position).copied().unwrap_or(0)
    }

    fn order_of_numbers(&self, other: &Self) -> Ordering {
        let positions = 0..self.numbers.len().max(other.numbers.len());
        let ours = positions.clone().map(|at| self.number(at));
        ours.cmp(positions.map(|at| other.number(at)))
    }

    fn order(&self, other: &Self) -> Ordering {
        self.order_of_numbers(other)
            .then(self.is_release().cmp(&other.is_release()))
            .then_with(|| self.prerelease.cmp(&other.prerelease))
    }
}

fn identifiers(text: &str) -> Option<Vec<Identifier>> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '~');
    text.split('.')
        .map(|part| {
            (!part.is_empty() && part.chars().all(allowed)).then(|| {
                part.parse()
                    .map_or_else(|_| Identifier::Word(part.into()), Identifier::Number)
            })
        })
        .collect()
}
