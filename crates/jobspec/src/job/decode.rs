//! Turning blocks into the job's JSON, by walking its schema.

use std::collections::BTreeMap;

use muster_model::job::Job;
use muster_model::job::schema::{Field, Role, Schema, Shape};
use muster_model::time;
use serde_json::{Value as Json, json};

use super::dynamic::{self, Instance};
use super::{labels, refuse_blocks, shorthand};
use crate::error::{Fault, Outcome};
use crate::eval::{Evaluator, Scope};
use crate::syntax::{Attribute, Block, Body, Kind, Name};
use crate::value::{Value, ValueError};

pub(super) type Object = serde_json::Map<String, Json>;

/// What a block costs of the evaluator's budget: about the memory that it ends up taking.
const BLOCK_WEIGHT: usize = 1024;

pub(super) fn job(evaluator: &Evaluator<'_>, block: &Block, scope: &Scope<'_>) -> Outcome<Json> {
    let Block { kind, labels, body } = block;
    decode_block(
        evaluator,
        Job::SCHEMA,
        "",
        &Instance {
            kind,
            labels,
            body,
            scope,
        },
    )
    .map(Json::Object)
}

/// The fields that HCL can set in this kind of block.
fn fields(schema: &'static Schema) -> impl Iterator<Item = &'static Field> {
    let written = |field: &&Field| matches!(field.role, Role::Setting | Role::Extension);
    schema
        .fields
        .iter()
        .filter(written)
        .chain(shorthand::extra_fields(schema))
}

fn is_block(schema: &Schema, field: &Field) -> bool {
    match field.shape {
        Shape::Map(_) => !shorthand::is_map_attribute(schema, field),
        Shape::Block(_) | Shape::List(Shape::Block(_)) => true,
        _ => false,
    }
}

/// `outer` names the schema of the block around this one.
fn decode_block(
    evaluator: &Evaluator<'_>,
    schema: &'static Schema,
    outer: &str,
    block: &Instance<'_>,
) -> Outcome<Object> {
    evaluator.charge(block.kind.span, BLOCK_WEIGHT)?;
    let mut object = Object::new();
    let label = if schema.label().is_some() || shorthand::has_label(schema, outer) {
        labels(block.kind, block.labels).map(|[label]| Some(label))?
    } else {
        labels(block.kind, block.labels).map(|[]| None)?
    };
    if let Some((field, label)) = schema.label().zip(label) {
        evaluator.charge(label.span, label.text.len())?;
        object.insert(field.json.into(), label.text.as_str().into());
    }
    for Attribute { name, value } in &block.body.attributes {
        let field = find(schema, block.kind, name)?;
        if is_block(schema, field) && !shorthand::may_be_attribute(schema, field) {
            let fault = name
                .span
                .fault(format!("{} is a block, not a setting", name.text));
            return Err(fault.help(format!("write {} {{ ... }}, without `=`", name.text)));
        }
        let json = evaluator.evaluate_as(value, block.scope, |value| match value {
            Value::Null => Ok(Json::Null),
            _ => convert(&field.shape, value)
                .map_err(|reason| ValueError::InSetting(name.text.clone(), reason.into())),
        })?;
        if !json.is_null() {
            object.insert(field.json.into(), json);
        }
    }
    for nested in &block.body.blocks {
        let kind = dynamic::kind_of(nested)?;
        let field = find(schema, block.kind, kind)?;
        if !is_block(schema, field) {
            let fault = kind
                .span
                .fault(format!("{} is a setting, not a block", kind.text));
            return Err(fault.help(format!("write {} = ...", kind.text)));
        }
        dynamic::expand(evaluator, nested, block.scope, |instance| {
            add_block(
                evaluator,
                schema,
                field,
                instance,
                object.entry(field.json).or_insert(Json::Null),
            )
        })?;
    }
    shorthand::resolve(evaluator, schema, &mut object, block.kind, label)?;
    Ok(object)
}

fn find(schema: &'static Schema, block: &Name, name: &Name) -> Outcome<&'static Field> {
    fields(schema)
        .find(|field| field.hcl == name.text)
        .ok_or_else(|| unknown(schema, block, name))
}

fn unknown(schema: &'static Schema, block: &Name, Name { text, span }: &Name) -> Fault {
    let mut fault = span.fault(format!("a {} block has nothing named {text:?}", block.text));
    if let Some(home) = home_of(text, schema).or_else(|| home_of(text, Job::SCHEMA)) {
        fault = fault.help(format!("it belongs in a {home} block"));
    } else if fields(Job::SCHEMA).any(|field| field.hcl == text) {
        fault = fault.help("it belongs in the job block");
    }
    fault.suggest(text, fields(schema).map(|field| field.hcl))
}

/// The nearest block below `schema` that has something of this name.
fn home_of(name: &str, schema: &'static Schema) -> Option<&'static str> {
    let inner = fields(schema).filter_map(|field| match field.shape {
        Shape::Block(inner)
        | Shape::List(&Shape::Block(inner))
        | Shape::Map(&Shape::Block(inner)) => Some((field.hcl, inner)),
        _ => None,
    });
    let inner: Vec<_> = inner.collect();
    let nearest = inner
        .iter()
        .find(|(_, inner)| fields(inner).any(|field| field.hcl == name));
    nearest
        .map(|(kind, _)| *kind)
        .or_else(|| inner.iter().find_map(|(_, inner)| home_of(name, inner)))
}

fn add_block(
    evaluator: &Evaluator<'_>,
    outer: &Schema,
    field: &Field,
    block: &Instance<'_>,
    slot: &mut Json,
) -> Outcome<()> {
    let decode = |schema| decode_block(evaluator, schema, outer.name, block).map(Json::Object);
    match field.shape {
        Shape::List(&Shape::Block(schema)) => append(slot, decode(schema)?),
        Shape::Map(&Shape::Block(schema)) => {
            let [label] = labels(block.kind, block.labels)?;
            slot[&label.text] = decode(schema)?;
        }
        _ if !slot.is_null() => {
            return Err(block.kind.span.fault(format!(
                "there can be only one {} block here",
                block.kind.text
            )));
        }
        Shape::Block(schema) => *slot = decode(schema)?,
        _ => *slot = Json::Object(decode_map(evaluator, field, block)?),
    }
    Ok(())
}

fn append(list: &mut Json, item: Json) {
    match list {
        Json::Array(items) => items.push(item),
        _ => *list = Json::Array(vec![item]),
    }
}

/// A block whose keys are the user's own.
fn decode_map(evaluator: &Evaluator<'_>, field: &Field, block: &Instance<'_>) -> Outcome<Object> {
    labels::<0>(block.kind, block.labels)?;
    let element = match field.shape {
        Shape::Map(element) if !matches!(element, Shape::Any) => element,
        _ => return free_form(evaluator, block.body, block.scope),
    };
    refuse_blocks(block.body)?;
    let entry = |Attribute { name, value }: &Attribute| {
        evaluator.charge(name.span, name.text.len())?;
        Ok((
            name.text.clone(),
            evaluator.evaluate_as(value, block.scope, |value| convert(element, value))?,
        ))
    };
    block.body.attributes.iter().map(entry).collect()
}

/// Blocks become lists of objects, and each label one more level of that. As in Nomad, `dynamic`
/// means nothing special here.
fn free_form(evaluator: &Evaluator<'_>, body: &Body, scope: &Scope<'_>) -> Outcome<Object> {
    let mut object = Object::new();
    for Attribute { name, value } in &body.attributes {
        evaluator.charge(name.span, name.text.len())?;
        let json = match (&value.kind, evaluator.consume(value, scope)?.to_json()) {
            (_, Json::Null) => continue,
            // Drivers expect `a = { ... }`, written out, to look like `a { ... }`.
            (Kind::Object(_), json) => Json::Array(vec![json]),
            (_, json) => json,
        };
        object.insert(name.text.clone(), json);
    }
    let mut lists = BTreeMap::<_, Json>::new();
    for Block { kind, labels, body } in &body.blocks {
        for name in labels.iter().chain([kind]) {
            evaluator.charge(name.span, BLOCK_WEIGHT + name.text.len())?;
        }
        let inner = Json::Object(free_form(evaluator, body, scope)?);
        let labelled = labels
            .iter()
            .rfold(inner, |inner, label| json!({ &label.text: [inner] }));
        append(lists.entry(kind.text.clone()).or_default(), labelled);
    }
    object.extend(lists);
    Ok(object)
}

fn convert(shape: &Shape, value: &Value) -> Result<Json, ValueError> {
    Ok(match (shape, value) {
        (Shape::Text, _) => (*value.to_text()?).into(),
        (Shape::Bool, _) => value.to_bool()?.into(),
        (Shape::Float, _) => value.to_number()?.to_f64().into(),
        (Shape::Integer { min, max }, _) => match value.to_i64()? {
            number if (*min..=*max).contains(&number.into()) => number.into(),
            number => {
                return Err(ValueError::OutOfRange {
                    number,
                    min: *min,
                    max: *max,
                });
            }
        },
        (Shape::Span, Value::Number(_)) => value.to_i64()?.into(),
        (Shape::Span, Value::Text(text)) => text.parse::<time::Span>()?.0.into(),
        (Shape::Span, _) => return Err(value.is_not("a duration such as \"30s\"")),
        (Shape::List(element), _) => value
            .items()?
            .iter()
            .map(|item| convert(element, item))
            .collect::<Result<_, _>>()?,
        (Shape::Map(element), _) => {
            let entries = value.entries()?.iter();
            entries
                .map(|(key, value)| Ok((&**key, convert(element, value)?)))
                .collect::<Result<_, ValueError>>()?
        }
        (Shape::Any | Shape::Bytes | Shape::Block(_), _) => value.to_json(),
    })
}
