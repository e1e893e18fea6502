//! `format` and `formatlist`, with verbs in the style of `printf`.

use num_traits::Signed;
use unicode_segmentation::UnicodeSegmentation;

use super::{Arguments, Function, MANY};
use crate::error::Outcome;
use crate::value::{BASE_WEIGHT, Number, Value, ValueError, quote};

/// The largest width, precision or argument number.
const MAX_WIDTH: usize = 10_000;

pub(super) const FUNCTIONS: &[Function] = &[
    ("format", 1..=MANY, |args| {
        format(args, &args.values().skip(1).collect::<Vec<_>>())
    }),
    ("formatlist", 1..=MANY, formatlist),
];

/// Lists are walked in step, and anything else is repeated.
fn formatlist(args: &Arguments<'_>) -> Outcome<Value> {
    let mut lengths = args
        .values()
        .skip(1)
        .filter_map(|value| Some(value.items().ok()?.len()));
    let rows = lengths.next().unwrap_or(1);
    if lengths.any(|length| length != rows) {
        return Err(args.fail("the lists must be of one length"));
    }
    let row = |row| {
        let values: Vec<_> = args
            .values()
            .skip(1)
            .map(|value| value.items().map_or(value, |items| &items[row]))
            .collect();
        format(args, &values)
    };
    (0..rows).map(row).collect::<Outcome<_>>().map(Value::list)
}

fn format(args: &Arguments<'_>, values: &[&Value]) -> Outcome<Value> {
    let template = args.text(0)?;
    args.charge(template.len() + values.len() * BASE_WEIGHT)?;
    let (mut text, mut rest) = (String::new(), &*template);
    let (mut next, mut used) = (0, 0);
    while let Some((plain, after)) = rest.split_once('%') {
        text.push_str(plain);
        rest = after;
        let verb = Verb::take(&mut rest).ok_or_else(|| {
            args.reject(
                0,
                format!(
                    "a % must start a verb such as %s, %5d or %.2f, with no width above {MAX_WIDTH}"
                ),
            )
        })?;
        if verb.letter == '%' {
            text.push('%');
            continue;
        }
        let position = verb.position.unwrap_or(next);
        let value = values
            .get(position)
            .ok_or_else(|| args.fail("there are more verbs than values"))?;
        let piece = verb
            .apply(value)
            .map_err(|reason| args.fail(format!("%{}: {reason}", verb.letter)))?;
        args.charge(value.weight() + piece.len())?;
        args.expect_weight(text.len() + piece.len())?;
        text += &piece;
        next = position + 1;
        used = used.max(next);
    }
    if used < values.len() {
        return Err(args.fail("there are more values than verbs"));
    }
    Ok(Value::text(&(text + rest)))
}

struct Verb<'a> {
    flags: &'a str,
    width: usize,
    precision: Option<usize>,
    position: Option<usize>,
    letter: char,
}

#[derive(Debug, thiserror::Error)]
enum VerbError {
    #[error("there is no such verb")]
    Unknown,
    #[error(transparent)]
    Value(#[from] ValueError),
}

impl<'a> Verb<'a> {
    /// Reads what follows a `%`.
    fn take(rest: &mut &'a str) -> Option<Self> {
        let (spec, after) =
            rest.split_at(rest.find(|c: char| c.is_ascii_alphabetic() || c == '%')?);
        let letter = after.chars().next()?;
        *rest = &after[1..];
        let number = |digits: &str| match digits {
            "" => Some(0),
            _ => digits.parse().ok().filter(|number| *number <= MAX_WIDTH),
        };
        let (spec, position) = match spec.split_once('[') {
            Some((spec, position)) => (
                spec,
                Some(number(position.strip_suffix(']')?)?.checked_sub(1)?),
            ),
            None => (spec, None),
        };
        let (spec, precision) = match spec.split_once('.') {
            Some((spec, precision)) => (spec, Some(number(precision)?)),
            None => (spec, None),
        };
        let width = spec.trim_start_matches(['0', '#', '-', '+', ' ']);
        Some(Self {
            flags: &spec[..spec.len() - width.len()],
            width: number(width)?,
            precision,
            position,
            letter,
        })
    }

    fn apply(&self, value: &Value) -> Result<String, VerbError> {
        let cut = |text: &str| {
            text.graphemes(true)
                .take(self.precision.unwrap_or(usize::MAX))
                .collect::<String>()
        };
        let text = match (self.letter, value) {
            ('v', _) if self.flags.contains('#') => value.to_json_text(),
            ('v', Value::Text(text)) => text.to_string(),
            ('v', Value::Number(number)) => general(number.to_f64(), None),
            ('v', _) => value.to_json_text(),
            ('t', _) => return Ok(value.to_bool()?.to_string()),
            ('s', _) => cut(&value.to_text()?),
            ('q', _) => quote(&cut(&value.to_text()?)),
            ('b' | 'd' | 'o' | 'x' | 'X', _) => return self.integer(&value.to_number()?),
            ('e' | 'E' | 'f' | 'g' | 'G', _) => return Ok(self.float(value.to_number()?.to_f64())),
            _ => return Err(VerbError::Unknown),
        };
        Ok(self.pad("", &text))
    }

    fn integer(&self, number: &Number) -> Result<String, VerbError> {
        let integer = number
            .to_integer()
            .ok_or(ValueError::Expected("a whole number"))?;
        let (radix, marker) = match self.letter {
            'b' => (2, "0b"),
            'o' => (8, "0"),
            'x' | 'X' => (16, "0x"),
            _ => (10, ""),
        };
        let digits = format!(
            "{:0>1$}",
            integer.magnitude().to_str_radix(radix),
            self.precision.unwrap_or(0)
        );
        Ok(self.signed(
            integer.is_negative(),
            if self.flags.contains('#') { marker } else { "" },
            &digits,
        ))
    }

    fn float(&self, number: f64) -> String {
        let (magnitude, decimals) = (number.abs(), self.precision.unwrap_or(6));
        let digits = match self.letter {
            'f' => format!("{magnitude:.decimals$}"),
            'e' | 'E' => with_long_exponent(&format!("{magnitude:.decimals$e}")),
            _ => general(magnitude, self.precision),
        };
        self.signed(number < 0.0, "", &digits)
    }

    fn signed(&self, negative: bool, marker: &str, digits: &str) -> String {
        let sign = if negative {
            Some("-")
        } else {
            ["+", " "]
                .into_iter()
                .find(|flag| self.flags.contains(flag))
        };
        let text = self.pad(&format!("{}{marker}", sign.unwrap_or("")), digits);
        if self.letter.is_ascii_uppercase() {
            text.to_ascii_uppercase()
        } else {
            text
        }
    }

    /// Zeros go after the prefix, spaces around it all.
    fn pad(&self, prefix: &str, text: &str) -> String {
        let missing = self
            .width
            .saturating_sub(prefix.len() + text.graphemes(true).take(self.width).count());
        if self.flags.contains('-') {
            format!("{prefix}{text}{}", " ".repeat(missing))
        } else if self.flags.contains('0') {
            format!("{prefix}{}{text}", "0".repeat(missing))
        } else {
            format!("{}{prefix}{text}", " ".repeat(missing))
        }
    }
}

fn split_exponent(scientific: &str) -> (&str, i32) {
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or((scientific, "0"));
    (mantissa, exponent.parse().unwrap_or(0))
}

/// `1e3` becomes `1e+03`.
fn with_long_exponent(scientific: &str) -> String {
    let (mantissa, exponent) = split_exponent(scientific);
    format!("{mantissa}e{exponent:+03}")
}

/// `%g`: the shortest form with this many significant digits, with an exponent only if it is extreme.
fn general(number: f64, digits: Option<usize>) -> String {
    let rounded = match digits {
        Some(digits) => format!("{number:.*e}", digits.saturating_sub(1))
            .parse()
            .unwrap_or(number),
        None => number,
    };
    let scientific = format!("{rounded:e}");
    let limit = digits.map_or(6, |digits| digits.max(1).try_into().unwrap_or(i32::MAX));
    if (-4..limit).contains(&split_exponent(&scientific).1) {
        rounded.to_string()
    } else {
        with_long_exponent(&scientific)
    }
}
