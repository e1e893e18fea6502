//! Evaluating expressions.

mod call;
mod name;
mod operator;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

pub(crate) use name::{Locals, Scope};

use crate::budget::{Budget, check_weight};
use crate::error::{Outcome, Span};
use crate::syntax::{Expression, For, Iteration, Kind, Part};
use crate::value::{BASE_WEIGHT, Entries, MAX_DEPTH, Type, Value, ValueError};

/// Locals that refer to locals nest further than any one expression.
const MAX_RECURSION: usize = 150;

pub(crate) struct Evaluator<'a> {
    text: &'a str,
    /// Defaults and variable files may use neither names nor functions.
    constant: bool,
    variables: Value,
    locals: Locals<'a>,
    known_locals: RefCell<BTreeMap<String, Option<Value>>>,
    /// Where relative paths start; `None` if files may not be read.
    files: Option<&'a Path>,
    budget: Budget,
    recursion: Cell<usize>,
}

impl<'a> Evaluator<'a> {
    pub(crate) fn new(
        text: &'a str,
        variables: Entries,
        locals: Locals<'a>,
        files: Option<&'a Path>,
    ) -> Self {
        Self {
            text,
            constant: false,
            variables: Value::object(variables),
            locals,
            known_locals: RefCell::default(),
            files,
            budget: Budget::default(),
            recursion: Cell::new(0),
        }
    }

    pub(crate) fn for_constants() -> Self {
        Self {
            constant: true,
            ..Self::new("", Entries::new(), Locals::new(), None)
        }
    }

    pub(crate) fn charge(&self, span: Span, cost: usize) -> Outcome<()> {
        self.budget.charge(span, cost)
    }

    /// Evaluates an expression whose whole value is about to be walked.
    pub(crate) fn consume(&self, expression: &Expression, scope: &Scope<'_>) -> Outcome<Value> {
        let value = self.evaluate(expression, scope)?;
        self.charge(expression.span, value.weight())?;
        Ok(value)
    }

    /// `None` if the expression fails. Running out of budget is not forgiven.
    pub(crate) fn attempt(
        &self,
        expression: &Expression,
        scope: &Scope<'_>,
    ) -> Outcome<Option<Value>> {
        match self.evaluate(expression, scope) {
            Ok(value) => Ok(Some(value)),
            Err(fault) => self.charge(expression.span, fault.weight()).map(|()| None),
        }
    }

    /// Evaluates and converts, blaming the expression if that fails.
    pub(crate) fn evaluate_as<T>(
        &self,
        expression: &Expression,
        scope: &Scope<'_>,
        convert: impl FnOnce(&Value) -> Result<T, ValueError>,
    ) -> Outcome<T> {
        convert(&self.consume(expression, scope)?).map_err(|reason| expression.span.fault(reason))
    }

    pub(crate) fn evaluate(&self, expression: &Expression, scope: &Scope<'_>) -> Outcome<Value> {
        let span = expression.span;
        self.charge(span, BASE_WEIGHT)?;
        let value = self.deeper(span, || self.dispatch(expression, scope))?;
        check_weight(span, value.weight())?;
        if value.depth() > MAX_DEPTH {
            return Err(span.fault(format!(
                "this value is nested more than {MAX_DEPTH} levels deep"
            )));
        }
        Ok(value)
    }

    fn dispatch(&self, expression: &Expression, scope: &Scope<'_>) -> Outcome<Value> {
        let span = expression.span;
        match &expression.kind {
            Kind::Literal(value) => Ok(value.clone()),
            Kind::Wrapped(inner) => self.evaluate(inner, scope),
            Kind::Template(parts) => self.template(parts, scope, span),
            Kind::Tuple(items) => self.tuple(items, scope),
            Kind::Object(entries) => self.object(entries, scope),
            Kind::Name(_) => self.traverse(expression, &[], scope),
            Kind::Traversal(root, steps) => self.traverse(root, steps, scope),
            Kind::Call(_) if self.constant => Err(span
                .fault("functions cannot be called here")
                .help(USE_A_LOCAL)),
            Kind::Call(call) => self.call(call, scope, span),
            Kind::Negate(operand) => self.negate(operand, scope),
            Kind::Not(operand) => {
                self.evaluate_as(operand, scope, |value| Ok(Value::Bool(!value.to_bool()?)))
            }
            Kind::Chain(first, rest) => self.chain(first, rest, scope),
            Kind::Conditional(parts) => self.conditional(parts, scope),
            Kind::For(comprehension) => self.comprehension(comprehension, scope),
        }
    }

    fn tuple(&self, items: &[Expression], scope: &Scope<'_>) -> Outcome<Value> {
        let items = items.iter().map(|item| self.evaluate(item, scope));
        items.collect::<Outcome<_>>().map(Value::tuple)
    }

    fn object(&self, entries: &[(Expression, Expression)], scope: &Scope<'_>) -> Outcome<Value> {
        let mut object = Entries::new();
        for (key, value) in entries {
            object.insert(
                self.evaluate_as(key, scope, Value::to_text)?,
                self.evaluate(value, scope)?,
            );
        }
        Ok(Value::object(object))
    }

    /// The result takes the type that both branches share. An error in the other one does not count.
    fn conditional(
        &self,
        [condition, yes, no]: &[Expression; 3],
        scope: &Scope<'_>,
    ) -> Outcome<Value> {
        let holds = self.evaluate_as(condition, scope, Value::to_bool)?;
        let (taken, other) = if holds { (yes, no) } else { (no, yes) };
        let value = self.consume(taken, scope)?;
        let other = self.attempt(other, scope)?.unwrap_or(Value::Null);
        self.charge(taken.span, other.weight())?;
        Type::common([&value, &other])
            .and_then(|common| common.convert(&value))
            .map_err(|_| {
                yes.span.to(no.span).fault(format!(
                    "both results must be of one type, but one is {} and the other {}",
                    value.description(),
                    other.description()
                ))
            })
    }

    fn iterate(
        &self,
        iteration: &Iteration,
        scope: &Scope<'_>,
        mut visit: impl FnMut(&Scope<'_>) -> Outcome<()>,
    ) -> Outcome<()> {
        let span = iteration.collection.span;
        let pairs = self
            .evaluate(&iteration.collection, scope)?
            .pairs()
            .map_err(|reason| span.fault(reason))?;
        self.charge(span, pairs.len() * BASE_WEIGHT)?;
        for (key, value) in pairs {
            let keyed = scope.with(iteration.key.as_deref().unwrap_or(""), key);
            visit(&keyed.with(&iteration.value, value))?;
        }
        Ok(())
    }

    fn comprehension(&self, spec: &For, scope: &Scope<'_>) -> Outcome<Value> {
        let mut items = Vec::new();
        let mut groups = BTreeMap::<Rc<str>, Vec<Value>>::new();
        self.iterate(&spec.iteration, scope, |scope| {
            if let Some(filter) = &spec.filter
                && !self.evaluate_as(filter, scope, Value::to_bool)?
            {
                return Ok(());
            }
            let value = self.evaluate(&spec.value, scope)?;
            let Some(key) = &spec.key else {
                items.push(value);
                return Ok(());
            };
            let name = self.evaluate_as(key, scope, Value::to_text)?;
            if !spec.groups && groups.contains_key(&name) {
                let fault = key.span.fault(format!("two items have the key {name:?}"));
                return Err(fault.help("write ... after the value to gather them into a list"));
            }
            groups.entry(name).or_default().push(value);
            Ok(())
        })?;
        if spec.key.is_none() {
            return Ok(Value::tuple(items));
        }
        let gather = |mut values: Vec<Value>| {
            if spec.groups {
                Value::tuple(values)
            } else {
                values.remove(0)
            }
        };
        Ok(Value::object(
            groups
                .into_iter()
                .map(|(key, values)| (key, gather(values)))
                .collect(),
        ))
    }

    fn template(&self, parts: &[Part], scope: &Scope<'_>, span: Span) -> Outcome<Value> {
        let mut text = String::new();
        self.render(parts, scope, span, &mut text)?;
        Ok(Value::text(&text))
    }

    fn render(
        &self,
        parts: &[Part],
        scope: &Scope<'_>,
        span: Span,
        text: &mut String,
    ) -> Outcome<()> {
        for part in parts {
            match part {
                Part::Text(literal) => {
                    self.charge(span, literal.len())?;
                    text.push_str(literal);
                }
                Part::Value(value) => {
                    text.push_str(&self.evaluate_as(value, scope, Value::to_text)?)
                }
                Part::If(condition, yes, no) => {
                    let holds = self.evaluate_as(condition, scope, Value::to_bool)?;
                    self.deeper(span, || {
                        self.render(if holds { yes } else { no }, scope, span, text)
                    })?;
                }
                Part::For(iteration, body) => self.deeper(span, || {
                    self.iterate(iteration, scope, |scope| {
                        self.render(body, scope, span, text)
                    })
                })?,
            }
            check_weight(span, text.len())?;
        }
        Ok(())
    }

    /// Guards the stack.
    fn deeper<T>(&self, span: Span, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        if self.recursion.get() == MAX_RECURSION {
            return Err(span.fault(format!(
                "expressions and locals nest more than {MAX_RECURSION} levels deep"
            )));
        }
        self.recursion.update(|depth| depth + 1);
        let result = work();
        self.recursion.update(|depth| depth - 1);
        result
    }
}

const USE_A_LOCAL: &str =
    "a variable's value must be a constant; compute with it in a locals block";
