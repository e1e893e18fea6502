//! Functions of RFC 3339 timestamps.

use jiff::fmt::temporal::Pieces;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ZonedDateTime};
use muster_model::time::Span;

use super::{Arguments, Function};
use crate::error::Outcome;
use crate::value::{Value, ValueError};

pub(super) const FUNCTIONS: &[Function] = &[
    ("formatdate", 2..=2, formatdate),
    ("timeadd", 2..=2, timeadd),
];

/// Keeps the offset that the time was written with.
fn timestamp(value: &Value) -> Result<ZonedDateTime, ValueError> {
    let parse = |text: &str| {
        let offset = Pieces::parse(text).ok()?.to_numeric_offset()?;
        Some(
            text.parse::<Timestamp>()
                .ok()?
                .to_zoned_datetime(TimeZone::fixed(offset)),
        )
    };
    parse(&value.to_text()?).ok_or(ValueError::Expected(
        "a time such as \"2025-01-31T12:00:00Z\"",
    ))
}

fn timeadd(args: &Arguments<'_>) -> Outcome<Value> {
    let span: Span = args
        .text(1)?
        .parse()
        .map_err(|error| args.reject(1, error))?;
    let sum = args
        .get(0, timestamp)?
        .checked_add(SignedDuration::from_nanos(span.0));
    format(
        args,
        "YYYY-MM-DD'T'hh:mm:ssZ",
        &sum.map_err(|error| args.fail(error))?,
    )
}

fn formatdate(args: &Arguments<'_>) -> Outcome<Value> {
    format(args, &args.text(0)?, &args.get(1, timestamp)?)
}

fn format(args: &Arguments<'_>, mut rest: &str, time: &ZonedDateTime) -> Outcome<Value> {
    let (mut text, mut quoted) = (String::new(), false);
    while let Some(first) = rest.chars().next() {
        let mut length = first.len_utf8();
        if rest.starts_with("''") {
            text.push('\'');
            length = 2;
        } else if first == '\'' {
            quoted = !quoted;
        } else if first.is_ascii_alphabetic() && !quoted {
            length = rest.len() - rest.trim_start_matches(first).len();
            let verb = &rest[..length];
            let directive = directive(verb, time.offset().is_zero()).ok_or_else(|| {
                args.reject(
                    0,
                    format!(
                        "{verb:?} is not a date format verb; put plain letters in single quotes"
                    ),
                )
            })?;
            text += &time.strftime(directive).to_string();
        } else {
            text.push(first);
        }
        rest = &rest[length..];
    }
    if quoted {
        return Err(args.reject(0, "a single quote is never closed"));
    }
    Ok(Value::text(&text))
}

/// The verb in `strftime`'s notation.
fn directive(verb: &str, is_utc: bool) -> Option<&'static str> {
    Some(match verb {
        "YYYY" => "%Y",
        "YY" => "%y",
        "MMMM" => "%B",
        "MMM" => "%b",
        "MM" => "%m",
        "M" => "%-m",
        "DD" => "%d",
        "D" => "%-d",
        "EEEE" => "%A",
        "EEE" => "%a",
        "hh" => "%H",
        "h" => "%-H",
        "HH" => "%I",
        "H" => "%-I",
        "AA" => "%p",
        "aa" => "%P",
        "mm" => "%M",
        "m" => "%-M",
        "ss" => "%S",
        "s" => "%-S",
        "Z" if is_utc => "Z",
        "ZZZ" if is_utc => "UTC",
        "ZZZZZ" | "Z" => "%:z",
        "ZZZZ" | "ZZZ" => "%z",
        _ => return None,
    })
}
