//! The commoner functions of the Sprig library, which Nomad offers under the prefix `sprig_`.

use gotmpl::Value;

use super::encoding;
use super::functions::{has, join, range, replace, split, title, trim_prefix, trim_suffix};
use super::render::Function;
use super::value::{Args, Map, Outcome, fits, list, map, text, weigh};

pub(super) const ALL: &[(&str, Function)] = &[
    ("sprig_lower", |_, args| {
        Ok(text(args.text()?.to_lowercase()))
    }),
    ("sprig_upper", |_, args| {
        Ok(text(args.text()?.to_uppercase()))
    }),
    ("sprig_title", |_, args| Ok(text(title(args.text()?)))),
    ("sprig_trim", |_, args| Ok(text(args.text()?.trim()))),
    ("sprig_trimPrefix", trim_prefix),
    ("sprig_trimSuffix", trim_suffix),
    ("sprig_replace", replace),
    ("sprig_nospace", |_, args| {
        Ok(text(args.text()?.replace(char::is_whitespace, "")))
    }),
    ("sprig_toString", |_, args| {
        Ok(text(args.one::<&Value>()?.to_string()))
    }),
    ("sprig_cat", |_, args| words(args, |word| word)),
    ("sprig_quote", |_, args| {
        words(args, |word| serde_json::Value::from(word).to_string())
    }),
    ("sprig_squote", |_, args| {
        words(args, |word| format!("'{word}'"))
    }),
    ("sprig_repeat", |_, args| {
        let (count, subject): (usize, &str) = args.take()?;
        fits(count, subject.len()).map(|()| text(subject.repeat(count)))
    }),
    ("sprig_trunc", |_, args| {
        let (count, subject): (i64, &str) = args.take()?;
        let kept = usize::try_from(count.unsigned_abs()).unwrap_or(usize::MAX);
        let skipped = if count < 0 {
            subject.chars().count().saturating_sub(kept)
        } else {
            0
        };
        Ok(text(
            subject.chars().skip(skipped).take(kept).collect::<String>(),
        ))
    }),
    ("sprig_indent", |_, args| indent("", args)),
    ("sprig_nindent", |_, args| indent("\n", args)),
    ("sprig_contains", |_, args| {
        test(args, |part, whole| whole.contains(part))
    }),
    ("sprig_hasPrefix", |_, args| {
        test(args, |part, whole| whole.starts_with(part))
    }),
    ("sprig_hasSuffix", |_, args| {
        test(args, |part, whole| whole.ends_with(part))
    }),
    ("sprig_default", |_, Args(values)| {
        let given = values.get(1).filter(|given| given.is_truthy());
        Ok(given.or(values.first()).cloned().unwrap_or(Value::Nil))
    }),
    ("sprig_coalesce", |_, args| {
        Ok(args
            .0
            .iter()
            .find(|value| value.is_truthy())
            .cloned()
            .unwrap_or(Value::Nil))
    }),
    ("sprig_empty", |_, args| {
        Ok(Value::Bool(!args.one::<&Value>()?.is_truthy()))
    }),
    ("sprig_ternary", |_, args| {
        let (yes, no, condition): (&Value, &Value, &Value) = args.take()?;
        Ok(if condition.is_truthy() { yes } else { no }.clone())
    }),
    ("sprig_int", |_, args| Ok(Value::Int(whole(args.one()?)))),
    ("sprig_atoi", |_, args| Ok(Value::Int(whole(args.one()?)))),
    ("sprig_add", |_, args| fold(args, i64::checked_add)),
    ("sprig_sub", |_, args| fold(args, i64::checked_sub)),
    ("sprig_mul", |_, args| fold(args, i64::checked_mul)),
    ("sprig_div", |_, args| fold(args, i64::checked_div)),
    ("sprig_mod", |_, args| fold(args, i64::checked_rem)),
    ("sprig_until", |_, args| range(0, args.one()?)),
    ("sprig_list", |_, args| Ok(list(args.0.iter().cloned()))),
    ("sprig_append", |_, args| {
        let (items, item): (&[Value], &Value) = args.take()?;
        Ok(list(items.iter().chain([item]).cloned()))
    }),
    ("sprig_first", |_, args| {
        Ok(args
            .one::<&[Value]>()?
            .first()
            .cloned()
            .unwrap_or(Value::Nil))
    }),
    ("sprig_last", |_, args| {
        Ok(args
            .one::<&[Value]>()?
            .last()
            .cloned()
            .unwrap_or(Value::Nil))
    }),
    ("sprig_has", |_, args| {
        args.take()
            .map(|(item, among)| Value::Bool(has(among, item)))
    }),
    ("sprig_uniq", |_, args| {
        let mut seen = std::collections::HashSet::new();
        let items = args.one::<&[Value]>()?.iter();
        Ok(list(
            items
                .filter(|item| seen.insert((item.type_name(), item.to_string())))
                .cloned(),
        ))
    }),
    ("sprig_sortAlpha", |_, args| {
        let mut words: Vec<_> = args
            .one::<&[Value]>()?
            .iter()
            .map(Value::to_string)
            .collect();
        words.sort();
        Ok(list(words.into_iter().map(text)))
    }),
    ("sprig_join", join),
    ("sprig_splitList", |_, args| {
        args.take()
            .and_then(|(separator, subject)| split(separator, subject))
    }),
    ("sprig_dict", |_, args| {
        let entry = |pair: &[Value]| {
            (
                pair[0].to_string(),
                pair.get(1).cloned().unwrap_or_else(|| text("")),
            )
        };
        Ok(map(args.0.chunks(2).map(entry)))
    }),
    ("sprig_hasKey", |_, args| {
        args.take()
            .map(|(entries, key): (&Map, &str)| Value::Bool(entries.contains_key(key)))
    }),
    ("sprig_b64enc", encoding::base64_encode),
    ("sprig_b64dec", encoding::base64_decode),
    ("sprig_sha256sum", encoding::sha256),
    ("sprig_fromJson", encoding::parse_json),
    ("sprig_toJson", encoding::to_json),
    ("sprig_toPrettyJson", encoding::to_pretty_json),
];

fn words(Args(values): Args<'_>, dress: fn(String) -> String) -> Outcome {
    fits(1, values.iter().map(weigh).sum::<Outcome<usize>>()?)?;
    let present = values.iter().filter(|value| !matches!(value, Value::Nil));
    Ok(text(
        present
            .map(|value| dress(value.to_string()))
            .collect::<Vec<_>>()
            .join(" "),
    ))
}

fn indent(before: &str, args: Args<'_>) -> Outcome {
    let (width, subject): (usize, &str) = args.take()?;
    fits(subject.split('\n').count(), width)?;
    let pad = " ".repeat(width);
    Ok(text(format!(
        "{before}{pad}{}",
        subject.replace('\n', &format!("\n{pad}"))
    )))
}

fn test(args: Args<'_>, holds: fn(&str, &str) -> bool) -> Outcome {
    args.take()
        .map(|(part, whole)| Value::Bool(holds(part, whole)))
}

/// Whatever is not a number counts as 0.
fn whole(value: &Value) -> i64 {
    match value {
        Value::String(digits) => digits.parse().unwrap_or(0),
        Value::Bool(flag) => (*flag).into(),
        _ => value.as_int().unwrap_or(0),
    }
}

fn fold(Args(values): Args<'_>, operation: fn(i64, i64) -> Option<i64>) -> Outcome {
    let mut numbers = values.iter().map(whole);
    let first = numbers.next().unwrap_or(0);
    let result = numbers
        .try_fold(first, operation)
        .ok_or("the result is undefined, or too large")?;
    Ok(Value::Int(result))
}
