//! Types, and the conversions between them.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::{Entries, Value, ValueError};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    Any,
    Bool,
    Number,
    Text,
    List(Box<Type>),
    Set(Box<Type>),
    Map(Box<Type>),
    Tuple(Vec<Type>),
    Object(BTreeMap<Rc<str>, Type>),
}

impl Type {
    pub(crate) fn of(value: &Value) -> Self {
        let element = |first: Option<&Value>| Box::new(first.map_or(Self::Any, Self::of));
        let is_known = |value: &&Value| **value != Value::Null;
        match value {
            Value::Null => Self::Any,
            Value::Bool(_) => Self::Bool,
            Value::Number(_) => Self::Number,
            Value::Text(_) => Self::Text,
            Value::List(items) => Self::List(element(items.iter().find(is_known))),
            Value::Set(items) => Self::Set(element(items.iter().find(is_known))),
            Value::Map(entries) => Self::Map(element(entries.values().find(is_known))),
            Value::Tuple(items) => Self::Tuple(items.iter().map(Self::of).collect()),
            Value::Object(entries) => Self::Object(
                entries
                    .iter()
                    .map(|(key, value)| (key.clone(), Self::of(value)))
                    .collect(),
            ),
        }
    }

    /// The one type that all these values can be converted to.
    pub(crate) fn common<'a>(
        values: impl IntoIterator<Item = &'a Value>,
    ) -> Result<Self, ValueError> {
        let types: Vec<_> = values.into_iter().map(Self::of).collect();
        Self::unify(types.iter().collect()).ok_or(ValueError::MixedTypes)
    }

    pub(crate) fn is_primitive(&self) -> bool {
        matches!(self, Self::Bool | Self::Number | Self::Text)
    }

    fn parts(&self) -> Vec<&Self> {
        match self {
            Self::List(element) | Self::Set(element) | Self::Map(element) => vec![element],
            Self::Tuple(items) => items.iter().collect(),
            Self::Object(entries) => entries.values().collect(),
            _ => Vec::new(),
        }
    }

    /// Whether both are tuples of one length, or objects with the same keys.
    fn has_layout_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Tuple(ours), Self::Tuple(theirs)) => ours.len() == theirs.len(),
            (Self::Object(ours), Self::Object(theirs)) => ours.keys().eq(theirs.keys()),
            _ => false,
        }
    }

    fn unify(mut types: Vec<&Self>) -> Option<Self> {
        types.retain(|kind| **kind != Self::Any);
        let Some(&first) = types.first() else {
            return Some(Self::Any);
        };
        let all = |test: &dyn Fn(&Self) -> bool| types.iter().all(|kind| test(kind));
        if all(&|kind| kind == first) {
            return Some(first.clone());
        }
        if all(&Self::is_primitive) {
            return types.contains(&&Self::Text).then_some(Self::Text);
        }
        let parts: Vec<_> = types.iter().map(|kind| kind.parts()).collect();
        if all(&|kind| kind.has_layout_of(first)) {
            let columns = (0..parts[0].len())
                .map(|at| Self::unify(parts.iter().map(|row| row[at]).collect()));
            let columns = columns.collect::<Option<Vec<_>>>()?;
            return Some(match first {
                Self::Object(entries) => {
                    Self::Object(entries.keys().cloned().zip(columns).collect())
                }
                _ => Self::Tuple(columns),
            });
        }
        let collection = if all(&|kind| matches!(kind, Self::Object(_) | Self::Map(_))) {
            Self::Map
        } else if !all(&|kind| matches!(kind, Self::Tuple(_) | Self::List(_) | Self::Set(_))) {
            return None;
        } else if all(&|kind| !matches!(kind, Self::List(_)))
            && !all(&|kind| matches!(kind, Self::Tuple(_)))
        {
            Self::Set
        } else {
            Self::List
        };
        Some(collection(Box::new(Self::unify(parts.concat())?)))
    }

    pub(crate) fn convert(&self, value: &Value) -> Result<Value, ValueError> {
        Ok(match self {
            _ if *value == Value::Null => Value::Null,
            Self::Any => value.clone(),
            Self::Bool => Value::Bool(value.to_bool()?),
            Self::Number => Value::Number(value.to_number()?),
            Self::Text => Value::Text(value.to_text()?),
            Self::List(element) => Value::list(element.convert_all(value.items()?)?),
            Self::Set(element) => Value::set(element.convert_all(value.items()?)?),
            Self::Map(element) => {
                let entries = value.entries()?;
                let values = element.convert_all(&entries.values().cloned().collect::<Vec<_>>())?;
                Value::Map(
                    entries
                        .keys()
                        .cloned()
                        .zip(values)
                        .collect::<Entries>()
                        .into(),
                )
            }
            Self::Tuple(types) => {
                let items = value.items()?;
                if items.len() != types.len() {
                    return Err(ValueError::WrongLength {
                        wanted: types.len(),
                        found: items.len(),
                    });
                }
                Value::tuple(
                    types
                        .iter()
                        .zip(items)
                        .map(|(kind, item)| kind.convert(item))
                        .collect::<Result<_, _>>()?,
                )
            }
            Self::Object(types) => {
                let entries = value.entries()?;
                let convert = |(key, kind): (&Rc<str>, &Self)| {
                    let value = entries
                        .get(key)
                        .ok_or_else(|| ValueError::MissingAttribute(key.clone()))?;
                    let value = kind
                        .convert(value)
                        .map_err(|reason| ValueError::InAttribute(key.clone(), reason.into()))?;
                    Ok((key.clone(), value))
                };
                Value::object(
                    types
                        .iter()
                        .map(convert)
                        .collect::<Result<_, ValueError>>()?,
                )
            }
        })
    }

    /// Converts the elements of a collection, which end up of one type even if this is `any`.
    pub(crate) fn convert_all(&self, items: &[Value]) -> Result<Vec<Value>, ValueError> {
        let common = (*self == Self::Any)
            .then(|| Self::common(items))
            .transpose()?;
        items
            .iter()
            .map(|item| common.as_ref().unwrap_or(self).convert(item))
            .collect()
    }
}
