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
use std::rc::Rc;

use crate::error::{Fault, Outcome, Span};
use crate::eval::{Evaluator, Scope, check_weight};
use crate::syntax::Call;
use crate::value::{Entries, Number, Type, Value};

/// A name, how many arguments it takes, and what it does.
type Function = (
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

pub(crate) fn call(
    evaluator: &Evaluator<'_>,
    call: &Call,
    scope: &Scope<'_>,
    span: Span,
) -> Outcome<Value> {
    // These look at their arguments as written, rather than at their values.
    match (call.name.text.as_str(), &call.arguments[..]) {
        ("can", [attempt]) => return Ok(Value::Bool(evaluator.attempt(attempt, scope)?.is_some())),
        ("try", [attempts @ .., last]) => {
            let success = attempts
                .iter()
                .find_map(|attempt| evaluator.attempt(attempt, scope).transpose());
            return success.unwrap_or_else(|| evaluator.evaluate(last, scope));
        }
        ("convert", [value, kind]) => {
            evaluator.charge(span, kind.span.range().len())?;
            let kind = Type::from_expression(kind, true)?;
            return evaluator.evaluate_as(value, scope, |value| kind.convert(value));
        }
        (name @ ("can" | "try" | "convert"), _) => {
            return Err(span.fault(format!("wrong number of arguments for {name}")));
        }
        _ => {}
    }
    let name = call.name.text.as_str();
    let Some((_, arity, function)) = functions().find(|(known, ..)| *known == name) else {
        let names = functions()
            .map(|(name, ..)| *name)
            .chain(["can", "try", "convert"]);
        return Err(call
            .name
            .span
            .fault(format!("there is no function named {name:?}"))
            .suggest(name, names));
    };
    let arguments = Arguments {
        evaluator,
        name,
        span,
        values: evaluate_arguments(evaluator, call, scope)?,
    };
    if !arity.contains(&arguments.len()) {
        let wanted = match (*arity.start(), *arity.end()) {
            (least, MANY) => format!("at least {least}"),
            (least, most) if least == most => least.to_string(),
            (least, most) => format!("{least} to {most}"),
        };
        return Err(span.fault(format!(
            "{name} takes {wanted} argument(s), not {}",
            arguments.len()
        )));
    }
    let result = function(&arguments)?;
    evaluator.charge(span, result.weight())?;
    Ok(result)
}

fn evaluate_arguments(
    evaluator: &Evaluator<'_>,
    call: &Call,
    scope: &Scope<'_>,
) -> Outcome<Vec<(Value, Span)>> {
    let values = call
        .arguments
        .iter()
        .map(|argument| Ok((evaluator.consume(argument, scope)?, argument.span)));
    let mut values = values.collect::<Outcome<Vec<_>>>()?;
    if let Some((last, span)) = values.pop_if(|_| call.expands) {
        let items = last.items().map_err(|reason| span.fault(reason))?;
        values.extend(items.iter().map(|item| (item.clone(), span)));
    }
    Ok(values)
}

/// The arguments of one call. Their number has been checked.
struct Arguments<'a> {
    evaluator: &'a Evaluator<'a>,
    name: &'a str,
    span: Span,
    values: Vec<(Value, Span)>,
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
        read: impl FnOnce(&'a Value) -> Result<T, String>,
    ) -> Outcome<T> {
        read(self.value(position)).map_err(|reason| self.reject(position, reason))
    }

    /// Reads every argument from `first` on.
    fn rest<'a, T>(
        &'a self,
        first: usize,
        read: impl Fn(&'a Value) -> Result<T, String>,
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
        self.evaluator.charge(self.span, cost)
    }

    /// For the many functions from one string to another.
    fn map_text<T: AsRef<str>>(&self, map: impl FnOnce(&str) -> T) -> Outcome<Value> {
        Ok(Value::text(map(&self.text(0)?).as_ref()))
    }
}

fn texts(value: &Value) -> Result<Vec<Rc<str>>, String> {
    value.items()?.iter().map(Value::to_text).collect()
}
