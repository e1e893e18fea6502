//! Functions of strings. Lengths and positions count what a reader sees as one character.

use muster_model::job::operator::compile_pattern;
use unicode_segmentation::UnicodeSegmentation;

use super::{Arguments, Function, MANY, texts};
use crate::error::Outcome;
use crate::value::{BASE_WEIGHT, Value};

/// What compiling a regular expression costs of the evaluator's budget. Counted repetitions and
/// Unicode classes can make a short one large.
fn pattern_weight(pattern: &str) -> usize {
    let may_be_large = ["{", r"\p", r"\P"]
        .iter()
        .any(|mark| pattern.contains(mark));
    pattern.len() * BASE_WEIGHT + if may_be_large { 256 << 10 } else { 16 << 10 }
}

pub(super) const FUNCTIONS: &[Function] = &[
    ("chomp", 1..=1, |args| {
        args.map_text(|text| text.trim_end_matches(['\r', '\n']).to_owned())
    }),
    ("indent", 2..=2, indent),
    ("join", 2..=MANY, join),
    ("lower", 1..=1, |args| {
        args.map_text(|text| text.chars().map(lower).collect::<String>())
    }),
    ("regex_replace", 3..=3, regex_replace),
    ("replace", 3..=3, |args| {
        replace(args, &args.text(0)?, &args.text(1)?, &args.text(2)?)
    }),
    // Nomad's documentation has this one reverse a list, but Nomad itself does not.
    ("reverse", 1..=1, reverse),
    ("split", 2..=2, split),
    ("strlen", 1..=1, |args| {
        Ok(Value::count(args.text(0)?.graphemes(true).count()))
    }),
    ("strrev", 1..=1, reverse),
    ("substr", 3..=3, substr),
    ("title", 1..=1, |args| args.map_text(title)),
    ("trim", 2..=2, trim),
    ("trimprefix", 2..=2, |args| {
        strip(args, |text, affix| text.strip_prefix(affix))
    }),
    ("trimspace", 1..=1, |args| {
        args.map_text(|text| text.trim().to_owned())
    }),
    ("trimsuffix", 2..=2, |args| {
        strip(args, |text, affix| text.strip_suffix(affix))
    }),
    ("upper", 1..=1, |args| {
        args.map_text(|text| text.chars().map(upper).collect::<String>())
    }),
];

/// One character for one, so `ß` stays.
fn upper(c: char) -> char {
    let mut upper = c.to_uppercase();
    if upper.len() == 1 {
        upper.next().unwrap_or(c)
    } else {
        c
    }
}

fn lower(c: char) -> char {
    c.to_lowercase().next().unwrap_or(c)
}

fn title(text: &str) -> String {
    let separates =
        |c: char| c.is_whitespace() || (c.is_ascii() && !c.is_ascii_alphanumeric() && c != '_');
    let previous = std::iter::once(' ').chain(text.chars());
    text.chars()
        .zip(previous)
        .map(|(c, previous)| if separates(previous) { upper(c) } else { c })
        .collect()
}

fn reverse(args: &Arguments<'_>) -> Outcome<Value> {
    args.map_text(|text| text.graphemes(true).rev().collect::<String>())
}

fn trim(args: &Arguments<'_>) -> Outcome<Value> {
    let unwanted: std::collections::BTreeSet<_> = args.text(1)?.chars().collect();
    args.map_text(|text| text.trim_matches(|c| unwanted.contains(&c)).to_owned())
}

fn strip(
    args: &Arguments<'_>,
    strip: for<'a> fn(&'a str, &str) -> Option<&'a str>,
) -> Outcome<Value> {
    let affix = args.text(1)?;
    args.map_text(|text| strip(text, &affix).unwrap_or(text).to_owned())
}

fn indent(args: &Arguments<'_>) -> Outcome<Value> {
    let spaces = args.size(0)?;
    args.expect_weight(spaces)?;
    replace(
        args,
        &args.text(1)?,
        "\n",
        &format!("\n{}", " ".repeat(spaces)),
    )
}

fn replace(args: &Arguments<'_>, text: &str, old: &str, new: &str) -> Outcome<Value> {
    args.expect_weight(text.matches(old).count().saturating_mul(new.len()))?;
    Ok(Value::text(&text.replace(old, new)))
}

fn regex_replace(args: &Arguments<'_>) -> Outcome<Value> {
    let (text, written, replacement) = (args.text(0)?, args.text(1)?, args.text(2)?);
    args.charge(
        pattern_weight(&written).saturating_add(text.len().saturating_mul(1 + written.len() / 8)),
    )?;
    let pattern = compile_pattern(&written).map_err(|reason| args.reject(1, reason))?;
    let references = replacement.matches('$').count();
    let (mut result, mut copied) = (String::new(), 0);
    for captures in pattern.captures_iter(&text) {
        let found = captures.get_match();
        args.charge(BASE_WEIGHT + replacement.len())?;
        args.expect_weight(
            found
                .len()
                .saturating_mul(references)
                .saturating_add(result.len()),
        )?;
        result.push_str(&text[copied..found.start()]);
        captures.expand(&replacement, &mut result);
        copied = found.end();
    }
    Ok(Value::text(&(result + &text[copied..])))
}

fn join(args: &Arguments<'_>) -> Outcome<Value> {
    let (separator, pieces) = (args.text(0)?, args.rest(1, texts)?.concat());
    args.expect_weight(separator.len().saturating_mul(pieces.len()))?;
    Ok(Value::text(&pieces.join(&separator)))
}

fn split(args: &Arguments<'_>) -> Outcome<Value> {
    let (separator, text) = (args.text(0)?, args.text(1)?);
    args.expect_weight(text.matches(&*separator).count() * BASE_WEIGHT)?;
    let pieces = text
        .split(&*separator)
        .filter(|piece| !separator.is_empty() || !piece.is_empty());
    Ok(Value::list(pieces.map(Value::text).collect()))
}

/// A negative offset counts from the end, and a negative length runs to it.
fn substr(args: &Arguments<'_>) -> Outcome<Value> {
    let (text, offset, length) = (args.text(0)?, args.integer(1)?, args.integer(2)?);
    let distance = usize::try_from(offset.unsigned_abs()).unwrap_or(usize::MAX);
    let start = if offset < 0 {
        text.graphemes(true).count().saturating_sub(distance)
    } else {
        distance
    };
    let kept = text
        .graphemes(true)
        .skip(start)
        .take(length.try_into().unwrap_or(usize::MAX));
    Ok(Value::text(&kept.collect::<String>()))
}
