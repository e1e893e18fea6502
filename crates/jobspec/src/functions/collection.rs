//! Functions of lists, sets and maps.

use std::collections::BTreeSet;

use super::{Arguments, Function, MANY, texts};
use crate::error::Outcome;
use crate::value::{BASE_WEIGHT, Entries, Type, Value, ValueError};

pub(super) const FUNCTIONS: &[Function] = &[
    ("chunklist", 2..=2, chunklist),
    ("coalesce", 1..=MANY, coalesce),
    ("coalescelist", 1..=MANY, coalescelist),
    ("compact", 1..=1, compact),
    ("concat", 1..=MANY, concat),
    ("contains", 2..=2, |args| {
        Ok(Value::Bool(args.items(0)?.contains(args.value(1))))
    }),
    ("distinct", 1..=1, distinct),
    ("element", 2..=2, element),
    ("flatten", 1..=1, |args| {
        Ok(Value::tuple(flatten(args.items(0)?)))
    }),
    // Nomad's documentation has this one search for a value, but Nomad itself looks up a key.
    ("index", 2..=2, |args| {
        args.get(0, |value| not_object(value)?.index(args.value(1)))
    }),
    ("keys", 1..=1, |args| {
        of_map(args, args.entries(0)?.keys().cloned().map(Value::Text))
    }),
    ("length", 1..=1, length),
    ("lookup", 3..=3, lookup),
    ("merge", 0..=MANY, merge),
    ("setintersection", 1..=MANY, setintersection),
    ("setproduct", 2..=MANY, setproduct),
    ("setunion", 1..=MANY, |args| {
        Ok(Value::set(of_one_type(args)?.concat()))
    }),
    ("slice", 3..=3, slice),
    ("sort", 1..=1, sort),
    ("values", 1..=1, |args| {
        of_map(args, args.entries(0)?.values().cloned())
    }),
    ("zipmap", 2..=2, zipmap),
];

fn not_object(value: &Value) -> Result<&Value, ValueError> {
    match value {
        Value::Object(_) => Err(ValueError::Expected(
            "a list or a map, found an object; use keys() or convert() on it first",
        )),
        _ => Ok(value),
    }
}

/// The elements of a tuple or a list; those of a set have no order.
fn ordered(value: &Value) -> Result<&[Value], ValueError> {
    match value {
        Value::Set(_) => Err(value.is_not("a list")),
        _ => value.items(),
    }
}

/// The elements, converted to one type.
fn uniform(value: &Value) -> Result<Vec<Value>, ValueError> {
    Type::Any.convert_all(value.items()?)
}

/// The elements of each argument, all converted to one type.
fn of_one_type(args: &Arguments<'_>) -> Outcome<Vec<Vec<Value>>> {
    let common = Type::common(args.rest(0, Value::items)?.into_iter().flatten())
        .map_err(|reason| args.fail(reason))?;
    args.rest(0, |value| common.convert_all(value.items()?))
}

/// A map's keys or values make a list, an object's a tuple.
fn of_map(args: &Arguments<'_>, items: impl Iterator<Item = Value>) -> Outcome<Value> {
    let sequence = if matches!(args.value(0), Value::Map(_)) {
        Value::list
    } else {
        Value::tuple
    };
    Ok(sequence(items.collect()))
}

fn length(args: &Arguments<'_>) -> Outcome<Value> {
    args.get(0, |value| match not_object(value)? {
        Value::Map(entries) => Ok(Value::count(entries.len())),
        Value::Text(_) => Err(ValueError::Expected(
            "a list or a map; use strlen() for a string",
        )),
        _ => Ok(Value::count(value.items()?.len())),
    })
}

fn chunklist(args: &Arguments<'_>) -> Outcome<Value> {
    let size = Some(args.size(1)?)
        .filter(|size| *size > 0)
        .unwrap_or(usize::MAX);
    Ok(Value::list(
        args.get(0, uniform)?
            .chunks(size)
            .map(|chunk| Value::list(chunk.to_vec()))
            .collect(),
    ))
}

fn coalesce(args: &Arguments<'_>) -> Outcome<Value> {
    let first = args.values().find(|value| **value != Value::Null);
    let first = first.ok_or_else(|| args.fail("every argument is null"))?;
    Type::common(args.values())
        .and_then(|common| common.convert(first))
        .map_err(|reason| args.fail(reason))
}

fn coalescelist(args: &Arguments<'_>) -> Outcome<Value> {
    let lists = args.rest(0, |value| {
        Ok((value, *value == Value::Null || ordered(value)?.is_empty()))
    })?;
    let first = lists.into_iter().find(|(_, empty)| !empty);
    first
        .map(|(list, _)| list.clone())
        .ok_or_else(|| args.fail("every list is empty"))
}

fn compact(args: &Arguments<'_>) -> Outcome<Value> {
    let mut items = args.get(0, |value| Type::Text.convert_all(value.items()?))?;
    items.retain(|item| matches!(item, Value::Text(text) if !text.is_empty()));
    Ok(Value::list(items))
}

fn concat(args: &Arguments<'_>) -> Outcome<Value> {
    let items = args.rest(0, ordered)?.concat();
    let all_lists = args.values().all(|value| matches!(value, Value::List(_)));
    Ok(match all_lists.then(|| Type::Any.convert_all(&items)) {
        Some(Ok(converted)) => Value::list(converted),
        _ => Value::tuple(items),
    })
}

fn distinct(args: &Arguments<'_>) -> Outcome<Value> {
    let (mut items, mut seen) = (args.get(0, uniform)?, BTreeSet::new());
    items.retain(|item| seen.insert(item.clone()));
    Ok(Value::list(items))
}

/// The index wraps around.
fn element(args: &Arguments<'_>) -> Outcome<Value> {
    let (items, index) = (args.get(0, ordered)?, args.integer(1)?);
    let wrapped = i64::try_from(items.len())
        .ok()
        .and_then(|length| index.checked_rem_euclid(length));
    let item = wrapped.and_then(|index| items.get(usize::try_from(index).ok()?));
    item.cloned()
        .ok_or_else(|| args.reject(0, "the list is empty"))
}

fn flatten(items: &[Value]) -> Vec<Value> {
    items
        .iter()
        .flat_map(|item| item.items().map_or_else(|_| vec![item.clone()], flatten))
        .collect()
}

fn lookup(args: &Arguments<'_>) -> Outcome<Value> {
    if *args.value(2) == Value::Null {
        return Err(args.reject(2, "the default must not be null; use try() for that"));
    }
    match (
        args.entries(0)?.get(&args.text(1)?),
        Type::of(args.value(0)),
    ) {
        (Some(found), _) => Ok(found.clone()),
        (None, Type::Map(element)) => args.get(2, |default| element.convert(default)),
        (None, _) => Ok(args.value(2).clone()),
    }
}

fn merge(args: &Arguments<'_>) -> Outcome<Value> {
    let maps = args.rest(0, |value| {
        (*value != Value::Null).then(|| value.entries()).transpose()
    })?;
    let merged: Entries = maps
        .into_iter()
        .flatten()
        .flatten()
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect();
    let alike = args.values().all(|value| matches!(value, Value::Map(_)))
        && Type::Any
            .convert_all(&merged.values().cloned().collect::<Vec<_>>())
            .is_ok_and(|values| values.iter().eq(merged.values()));
    Ok(if alike && args.len() > 0 {
        Value::Map(merged.into())
    } else {
        Value::object(merged)
    })
}

fn setintersection(args: &Arguments<'_>) -> Outcome<Value> {
    let sets = of_one_type(args)?.into_iter().map(BTreeSet::from_iter);
    let result = sets.reduce(|ours, theirs| &ours & &theirs);
    Ok(Value::set(result.into_iter().flatten().collect()))
}

/// A list if every argument is ordered, and otherwise a set.
fn setproduct(args: &Arguments<'_>) -> Outcome<Value> {
    let factors = args.rest(0, uniform)?;
    let count = factors
        .iter()
        .fold(1usize, |count, factor| count.saturating_mul(factor.len()));
    args.expect_weight(count.saturating_mul(factors.len() * BASE_WEIGHT))?;
    let row = |mut number: usize| {
        let mut row = Vec::new();
        for factor in factors.iter().rev() {
            row.push(factor[number % factor.len()].clone());
            number /= factor.len();
        }
        row.reverse();
        Value::tuple(row)
    };
    let rows = Value::list((0..count).map(row).collect());
    args.expect_weight(rows.weight())?;
    if args.values().all(|value| ordered(value).is_ok()) {
        return Ok(rows);
    }
    rows.items()
        .map(|rows| Value::set(rows.to_vec()))
        .map_err(|reason| args.fail(reason))
}

fn slice(args: &Arguments<'_>) -> Outcome<Value> {
    let (items, start, end) = (args.get(0, ordered)?, args.size(1)?, args.size(2)?);
    let part = items.get(start..end);
    let part = part.ok_or_else(|| {
        args.fail(format!(
            "{start} to {end} is not within a list of {}",
            items.len()
        ))
    })?;
    let sequence = if matches!(args.value(0), Value::List(_)) {
        Value::list
    } else {
        Value::tuple
    };
    Ok(sequence(part.to_vec()))
}

fn sort(args: &Arguments<'_>) -> Outcome<Value> {
    let mut items = args.get(0, texts)?;
    items.sort();
    Ok(Value::list(items.into_iter().map(Value::Text).collect()))
}

fn zipmap(args: &Arguments<'_>) -> Outcome<Value> {
    let (keys, values) = (args.get(0, texts)?, args.get(1, ordered)?);
    if keys.len() != values.len() {
        return Err(args.fail(format!(
            "there are {} keys but {} values",
            keys.len(),
            values.len()
        )));
    }
    let entries: Entries = keys.into_iter().zip(values.iter().cloned()).collect();
    Ok(if matches!(args.value(1), Value::List(_)) {
        Value::Map(entries.into())
    } else {
        Value::object(entries)
    })
}
