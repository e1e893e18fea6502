//! What names stand for, and the steps taken from them.

use std::collections::BTreeMap;

use super::{Evaluator, USE_A_LOCAL};
use crate::error::{Outcome, Span};
use crate::syntax::{Expression, Kind, Step, StepKind};
use crate::value::{BASE_WEIGHT, Value};

pub(crate) type Locals<'a> = BTreeMap<&'a str, &'a Expression>;

/// The variables of the loops and dynamic blocks around an expression.
pub(crate) struct Scope<'a>(Option<(&'a Scope<'a>, &'a str, Value)>);

impl<'a> Scope<'a> {
    pub(crate) const EMPTY: Self = Self(None);

    pub(crate) fn with(&'a self, name: &'a str, value: Value) -> Self {
        Self(Some((self, name, value)))
    }

    fn get(&self, wanted: &str) -> Option<&Value> {
        let (outer, name, value) = self.0.as_ref()?;
        if *name == wanted {
            Some(value)
        } else {
            outer.get(wanted)
        }
    }
}

impl Step {
    /// The key, if it is written out rather than computed.
    fn fixed_key(&self) -> Option<Value> {
        match &self.kind {
            StepKind::Attribute(name) => Some(Value::text(name)),
            StepKind::Index(Expression {
                kind: Kind::Literal(key),
                ..
            }) => Some(key.clone()),
            _ => None,
        }
    }
}

impl Evaluator<'_> {
    pub(super) fn traverse(
        &self,
        root: &Expression,
        steps: &[Step],
        scope: &Scope<'_>,
    ) -> Outcome<Value> {
        let (value, taken) = match &root.kind {
            Kind::Name(name) => self.resolve(name, root.span, steps, scope)?,
            _ => (self.evaluate(root, scope)?, 0),
        };
        self.follow(value, &steps[taken..], scope)
    }

    /// The value of a name, and how many of the steps went into finding it.
    fn resolve(
        &self,
        name: &str,
        span: Span,
        steps: &[Step],
        scope: &Scope<'_>,
    ) -> Outcome<(Value, usize)> {
        self.charge(
            span,
            steps
                .last()
                .map_or(span, |last| span.to(last.span))
                .range()
                .len(),
        )?;
        if let Some(value) = scope.get(name) {
            return Ok((value.clone(), 0));
        }
        if self.constant {
            return Err(span
                .fault(format!("{name} cannot be used here"))
                .help(USE_A_LOCAL));
        }
        let member = steps
            .first()
            .and_then(|step| Some((step.fixed_key()?.to_text().ok()?, span.to(step.span))));
        match (name, member) {
            ("var", Some((member, span))) => Ok((self.variable(&member, span)?, 1)),
            ("var", None) => Ok((self.variables.clone(), 0)),
            ("local", Some((member, span))) => Ok((self.local(&member, span)?, 1)),
            ("local", None) => Ok((self.all_locals()?, 0)),
            _ => {
                let fixed = steps
                    .iter()
                    .take_while(|step| step.fixed_key().is_some())
                    .count();
                let span = steps[..fixed]
                    .last()
                    .map_or(span, |last| span.to(last.span));
                Ok((Value::text(&self.left_for_run_time(span)?), fixed))
            }
        }
    }

    /// An unknown name is taken for one that a node will fill in, and stays as it was written.
    fn left_for_run_time(&self, span: Span) -> Outcome<String> {
        let (before, after) = (
            self.text[..span.start].trim_end(),
            self.text[span.end..].trim_start().trim_start_matches('~'),
        );
        let with_blanks = before.len()..self.text.len() - after.len();
        self.charge(span, with_blanks.len())?;
        Ok(if before.ends_with("${") && after.starts_with('}') {
            format!("${{{}}}", &self.text[with_blanks])
        } else {
            format!("${{{}}}", &self.text[span.range()])
        })
    }

    fn variable(&self, name: &str, span: Span) -> Outcome<Value> {
        let variables = self
            .variables
            .entries()
            .map_err(|reason| span.fault(reason))?;
        variables.get(name).cloned().ok_or_else(|| {
            span.fault(format!("there is no variable {name:?}"))
                .help(format!(
                    "declare it with a block: variable {name:?} {{ ... }}"
                ))
                .suggest(name, variables.keys().map(|key| &**key))
        })
    }

    /// Locals are evaluated on first use, so they may be written in any order.
    fn local(&self, name: &str, span: Span) -> Outcome<Value> {
        let Some((&name, expression)) = self.locals.get_key_value(name) else {
            return Err(span
                .fault(format!("there is no local {name:?}"))
                .suggest(name, self.locals.keys().copied()));
        };
        match self.known_locals.borrow().get(name) {
            Some(Some(value)) => return Ok(value.clone()),
            Some(None) => return Err(span.fault(format!("local.{name} depends on itself"))),
            None => {}
        }
        self.known_locals.borrow_mut().insert(name.into(), None);
        let value = self.evaluate(expression, &Scope::EMPTY);
        match &value {
            Ok(value) => self
                .known_locals
                .borrow_mut()
                .insert(name.into(), Some(value.clone())),
            Err(_) => self.known_locals.borrow_mut().remove(name),
        };
        value
    }

    pub(crate) fn all_locals(&self) -> Outcome<Value> {
        let mut in_order: Vec<_> = self.locals.iter().collect();
        in_order.sort_by_key(|(_, expression)| expression.span.start);
        let entries = in_order.into_iter().map(|(name, expression)| {
            self.charge(expression.span, BASE_WEIGHT + name.len())?;
            Ok(((*name).into(), self.local(name, expression.span)?))
        });
        entries.collect::<Outcome<_>>().map(Value::object)
    }

    fn follow(&self, mut value: Value, steps: &[Step], scope: &Scope<'_>) -> Outcome<Value> {
        for Step { span, kind } in steps {
            self.charge(*span, BASE_WEIGHT + span.range().len())?;
            value = match kind {
                StepKind::Attribute(name) => attribute(&value, name, *span)?,
                StepKind::Index(key) => self.evaluate_as(key, scope, |key| value.index(key))?,
                StepKind::Splat(steps) => {
                    self.deeper(*span, || self.splat(value, steps, scope, *span))?
                }
            };
        }
        Ok(value)
    }

    fn splat(&self, value: Value, steps: &[Step], scope: &Scope<'_>, span: Span) -> Outcome<Value> {
        let items = match &value {
            Value::Null => &[],
            _ => value.items().unwrap_or(std::slice::from_ref(&value)),
        };
        self.charge(span, items.len() * BASE_WEIGHT)?;
        let results = items
            .iter()
            .map(|item| self.follow(item.clone(), steps, scope));
        let results = results.collect::<Outcome<_>>()?;
        Ok(match value {
            Value::List(_) | Value::Set(_) => Value::list(results),
            _ => Value::tuple(results),
        })
    }
}

fn attribute(value: &Value, name: &str, span: Span) -> Outcome<Value> {
    let entries = value
        .entries()
        .map_err(|_| span.fault(format!("{} has no attributes", value.description())))?;
    entries.get(name).cloned().ok_or_else(|| {
        span.fault(format!("there is no attribute {name:?}"))
            .suggest(name, entries.keys().map(|key| &**key))
    })
}
