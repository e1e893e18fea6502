//! Arithmetic, comparison and logic.

use num_traits::Zero;

use super::{Evaluator, Scope};
use crate::error::{Outcome, Span};
use crate::syntax::{Expression, Operator};
use crate::value::{Number, Value};

impl Evaluator<'_> {
    pub(super) fn negate(&self, operand: &Expression, scope: &Scope<'_>) -> Outcome<Value> {
        let number = self.evaluate_as(operand, scope, Value::to_number)?;
        in_range(Number::new(-number.exact()), operand.span)
    }

    /// As in Nomad, `&&` and `||` evaluate both sides.
    pub(super) fn chain(
        &self,
        first: &Expression,
        rest: &[(Operator, Expression)],
        scope: &Scope<'_>,
    ) -> Outcome<Value> {
        let mut left = (self.consume(first, scope)?, first.span);
        for (operator, operand) in rest {
            let right = (self.consume(operand, scope)?, operand.span);
            left = (
                apply(*operator, &left, &right)?,
                first.span.to(operand.span),
            );
            self.charge(left.1, left.0.weight())?;
        }
        Ok(left.0)
    }
}

fn apply(operator: Operator, left: &(Value, Span), right: &(Value, Span)) -> Outcome<Value> {
    let truth =
        |(value, span): &(Value, Span)| value.to_bool().map_err(|reason| span.fault(reason));
    let number =
        |(value, span): &(Value, Span)| value.to_number().map_err(|reason| span.fault(reason));
    Ok(Value::Bool(match operator {
        Operator::Or => truth(left)? | truth(right)?,
        Operator::And => truth(left)? & truth(right)?,
        Operator::Equal => left.0 == right.0,
        Operator::NotEqual => left.0 != right.0,
        Operator::Less => number(left)? < number(right)?,
        Operator::LessOrEqual => number(left)? <= number(right)?,
        Operator::Greater => number(left)? > number(right)?,
        Operator::GreaterOrEqual => number(left)? >= number(right)?,
        _ => {
            return calculate(
                operator,
                &number(left)?,
                &number(right)?,
                left.1.to(right.1),
            );
        }
    }))
}

fn calculate(operator: Operator, left: &Number, right: &Number, span: Span) -> Outcome<Value> {
    let (left, right) = (left.exact(), right.exact());
    let exact = match operator {
        Operator::Add => left + right,
        Operator::Subtract => left - right,
        Operator::Multiply => left * right,
        Operator::Remainder if right.is_zero() => left.clone(),
        Operator::Remainder => left % right,
        _ if right.is_zero() => return Err(span.fault("division by zero")),
        _ => left / right,
    };
    in_range(Number::new(exact), span)
}

fn in_range(number: Option<Number>, span: Span) -> Outcome<Value> {
    number
        .map(Value::Number)
        .ok_or_else(|| span.fault("the result is out of range"))
}
