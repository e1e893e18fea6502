//! Functions of numbers.

use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::Signed;

use super::{Arguments, Function, MANY};
use crate::error::Outcome;
use crate::value::{Number, Value};

const MAX_RANGE: usize = 1024;
const MAX_DIGITS: usize = 1024;

pub(super) const FUNCTIONS: &[Function] = &[
    ("abs", 1..=1, |args| {
        exact(args, args.number(0)?.exact().abs())
    }),
    ("ceil", 1..=1, |args| {
        exact(args, args.number(0)?.exact().ceil())
    }),
    ("floor", 1..=1, |args| {
        exact(args, args.number(0)?.exact().floor())
    }),
    ("log", 2..=2, |args| {
        float(args, |number, base| number.ln() / base.ln())
    }),
    ("max", 1..=MANY, |args| {
        number(args, args.rest(0, Value::to_number)?.into_iter().max())
    }),
    ("min", 1..=MANY, |args| {
        number(args, args.rest(0, Value::to_number)?.into_iter().min())
    }),
    ("parseint", 2..=2, parse_integer),
    ("pow", 2..=2, |args| float(args, f64::powf)),
    ("range", 1..=3, range),
    ("signum", 1..=1, |args| {
        Ok(Value::Number(args.integer(0)?.signum().into()))
    }),
];

fn number(args: &Arguments<'_>, result: Option<Number>) -> Outcome<Value> {
    result
        .map(Value::Number)
        .ok_or_else(|| args.fail("the result is not a number in range"))
}

fn exact(args: &Arguments<'_>, result: BigRational) -> Outcome<Value> {
    number(args, Number::new(result))
}

fn float(args: &Arguments<'_>, function: fn(f64, f64) -> f64) -> Outcome<Value> {
    number(
        args,
        Number::from_f64(function(args.number(0)?.to_f64(), args.number(1)?.to_f64())),
    )
}

/// Above base 36, capital letters are digits of their own.
fn parse_integer(args: &Arguments<'_>) -> Outcome<Value> {
    let Value::Text(text) = args.value(0) else {
        return Err(args.reject(0, args.value(0).is_not("a string")));
    };
    let base = u32::try_from(args.integer(1)?)
        .ok()
        .filter(|base| (2..=62).contains(base));
    let base = base.ok_or_else(|| args.reject(1, "the base must be between 2 and 62"))?;
    let digits = text.strip_prefix(['-', '+']).unwrap_or(text);
    let digit = |c: char| {
        let value = c.to_digit(36)?
            + if base > 36 && c.is_ascii_uppercase() {
                26
            } else {
                0
            };
        (value < base).then_some(value)
    };
    let magnitude = Some(digits)
        .filter(|digits| (1..=MAX_DIGITS).contains(&digits.len()))
        .and_then(|digits| {
            digits
                .chars()
                .try_fold(BigInt::ZERO, |sum, c| Some(sum * base + digit(c)?))
        })
        .ok_or_else(|| args.reject(0, format!("this is not a whole number in base {base}")))?;
    exact(
        args,
        if text.starts_with('-') {
            -magnitude
        } else {
            magnitude
        }
        .into(),
    )
}

fn range(args: &Arguments<'_>) -> Outcome<Value> {
    let (mut next, end) = match args.len() {
        1 => (Number::from(0), args.number(0)?),
        _ => (args.number(0)?, args.number(1)?),
    };
    let step = match args.len() {
        3 => args.number(2)?,
        _ => Number::from(if end < next { -1 } else { 1 }),
    };
    let direction = step.cmp(&Number::from(0));
    if direction.is_eq() || next.cmp(&end) == direction {
        return Err(args.fail("the step does not lead from the start to the end"));
    }
    let mut items = Vec::new();
    while end.cmp(&next) == direction {
        if items.len() == MAX_RANGE {
            return Err(args.fail(format!("a range may have at most {MAX_RANGE} values")));
        }
        let after = Number::new(next.exact() + step.exact()).unwrap_or_else(|| end.clone());
        items.push(Value::Number(std::mem::replace(&mut next, after)));
    }
    Ok(Value::list(items))
}
