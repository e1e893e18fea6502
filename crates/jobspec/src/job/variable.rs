//! Input variables: their declarations, their values and their validation.

use std::collections::BTreeMap;

use super::{Options, allow_only, blocks_of, labels, only_attributes, refuse_blocks};
use crate::error::{Outcome, Span};
use crate::eval::{Evaluator, Scope};
use crate::syntax::{self, Block, Body, Expression, Name, is_identifier};
use crate::value::{Entries, Type, Value, ValueError};
use crate::{Error, Source, config};

pub(super) type Declarations<'a> = BTreeMap<&'a str, Declaration<'a>>;

pub(super) struct Declaration<'a> {
    span: Span,
    kind: Type,
    default: Option<Value>,
    rules: Vec<Rule<'a>>,
}

struct Rule<'a> {
    condition: &'a Expression,
    message: String,
}

pub(super) fn declarations(file: &Body) -> Outcome<Declarations<'_>> {
    let constants = Evaluator::for_constants();
    let mut found = Vec::new();
    for block in blocks_of(file, "variable") {
        let [name] = labels(&block.kind, &block.labels)?;
        found.push((name, declaration(&constants, name, &block.body)?));
    }
    for block in blocks_of(file, "variables") {
        for attribute in &only_attributes(block)?.attributes {
            let default = constants.consume(&attribute.value, &Scope::EMPTY)?;
            found.push((
                &attribute.name,
                Declaration::untyped(attribute.name.span, Some(default)),
            ));
        }
    }
    let mut declarations = Declarations::new();
    for (Name { text, span }, declaration) in found {
        if declarations.insert(text, declaration).is_some() {
            return Err(span.fault(format!("variable {text:?} is declared twice")));
        }
    }
    Ok(declarations)
}

impl Declaration<'_> {
    /// A simple default gives the variable its type.
    fn untyped(span: Span, default: Option<Value>) -> Self {
        let kind = default
            .as_ref()
            .map(Type::of)
            .filter(Type::is_primitive)
            .unwrap_or(Type::Any);
        Self {
            span,
            kind,
            default,
            rules: Vec::new(),
        }
    }

    /// On the command line and in the environment, only lists and maps are written as HCL.
    fn read(&self, name: &str, origin: &str, text: &str) -> Result<Value, Error> {
        let is_collection = match (&self.kind, &self.default) {
            (Type::Any, Some(default)) => default.depth() > 0,
            (Type::Any, None) => false,
            (kind, _) => !kind.is_primitive(),
        };
        let value = if is_collection {
            Source::new(origin, text).parse(|text| {
                Evaluator::for_constants().consume(&syntax::parse_expression(text)?, &Scope::EMPTY)
            })?
        } else {
            Value::text(text)
        };
        self.convert(name, &value)
            .map_err(|message| Error::new(format!("{origin}: {message}")))
    }

    fn convert(&self, name: &str, value: &Value) -> Result<Value, ValueError> {
        self.kind
            .convert(value)
            .map_err(|reason| ValueError::InVariable(name.into(), reason.into()))
    }
}

fn declaration<'a>(
    constants: &Evaluator<'_>,
    name: &Name,
    body: &'a Body,
) -> Outcome<Declaration<'a>> {
    if !is_identifier(&name.text) {
        let fault = name.span.fault("invalid variable name");
        return Err(
            fault.help("use letters, digits, underscores and dashes, and start with a letter")
        );
    }
    allow_only(body, &["type", "default", "description"], &["validation"])?;
    let written = body.attribute("default");
    let default = written
        .map(|default| constants.consume(default, &Scope::EMPTY))
        .transpose()?;
    let mut declaration = Declaration::untyped(name.span, default);
    if let Some(kind) = body.attribute("type") {
        declaration.kind = kind.to_type(false)?;
    }
    if let Some((written, default)) = written.zip(declaration.default.take()) {
        let default = declaration
            .convert(&name.text, &default)
            .map_err(|message| written.span.fault(message))?;
        declaration.default = Some(default);
    }
    if let Some(description) = body.attribute("description") {
        constants.evaluate_as(description, &Scope::EMPTY, Value::to_text)?;
    }
    declaration.rules = body
        .blocks
        .iter()
        .map(|block| rule(constants, block))
        .collect::<Outcome<_>>()?;
    Ok(declaration)
}

fn rule<'a>(constants: &Evaluator<'_>, block: &'a Block) -> Outcome<Rule<'a>> {
    let body = only_attributes(block)?;
    allow_only(body, &["condition", "error_message"], &[])?;
    let Some((condition, written)) = body
        .attribute("condition")
        .zip(body.attribute("error_message"))
    else {
        return Err(block
            .kind
            .span
            .fault("a validation block needs a condition and an error_message"));
    };
    let message = constants
        .evaluate_as(written, &Scope::EMPTY, Value::to_text)?
        .to_string();
    // Nomad insists on this, and a file should mean the same to both.
    if message.starts_with(char::is_lowercase) || !message.ends_with(['.', '?', '!']) {
        return Err(written
            .span
            .fault("error_message must start with a capital letter and end like a sentence"));
    }
    Ok(Rule { condition, message })
}

pub(super) fn values(
    source: &Source,
    declarations: &Declarations<'_>,
    options: &Options,
) -> Result<Entries, Error> {
    let mut values: Entries = declarations
        .iter()
        .filter_map(|(name, declaration)| Some(((*name).into(), declaration.default.clone()?)))
        .collect();
    for prefix in ["NOMAD_VAR_", "MUSTER_VAR_"] {
        for (key, text) in &options.environment {
            if let Some((name, declaration)) = key
                .strip_prefix(prefix)
                .and_then(|name| declarations.get_key_value(name))
            {
                values.insert((*name).into(), declaration.read(name, key, text)?);
            }
        }
    }
    for file in &options.variable_files {
        read_file(file, declarations, options.strict, &mut values)?;
    }
    for (name, text) in &options.variables {
        let origin = format!("-var {name}");
        if let Some(declaration) = declarations.get(name.as_str()) {
            values.insert(name.as_str().into(), declaration.read(name, &origin, text)?);
        } else if options.strict {
            return Err(undeclared(name, declarations, |message| {
                Error::new(format!("{origin}: {message}"))
            }));
        }
    }
    match declarations
        .iter()
        .find(|(name, _)| !values.contains_key(**name))
    {
        Some((name, declaration)) => Err(source
            .error(
                declaration.span.range(),
                format!("variable {name:?} has no value"),
            )
            .with_help(format!(
                "pass -var {name}=VALUE or -var-file, set NOMAD_VAR_{name}, or give it a default"
            ))),
        None => Ok(values),
    }
}

fn undeclared(
    name: &str,
    declarations: &Declarations<'_>,
    place: impl FnOnce(String) -> Error,
) -> Error {
    let help = muster_model::suggest::did_you_mean(name, declarations.keys().copied());
    place(format!("the job file declares no variable {name:?}")).with_help(
        help.unwrap_or_else(|| "declare it there, or pass -hcl2-strict=false".to_owned()),
    )
}

fn read_file(
    file: &Source,
    declarations: &Declarations<'_>,
    strict: bool,
    values: &mut Entries,
) -> Result<(), Error> {
    for (Name { text: name, span }, value) in assignments(file)? {
        let place = |message: String| file.error(span.range(), message);
        if let Some(declaration) = declarations.get(name.as_str()) {
            values.insert(
                name.as_str().into(),
                (declaration.convert(&name, &value)).map_err(|error| place(error.to_string()))?,
            );
        } else if strict {
            return Err(undeclared(&name, declarations, place));
        }
    }
    Ok(())
}

fn assignments(file: &Source) -> Result<Vec<(Name, Value)>, Error> {
    if file.is_json()
        && let config::Value::Object(entries) = config::parse(file)?.value
    {
        let assignment = |config::Entry {
                              key,
                              key_span,
                              node,
                          }| {
            let value = Value::from_json(&node.to_json())
                .map_err(|reason| file.error(node.span, reason.to_string()))?;
            Ok((
                Name {
                    text: key,
                    span: Span {
                        start: key_span.start,
                        end: key_span.end,
                    },
                },
                value,
            ))
        };
        return entries.into_iter().map(assignment).collect();
    }
    file.parse(|text| {
        let (body, constants) = (syntax::parse_body(text)?, Evaluator::for_constants());
        refuse_blocks(&body)?;
        let attributes = body.attributes.into_iter();
        attributes
            .map(|attribute| {
                Ok((
                    attribute.name,
                    constants.consume(&attribute.value, &Scope::EMPTY)?,
                ))
            })
            .collect()
    })
}

pub(super) fn validate(evaluator: &Evaluator<'_>, declarations: &Declarations<'_>) -> Outcome<()> {
    for (name, declaration) in declarations {
        for Rule { condition, message } in &declaration.rules {
            if !evaluator.evaluate_as(condition, &Scope::EMPTY, Value::to_bool)? {
                return Err(condition
                    .span
                    .fault(format!("invalid value for variable {name:?}: {message}")));
            }
        }
    }
    Ok(())
}
