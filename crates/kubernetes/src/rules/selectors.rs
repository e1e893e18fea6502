//! Selectors of labels and of nodes.

use muster_model::rules::{Condition, Labels, NodeSelector, NodeTerm, Requirement, Selector};
use serde::Deserialize;

use super::error::SelectorError;
use crate::objects::Raw;

/// `None` if it is no label selector that muster can evaluate.
pub(crate) fn selector(raw: &Raw) -> Option<Selector> {
    raw.parse::<LabelSelector>().ok()?.translate().ok()
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Expression {
    key: String,
    operator: String,
    values: Vec<String>,
}

impl Expression {
    fn condition(&self) -> Result<Condition, SelectorError> {
        let Self {
            operator, values, ..
        } = self;
        let bound = || {
            let only = values.first().filter(|_| values.len() == 1);
            let number = only.and_then(|it| it.parse().ok());
            number.ok_or_else(|| SelectorError::NotOneInteger {
                operator: operator.clone(),
                values: values.clone(),
            })
        };
        Ok(match operator.as_str() {
            "In" => Condition::In(values.clone()),
            "NotIn" => Condition::NotIn(values.clone()),
            "Exists" => Condition::Exists,
            "DoesNotExist" => Condition::Absent,
            "Gt" => Condition::Above(bound()?),
            "Lt" => Condition::Below(bound()?),
            _ => return Err(SelectorError::Operator(operator.clone())),
        })
    }

    fn requirement(&self) -> Result<Requirement, SelectorError> {
        Ok(Requirement {
            key: self.key.clone(),
            condition: self.condition()?,
        })
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct LabelSelector {
    match_labels: Labels,
    match_expressions: Vec<Expression>,
}

impl LabelSelector {
    pub(crate) fn translate(&self) -> Result<Selector, SelectorError> {
        let plain = (self.match_labels.iter()).map(|it| Ok(Requirement::equal(it.0, it.1)));
        let all = plain.chain(self.match_expressions.iter().map(Expression::requirement));
        all.collect::<Result<_, _>>().map(Selector)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct WrittenNodeTerm {
    match_expressions: Vec<Expression>,
    match_fields: Vec<Expression>,
}

impl WrittenNodeTerm {
    /// `None` for an empty term, which no node meets.
    pub(super) fn translate(&self) -> Result<Option<NodeTerm>, SelectorError> {
        let labels = self.match_expressions.iter().map(Expression::requirement);
        let name = self.match_fields.iter().map(|it| match it.key.as_str() {
            "metadata.name" => it.condition(),
            other => Err(SelectorError::Field(other.to_owned())),
        });
        let term = NodeTerm {
            labels: Selector(labels.collect::<Result<_, _>>()?),
            name: name.collect::<Result<_, _>>()?,
        };
        Ok(Some(term).filter(|it| *it != NodeTerm::default()))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct NodeTerms {
    node_selector_terms: Vec<WrittenNodeTerm>,
}

impl NodeTerms {
    /// The terms are alternatives, so one that cannot be evaluated is an error only if no other can.
    pub(crate) fn translate(&self) -> Result<NodeSelector, SelectorError> {
        let (mut terms, mut trouble) = (Vec::new(), None);
        for term in &self.node_selector_terms {
            match term.translate() {
                Ok(term) => terms.extend(term),
                Err(what) => trouble = Some(what),
            }
        }
        let trouble = trouble.filter(|_| terms.is_empty());
        trouble.map_or(Ok(NodeSelector(terms)), Err)
    }
}
