//! The functions of Nomad's job files.

mod collection;
mod crypto;
mod encoding;
mod file;
mod format;
mod network;
mod numeric;
mod text;
mod time;
mod yaml_decode;
mod yaml_encode;

use std::ops::RangeInclusive;
use std::path::Path;
use std::rc::Rc;

use crate::budget::{Budget, check_weight};
use crate::error::{Fault, Outcome, Span};
use crate::value::{Entries, Number, Value, ValueError};

/// A name, how many arguments it takes, and what it does.
pub(crate) type Function = (
    &'static str,
    RangeInclusive<usize>,
    fn(&Arguments<'_>) -> Outcome<Value>,
);

const MANY: usize = usize::MAX;

fn functions() -> impl Iterator<Item = &'static Function> {
    [
        collection::FUNCTIONS,
        crypto::FUNCTIONS,
        encoding::FUNCTIONS,
        file::FUNCTIONS,
        format::FUNCTIONS,
        network::FUNCTIONS,
        numeric::FUNCTIONS,
        text::FUNCTIONS,
        time::FUNCTIONS,
    ]
    .into_iter()
    .flatten()
}

pub(crate) fn find(name: &str) -> Option<&'static Function> {
    functions().find(|(known, ..)| *known == name)
}

pub(crate) fn names<'a>() -> impl Iterator<Item = &'a str> {
    functions().map(|(name, ..)| *name)
}

pub(crate) fn call(
    (name, arity, function): &Function,
    arguments: &Arguments<'_>,
) -> Outcome<Value> {
    if !arity.contains(&arguments.len()) {
        let wanted = match (*arity.start(), *arity.end()) {
            (least, MANY) => format!("at least {least}"),
            (least, most) if least == most => least.to_string(),
            (least, most) => format!("{least} to {most}"),
        };
        return Err(arguments.span.fault(format!(
            "{name} takes {wanted} argument(s), not {}",
            arguments.len()
        )));
    }
    let result = function(arguments)?;
    arguments.charge(result.weight())?;
    Ok(result)
}

/// The arguments of one call. [`call`] checks their number before a function sees them.
pub(crate) struct Arguments<'a> {
    pub name: &'a str,
    pub span: Span,
    pub values: Vec<(Value, Span)>,
    pub budget: &'a Budget,
    /// Where relative paths start; `None` if files may not be read.
    pub files: Option<&'a Path>,
}

impl Arguments<'_> {
    fn len(&self) -> usize {
        self.values.len()
    }

    fn value(&self, position: usize) -> &Value {
        &self.values[position].0
    }

    fn values(&self) -> impl Iterator<Item = &Value> {
        self.values.iter().map(|(value, _)| value)
    }

    fn fail(&self, reason: impl std::fmt::Display) -> Fault {
        self.span.fault(format!("{}: {reason}", self.name))
    }

    fn reject(&self, position: usize, reason: impl std::fmt::Display) -> Fault {
        self.values[position]
            .1
            .fault(format!("{}: {reason}", self.name))
    }

    fn get<'a, T>(
        &'a self,
        position: usize,
        read: impl FnOnce(&'a Value) -> Result<T, ValueError>,
    ) -> Outcome<T> {
        read(self.value(position)).map_err(|reason| self.reject(position, reason))
    }

    /// Reads every argument from `first` on.
    fn rest<'a, T>(
        &'a self,
        first: usize,
        read: impl Fn(&'a Value) -> Result<T, ValueError>,
    ) -> Outcome<Vec<T>> {
        (first..self.len())
            .map(|position| self.get(position, &read))
            .collect()
    }

    fn text(&self, position: usize) -> Outcome<Rc<str>> {
        self.get(position, Value::to_text)
    }

    fn number(&self, position: usize) -> Outcome<Number> {
        self.get(position, Value::to_number)
    }

    fn integer(&self, position: usize) -> Outcome<i64> {
        self.get(position, Value::to_i64)
    }

    fn size(&self, position: usize) -> Outcome<usize> {
        usize::try_from(self.integer(position)?)
            .map_err(|_| self.reject(position, "this must not be negative"))
    }

    fn items(&self, position: usize) -> Outcome<&[Value]> {
        self.get(position, Value::items)
    }

    fn entries(&self, position: usize) -> Outcome<&Entries> {
        self.get(position, Value::entries)
    }

    /// Refuses to go on if the result would weigh too much.
    fn expect_weight(&self, weight: usize) -> Outcome<()> {
        check_weight(self.span, weight)
    }

    /// Accounts for work that the size of the result does not show.
    fn charge(&self, cost: usize) -> Outcome<()> {
        self.budget.charge(self.span, cost)
    }

    /// For the many functions from one string to another.
    fn map_text<T: AsRef<str>>(&self, map: impl FnOnce(&str) -> T) -> Outcome<Value> {
        Ok(Value::text(map(&self.text(0)?).as_ref()))
    }
}

fn texts(value: &Value) -> Result<Vec<Rc<str>>, ValueError> {
    value.items()?.iter().map(Value::to_text).collect()
}
