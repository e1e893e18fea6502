//! What expressions evaluate to.

mod error;
mod json;
mod kind;
mod number;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::rc::Rc;

use unicode_normalization::UnicodeNormalization;

pub(crate) use error::ValueError;
pub(crate) use json::quote;
pub(crate) use kind::Type;
pub(crate) use number::Number;

/// The most that one value may weigh; see [`Value::weight`].
pub(crate) const MAX_WEIGHT: usize = 16 << 20;
pub(crate) const MAX_DEPTH: usize = 50;
/// What any value weighs, before its contents.
pub(crate) const BASE_WEIGHT: usize = 32;

pub(crate) type Entries = BTreeMap<Rc<str>, Value>;

/// Cheap to clone. Ordered so that sets can be.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Value {
    Bool(bool),
    Number(Number),
    Text(Rc<str>),
    Tuple(Shared<Vec<Value>>),
    /// This, `Set` and `Map` hold values of one type.
    List(Shared<Vec<Value>>),
    Set(Shared<Vec<Value>>),
    Object(Shared<Entries>),
    Map(Shared<Entries>),
    Null,
}

/// A collection that knows its size. Sharing lets a few lines describe a value that could never be
/// written out, so sizes must be known without a walk.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shared<T>(Rc<Measured<T>>);

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Measured<T> {
    contents: T,
    weight: usize,
    depth: usize,
}

impl<T> Deref for Shared<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.contents
    }
}

fn measure<'a>(values: impl Iterator<Item = &'a Value>) -> (usize, usize) {
    values.fold((BASE_WEIGHT, 1), |(weight, depth), value| {
        (
            weight.saturating_add(value.weight()),
            depth.max(value.depth() + 1),
        )
    })
}

impl From<Vec<Value>> for Shared<Vec<Value>> {
    fn from(contents: Vec<Value>) -> Self {
        let (weight, depth) = measure(contents.iter());
        Self(Rc::new(Measured {
            contents,
            weight,
            depth,
        }))
    }
}

impl From<Entries> for Shared<Entries> {
    fn from(contents: Entries) -> Self {
        let (values, depth) = measure(contents.values());
        let keys: usize = contents.keys().map(|key| BASE_WEIGHT + key.len()).sum();
        Self(Rc::new(Measured {
            contents,
            weight: values.saturating_add(keys),
            depth,
        }))
    }
}

impl Value {
    /// HCL keeps all text in Unicode's composed form.
    pub(crate) fn text(text: &str) -> Self {
        if text.is_ascii() {
            Self::Text(text.into())
        } else {
            Self::Text(text.nfc().collect::<String>().into())
        }
    }

    pub(crate) fn count(count: usize) -> Self {
        Self::Number(i64::try_from(count).unwrap_or(i64::MAX).into())
    }

    pub(crate) fn tuple(items: Vec<Self>) -> Self {
        Self::Tuple(items.into())
    }

    pub(crate) fn list(items: Vec<Self>) -> Self {
        Self::List(items.into())
    }

    pub(crate) fn set(mut items: Vec<Self>) -> Self {
        items.sort();
        items.dedup();
        Self::Set(items.into())
    }

    pub(crate) fn object(entries: Entries) -> Self {
        Self::Object(entries.into())
    }

    /// Roughly the bytes that the value would take, written out.
    pub(crate) fn weight(&self) -> usize {
        match self {
            Self::Null | Self::Bool(_) => BASE_WEIGHT,
            Self::Number(number) if number.to_i64().is_some() => BASE_WEIGHT,
            // These are slow to print rather than large.
            Self::Number(_) => 128 * BASE_WEIGHT,
            Self::Text(text) => BASE_WEIGHT + text.len(),
            Self::Tuple(items) | Self::List(items) | Self::Set(items) => items.0.weight,
            Self::Object(entries) | Self::Map(entries) => entries.0.weight,
        }
    }

    pub(crate) fn depth(&self) -> usize {
        match self {
            Self::Tuple(items) | Self::List(items) | Self::Set(items) => items.0.depth,
            Self::Object(entries) | Self::Map(entries) => entries.0.depth,
            _ => 0,
        }
    }

    /// For messages.
    pub(crate) fn description(&self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Bool(_) => "a bool",
            Self::Number(_) => "a number",
            Self::Text(_) => "a string",
            Self::Tuple(_) | Self::List(_) => "a list",
            Self::Set(_) => "a set",
            Self::Object(_) => "an object",
            Self::Map(_) => "a map",
        }
    }

    pub(crate) fn is_not(&self, wanted: &'static str) -> ValueError {
        let found = self.description();
        ValueError::WrongType { wanted, found }
    }

    pub(crate) fn to_text(&self) -> Result<Rc<str>, ValueError> {
        match self {
            Self::Text(text) => Ok(text.clone()),
            Self::Number(number) => Ok(number.to_string().into()),
            Self::Bool(value) => Ok(value.to_string().into()),
            _ => Err(self.is_not("a string")),
        }
    }

    pub(crate) fn to_number(&self) -> Result<Number, ValueError> {
        match self {
            Self::Number(number) => Ok(number.clone()),
            Self::Text(text) => Number::parse(text).ok_or_else(|| wrong_text(text, "a number")),
            _ => Err(self.is_not("a number")),
        }
    }

    pub(crate) fn to_i64(&self) -> Result<i64, ValueError> {
        let number = self.to_number()?;
        number
            .to_i64()
            .ok_or_else(|| ValueError::NotAnInteger(number.to_f64()))
    }

    pub(crate) fn to_bool(&self) -> Result<bool, ValueError> {
        match self {
            Self::Bool(value) => Ok(*value),
            Self::Text(text) => match &**text {
                "true" | "1" => Ok(true),
                "false" | "0" => Ok(false),
                _ => Err(wrong_text(text, "true or false")),
            },
            _ => Err(self.is_not("true or false")),
        }
    }

    /// The elements of a tuple, a list or a set.
    pub(crate) fn items(&self) -> Result<&[Self], ValueError> {
        match self {
            Self::Tuple(items) | Self::List(items) | Self::Set(items) => Ok(items),
            _ => Err(self.is_not("a list")),
        }
    }

    pub(crate) fn entries(&self) -> Result<&Entries, ValueError> {
        match self {
            Self::Object(entries) | Self::Map(entries) => Ok(entries),
            _ => Err(self.is_not("a map")),
        }
    }

    /// The keys and values that a loop visits. A set's keys are its elements.
    pub(crate) fn pairs(&self) -> Result<Vec<(Self, Self)>, ValueError> {
        Ok(match self {
            Self::Tuple(items) | Self::List(items) => {
                (0..).map(Self::count).zip(items.iter().cloned()).collect()
            }
            Self::Set(items) => items
                .iter()
                .map(|item| (item.clone(), item.clone()))
                .collect(),
            Self::Object(entries) | Self::Map(entries) => entries
                .iter()
                .map(|(key, value)| (Self::Text(key.clone()), value.clone()))
                .collect(),
            _ => return Err(self.is_not("a list, a set or a map")),
        })
    }

    pub(crate) fn index(&self, key: &Self) -> Result<Self, ValueError> {
        match self {
            Self::Tuple(items) | Self::List(items) => {
                let index = key.to_i64()?;
                let item = usize::try_from(index)
                    .ok()
                    .and_then(|index| items.get(index));
                item.cloned().ok_or(ValueError::NoSuchIndex {
                    index,
                    length: items.len(),
                })
            }
            Self::Object(entries) | Self::Map(entries) => {
                let key = key.to_text()?;
                entries.get(&key).cloned().ok_or(ValueError::NoSuchKey(key))
            }
            _ => Err(ValueError::NotIndexable(self.description())),
        }
    }
}

fn wrong_text(text: &Rc<str>, wanted: &'static str) -> ValueError {
    if text.starts_with("${") && text.ends_with('}') {
        let reference = text.clone();
        ValueError::NotYetKnown { wanted, reference }
    } else {
        ValueError::WrongText { wanted }
    }
}
