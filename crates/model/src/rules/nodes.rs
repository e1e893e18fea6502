//! What a node offers, and how work chooses among nodes.

use std::fmt;

use super::{Condition, Labels, Selector};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeTraits {
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// Unlike an ineligible node, it takes work that tolerates this.
    pub cordoned: bool,
    /// How many volumes of each driver it can attach. Other drivers have no limit.
    pub attach_limits: Vec<(String, u32)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: Effect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Effect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{:?}", self.key, self.value, self.effect)
    }
}

/// In each field `None` stands for any.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Toleration {
    pub key: Option<String>,
    pub value: Option<String>,
    pub effect: Option<Effect>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tolerations {
    pub of_taints: Vec<Toleration>,
    pub of_cordon: bool,
}

impl Tolerations {
    pub fn cover(&self, taint: &Taint) -> bool {
        self.of_taints.iter().any(|it| {
            it.key.as_ref().is_none_or(|key| *key == taint.key)
                && it.value.as_ref().is_none_or(|value| *value == taint.value)
                && it.effect.is_none_or(|effect| effect == taint.effect)
        })
    }

    /// The first taint that keeps the work off a node.
    pub fn barred_by<'a>(&self, node: &'a NodeTraits) -> Option<&'a Taint> {
        (node.taints.iter()).find(|it| it.effect != Effect::PreferNoSchedule && !self.cover(it))
    }

    /// Whether a node would rather not have the work.
    pub fn is_discouraged_by(&self, node: &NodeTraits) -> bool {
        (node.taints.iter()).any(|it| it.effect == Effect::PreferNoSchedule && !self.cover(it))
    }
}

/// Conditions on a node's labels and on its name, which must all be met.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct NodeTerm {
    pub labels: Selector,
    pub name: Vec<Condition>,
}

/// Terms of which one must be met. With none, it selects no node.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NodeSelector(pub Vec<NodeTerm>);

impl NodeSelector {
    pub fn any_node() -> Self {
        Self(vec![NodeTerm::default()])
    }

    pub fn only(name: &str) -> Self {
        Self(vec![NodeTerm {
            labels: Selector::default(),
            name: vec![Condition::In(vec![name.to_owned()])],
        }])
    }

    pub fn admits(&self, name: &str, labels: &Labels) -> bool {
        self.0.iter().any(|term| {
            term.labels.matches(labels) && term.name.iter().all(|it| it.is_met_by(Some(name)))
        })
    }

    pub(super) fn is_pinned(&self) -> bool {
        (self.0.iter()).all(|term| term.name.iter().any(|it| matches!(it, Condition::In(_))))
    }
}

impl fmt::Display for NodeSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("(no terms)");
        }
        for (position, term) in self.0.iter().enumerate() {
            let or = if position > 0 { " or " } else { "" };
            write!(f, "{or}{}", term.labels)?;
            for (position, condition) in term.name.iter().enumerate() {
                let is_first = position == 0 && term.labels.0.is_empty();
                condition.write(if is_first { "name" } else { ",name" }, f)?;
            }
        }
        Ok(())
    }
}
