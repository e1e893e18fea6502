//! Calls of functions.

use super::{Evaluator, Scope};
use crate::error::{Outcome, Span};
use crate::functions::{self, Arguments};
use crate::syntax::Call;
use crate::value::Value;

/// These look at their arguments as written, rather than at their values.
const SPECIAL_FORMS: [&str; 3] = ["can", "try", "convert"];

impl Evaluator<'_> {
    pub(super) fn call(&self, call: &Call, scope: &Scope<'_>, span: Span) -> Outcome<Value> {
        let name = call.name.text.as_str();
        if SPECIAL_FORMS.contains(&name) {
            return self.special_form(call, scope, span);
        }
        let Some(function) = functions::find(name) else {
            let fault = call
                .name
                .span
                .fault(format!("there is no function named {name:?}"));
            return Err(fault.suggest(name, functions::names().chain(SPECIAL_FORMS)));
        };
        let arguments = Arguments {
            name,
            span,
            values: self.arguments(call, scope)?,
            budget: &self.budget,
            files: self.files,
        };
        functions::call(function, &arguments)
    }

    fn special_form(&self, call: &Call, scope: &Scope<'_>, span: Span) -> Outcome<Value> {
        match (call.name.text.as_str(), &call.arguments[..]) {
            ("can", [attempt]) => Ok(Value::Bool(self.attempt(attempt, scope)?.is_some())),
            ("try", [attempts @ .., last]) => {
                let success = attempts
                    .iter()
                    .find_map(|attempt| self.attempt(attempt, scope).transpose());
                success.unwrap_or_else(|| self.evaluate(last, scope))
            }
            ("convert", [value, kind]) => {
                self.charge(span, kind.span.range().len())?;
                let kind = kind.to_type(true)?;
                self.evaluate_as(value, scope, |value| kind.convert(value))
            }
            (name, _) => Err(span.fault(format!("wrong number of arguments for {name}"))),
        }
    }

    fn arguments(&self, call: &Call, scope: &Scope<'_>) -> Outcome<Vec<(Value, Span)>> {
        let values = call
            .arguments
            .iter()
            .map(|argument| Ok((self.consume(argument, scope)?, argument.span)));
        let mut values = values.collect::<Outcome<Vec<_>>>()?;
        if let Some((last, span)) = values.pop_if(|_| call.expands) {
            let items = last.items().map_err(|reason| span.fault(reason))?;
            values.extend(items.iter().map(|item| (item.clone(), span)));
        }
        Ok(values)
    }
}
