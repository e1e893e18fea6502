//! Comparing a device's attributes, which have types and units: `16 GiB` equals `16384 MiB`.

use std::cmp::Ordering;

use super::{InvalidOperand, Matcher, Operator};
use crate::text::parse_bool;

/// Like [`Matcher`], for the constraints and affinities inside a `device` block.
#[derive(Clone, Debug)]
pub struct DeviceMatcher {
    operator: Operator,
    right: Option<String>,
    /// For the operators that are not comparisons.
    untyped: Matcher,
}

impl DeviceMatcher {
    pub fn new(operator: Operator, right: Option<&str>) -> Result<Self, InvalidOperand> {
        Ok(Self {
            operator,
            right: right.map(str::to_owned),
            untyped: Matcher::new(operator, right)?,
        })
    }

    pub fn matches(&self, left: Option<&str>) -> bool {
        if self.operator.admits(Ordering::Equal).is_none() {
            return self.untyped.matches(left);
        }
        let is_equality = matches!(self.operator, Operator::Equal | Operator::NotEqual);
        let order = match (left.map(Typed::of), self.right.as_deref().map(Typed::of)) {
            (None, Some(_)) | (Some(_), None) => return self.operator == Operator::NotEqual,
            (Some(Typed::Bool(left)), Some(Typed::Bool(right))) if is_equality => left.cmp(&right),
            (Some(Typed::Text(left)), Some(Typed::Text(right))) => left.cmp(right),
            (Some(Typed::Amount(left, ours)), Some(Typed::Amount(right, theirs)))
                if ours == theirs =>
            {
                left.total_cmp(&right)
            }
            _ => return false,
        };
        self.operator.admits(order) == Some(true)
    }
}

enum Typed<'a> {
    Bool(bool),
    /// In the dimension's smallest unit.
    Amount(f64, Dimension),
    Text(&'a str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Dimension {
    None,
    Bytes,
    ByteRate,
    Frequency,
    Power,
}

impl<'a> Typed<'a> {
    fn of(text: &'a str) -> Self {
        match parse_bool(text) {
            // On its own, `1` is a number and `T` is a name.
            Some(value) if text.len() > 1 => Self::Bool(value),
            _ => Self::amount(text).unwrap_or(Self::Text(text)),
        }
    }

    fn amount(text: &str) -> Option<Self> {
        let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic() || c == '/');
        let (factor, dimension) = unit(&text[number.len()..])?;
        let number: f64 = number.trim_end().parse().ok()?;
        let amount = match dimension {
            Dimension::None => number,
            // So that 1.1 GHz is exactly 1100 MHz.
            _ => (number * factor).round(),
        };
        Some(Self::Amount(amount, dimension))
    }
}

fn unit(name: &str) -> Option<(f64, Dimension)> {
    Some(match name {
        "" => (1.0, Dimension::None),
        "MHz" => (1e6, Dimension::Frequency),
        "GHz" => (1e9, Dimension::Frequency),
        "mW" => (1.0, Dimension::Power),
        "W" => (1e3, Dimension::Power),
        "kW" => (1e6, Dimension::Power),
        "MW" => (1e9, Dimension::Power),
        "GW" => (1e12, Dimension::Power),
        _ => match name.strip_suffix("/s") {
            Some(size) => (bytes(size)?, Dimension::ByteRate),
            None => (bytes(name)?, Dimension::Bytes),
        },
    })
}

fn bytes(unit: &str) -> Option<f64> {
    let (prefix, base) = match unit.strip_suffix("iB") {
        Some(prefix) => (prefix, 1024f64),
        None => (unit.strip_suffix('B')?, 1000f64),
    };
    let (_, power) = ["K", "M", "G", "T", "P", "E"]
        .into_iter()
        .zip(1..)
        .find(|(known, _)| *known == prefix || (*known, unit) == ("K", "kB"))?;
    Some(base.powi(power))
}

#[cfg(test)]
mod tests {
    use super::super::tests::operand;
    use super::*;

    #[test]
    fn comparisons_respect_types_and_units() {
        for (left, operator, right, verdict) in [
            ("16384 MiB", "=", "16 GiB", true),
            ("16 GB", ">=", "16GiB", false),
            ("1100 MHz", "=", "1.1 GHz", true),
            ("250 W", ">", "1000 mW", true),
            ("2 GB/s", ">", "1 kB/s", true),
            ("2 GB/s", "!=", "2 GB", false),
            ("16 GiB", ">", "4", false),
            ("9", "<", "10.5", true),
            ("true", "!=", "false", true),
            ("true", ">", "false", false),
            ("H100", "!=", "100", false),
            ("H100", ">", "A100", true),
            ("-", "!=", "1", true),
            ("-", "!=", "-", false),
            ("-", "<", "1", false),
            ("535.104.05", "version", ">= 530", true),
            ("a,b", "set_contains", "b", true),
        ] {
            let matcher = DeviceMatcher::new(Operator::parse(operator).unwrap(), operand(right));
            let found = matcher.unwrap().matches(operand(left));
            assert_eq!(found, verdict, "{left} {operator} {right}");
        }
    }
}
