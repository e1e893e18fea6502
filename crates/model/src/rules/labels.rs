//! Labels, and selecting by them.

use std::fmt;
use std::sync::Arc;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// Keys and values, in the order of the keys. Cheap to clone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Labels(Arc<[(Box<str>, Box<str>)]>);

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find(|it| it.0 == key).map(|it| it.1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (&**key, &**value))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Of two values for one key, the first counts.
impl<K: Into<Box<str>>, V: Into<Box<str>>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let pairs = pairs.into_iter().map(|it| (it.0.into(), it.1.into()));
        let mut pairs: Vec<(Box<str>, Box<str>)> = pairs.collect();
        pairs.sort_by(|a, b| a.0.cmp(&b.0));
        pairs.dedup_by(|a, b| a.0 == b.0);
        Self(pairs.into())
    }
}

/// From a map, or from null.
impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Pairs;
        impl<'de> Visitor<'de> for Pairs {
            type Value = Labels;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a map of strings")
            }

            fn visit_unit<E>(self) -> Result<Labels, E> {
                Ok(Labels::default())
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Labels, A::Error> {
                std::iter::from_fn(|| map.next_entry::<Box<str>, Box<str>>().transpose()).collect()
            }
        }
        deserializer.deserialize_any(Pairs)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Condition {
    In(Vec<String>),
    /// Also met by having no value.
    NotIn(Vec<String>),
    Exists,
    Absent,
    Above(i64),
    Below(i64),
}

impl Condition {
    pub fn is_met_by(&self, value: Option<&str>) -> bool {
        let is_among = |values: &[String]| value.is_some_and(|it| values.iter().any(|v| v == it));
        let number = || value?.parse::<i64>().ok();
        match self {
            Self::In(values) => is_among(values),
            Self::NotIn(values) => !is_among(values),
            Self::Exists => value.is_some(),
            Self::Absent => value.is_none(),
            Self::Above(bound) => number().is_some_and(|it| it > *bound),
            Self::Below(bound) => number().is_some_and(|it| it < *bound),
        }
    }

    /// As `kubectl --selector` takes it.
    pub(super) fn write(&self, key: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::In(values) if values.len() == 1 => write!(f, "{key}={}", values[0]),
            Self::In(values) => write!(f, "{key} in ({})", values.join(",")),
            Self::NotIn(values) => write!(f, "{key} notin ({})", values.join(",")),
            Self::Exists => f.write_str(key),
            Self::Absent => write!(f, "!{key}"),
            Self::Above(bound) => write!(f, "{key}>{bound}"),
            Self::Below(bound) => write!(f, "{key}<{bound}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Requirement {
    pub key: String,
    pub condition: Condition,
}

impl Requirement {
    pub fn equal(key: &str, value: &str) -> Self {
        Self {
            key: key.to_owned(),
            condition: Condition::In(vec![value.to_owned()]),
        }
    }
}

/// Requirements that must all be met. With none, it selects everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector(pub Vec<Requirement>);

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        (self.0.iter()).all(|it| it.condition.is_met_by(labels.get(&it.key)))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, Requirement { key, condition }) in self.0.iter().enumerate() {
            f.write_str(if position > 0 { "," } else { "" })?;
            condition.write(key, f)?;
        }
        Ok(())
    }
}
