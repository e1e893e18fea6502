//! Reading a job file.

mod decode;
mod dynamic;
mod json;
mod shorthand;
mod variable;

use std::path::PathBuf;

use muster_model::job::Job;

use crate::error::Outcome;
use crate::eval::{Evaluator, Locals, Scope};
use crate::syntax::{self, Block, Body, Name};
use crate::{Error, Source};

/// What a job file may draw on. Of two values for a variable, one from `variables` wins over one from
/// `variable_files`, and that over one from `environment`. Within each, the later wins.
#[derive(Clone, Default)]
pub struct Options {
    /// From `-var NAME=VALUE`.
    pub variables: Vec<(String, String)>,
    pub variable_files: Vec<Source>,
    /// Only `NOMAD_VAR_*` and `MUSTER_VAR_*` are looked at.
    pub environment: Vec<(String, String)>,
    /// Where the relative paths of `file()` and its kin start. With `None` they all fail.
    pub files: Option<PathBuf>,
    /// Whether a value for an undeclared variable is an error. From the environment it never is.
    pub strict: bool,
}

/// Reads a job as it was written: neither canonical nor validated. A file that starts with a brace
/// is the API's JSON, with or without the `Job` wrapper; any other is HCL.
pub fn parse_job(source: &Source, options: &Options) -> Result<Job, Error> {
    if source.is_json() {
        return source.parse(json::parse);
    }
    let file = source.parse(syntax::parse_body)?;
    let declarations = source.parse(|_| {
        allow_only(&file, &[], &["job", "variable", "variables", "locals"])?;
        variable::declarations(&file)
    })?;
    let variables = variable::values(source, &declarations, options)?;
    source.parse(|text| {
        let evaluator = Evaluator::new(text, variables, locals(&file)?, options.files.as_deref());
        variable::validate(&evaluator, &declarations)?;
        evaluator.all_locals()?;
        job(&evaluator, &file)
    })
}

fn job(evaluator: &Evaluator<'_>, file: &Body) -> Outcome<Job> {
    let mut blocks = blocks_of(file, "job");
    let Some(block) = blocks.next() else {
        let fault = crate::error::Span::default().fault("the file has no job block");
        return Err(fault.help("a job file holds one block: job \"NAME\" { ... }"));
    };
    if let Some(second) = blocks.next() {
        return Err(second.kind.span.fault("a file can hold only one job"));
    }
    let json = decode::job(evaluator, block, &Scope::EMPTY)?;
    let mut job: Job =
        serde_json::from_value(json).map_err(|error| block.kind.span.fault(error.to_string()))?;
    for task in job.groups.iter_mut().flat_map(|group| &mut group.tasks) {
        task.separate_default_identity();
    }
    Ok(job)
}

fn locals(file: &Body) -> Outcome<Locals<'_>> {
    let mut locals = Locals::new();
    for block in blocks_of(file, "locals") {
        for attribute in &only_attributes(block)?.attributes {
            locals.insert(&attribute.name.text, &attribute.value);
        }
    }
    Ok(locals)
}

fn blocks_of<'a>(body: &'a Body, kind: &'a str) -> impl Iterator<Item = &'a Block> {
    body.blocks
        .iter()
        .filter(move |block| block.kind.text == kind)
}

/// The body of a block that takes no label, and any attributes but no blocks.
fn only_attributes(block: &Block) -> Outcome<&Body> {
    labels::<0>(&block.kind, &block.labels)?;
    refuse_blocks(&block.body)?;
    Ok(&block.body)
}

fn refuse_blocks(body: &Body) -> Outcome<()> {
    match body.blocks.first() {
        Some(Block { kind, .. }) => Err(kind
            .span
            .fault("blocks are not allowed here")
            .help(format!("write {} = ...", kind.text))),
        None => Ok(()),
    }
}

/// A block's labels, which must be none or one.
fn labels<'a, const N: usize>(kind: &Name, labels: &'a [Name]) -> Outcome<&'a [Name; N]> {
    labels.try_into().map_err(|_| match labels.get(N) {
        Some(extra) if N == 0 => extra
            .span
            .fault(format!("a {} block takes no label", kind.text)),
        Some(extra) => extra
            .span
            .fault(format!("a {} block takes only one label", kind.text)),
        None => {
            let fault = kind
                .span
                .fault(format!("a {} block needs a label", kind.text));
            fault.help(format!("write {} \"NAME\" {{ ... }}", kind.text))
        }
    })
}

/// Refuses a body with other attributes or blocks than these.
fn allow_only(body: &Body, attributes: &[&str], blocks: &[&str]) -> Outcome<()> {
    let settings = body
        .attributes
        .iter()
        .map(|attribute| (&attribute.name, "setting", attributes));
    let nested = body
        .blocks
        .iter()
        .map(|block| (&block.kind, "block", blocks));
    for (Name { text, span }, what, allowed) in settings.chain(nested) {
        if !allowed.contains(&text.as_str()) {
            return Err(span
                .fault(format!("a {what} named {text:?} is not expected here"))
                .suggest(text, allowed.iter().copied()));
        }
    }
    Ok(())
}
