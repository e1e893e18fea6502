//! `muster var`.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::{Args, Subcommand, ValueEnum};
use miette::{IntoDiagnostic, Result, WrapErr, bail, miette};
use muster_api::client::{self, Client};
use muster_api::view::Variable;
use muster_model::Index;
use muster_model::variable::MAX_ITEM_BYTES;

use crate::example_file::{self, PRIVATE};
use crate::listing::{Format, Listing};
use crate::output::units::date;
use crate::output::{self, Pairs, Table, heading, row, say};
use crate::{input, spec};

const EXAMPLE: &str = r#"# The tasks of a job may read the variable at nomad/jobs/JOB.
path = "nomad/jobs/example"

items {
  user     = "web"
  password = "change me"
}
"#;

const PUT_HELP: &str = r#"A value may be @FILE, or - for standard input. Examples:
  muster var put nomad/jobs/shop user=web password=@password.txt
  muster var put @shop.nv.hcl

where the file holds:
  path = "nomad/jobs/shop"
  items { user = "web" }"#;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Create a variable, or replace its items
    #[command(after_help = PUT_HELP)]
    Put(Put),
    /// Show a variable
    Get {
        /// The variable's path
        path: String,
        /// Print only this item's value, with no line end
        #[arg(long, value_name = "KEY")]
        item: Option<String>,
        #[command(flatten)]
        shown: Shown,
    },
    /// List variables, without their items
    List {
        /// What their paths start with
        prefix: Option<String>,
        #[command(flatten)]
        listing: Listing,
    },
    /// Write an example variable file
    Init {
        /// The file to create; it must not exist
        #[arg(default_value = "spec.nv.hcl")]
        file: PathBuf,
    },
    /// Run a command while holding a variable's lock
    Lock(crate::var_lock::Lock),
    /// Delete a variable
    Purge {
        /// The variable's path
        path: String,
        /// Only if this is its ModifyIndex
        #[arg(long, value_name = "INDEX")]
        check_index: Option<Index>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Layout {
    Table,
    Json,
    GoTemplate,
    None,
}

#[derive(Args)]
pub(crate) struct Shown {
    /// How to print it; by default as a table on a terminal, and otherwise as JSON
    #[arg(long, value_name = "FORMAT")]
    out: Option<Layout>,
    /// A Go template to print it through; implies -out=go-template
    #[arg(long, required_if_eq("out", "go-template"))]
    template: Option<String>,
}

impl Shown {
    fn asked(&self) -> Result<Option<Layout>> {
        match (self.out, &self.template) {
            (out, None) => Ok(out),
            (None | Some(Layout::GoTemplate), Some(_)) => Ok(Some(Layout::GoTemplate)),
            (Some(_), Some(_)) => bail!("-template goes with no -out but go-template"),
        }
    }

    fn print(self, variable: Variable, on_terminal: Layout) -> Result<()> {
        let usual = if io::stdout().is_terminal() {
            on_terminal
        } else {
            Layout::Json
        };
        match self.asked()?.unwrap_or(usual) {
            Layout::None => {}
            Layout::Json => output::json(&variable)?,
            Layout::GoTemplate => Format::through(self.template).print(&variable)?,
            Layout::Table => {
                Pairs::default()
                    .with("Namespace", variable.namespace)
                    .with("Path", variable.path)
                    .with("Create Time", date(variable.create_time))
                    .with("Modify Time", date(variable.modify_time))
                    .with("Check Index", variable.modify_index)
                    .optional("Locked With TTL", variable.lock.map(|lock| lock.ttl))
                    .print();
                heading("Items");
                Pairs::from_iter(variable.items).print();
            }
        }
        Ok(())
    }
}

impl Command {
    pub(crate) async fn run(self, client: &Client) -> Result<ExitCode> {
        let done = match self {
            Self::Lock(lock) => return lock.run(client).await,
            Self::Init { file } => {
                example_file::create(&file, PRIVATE, "variable", EXAMPLE, "var put @")
            }
            Self::Put(put) => put.run(client).await,
            Self::Get { path, item, shown } => {
                let variable = client.variable(&path).await?;
                let Some(key) = item else {
                    return shown
                        .print(variable, Layout::Table)
                        .map(|()| ExitCode::SUCCESS);
                };
                let value = variable.items.get(&key);
                output::write(
                    value
                        .ok_or_else(|| miette!("variable {path:?} has no item {key:?}"))?
                        .as_bytes(),
                );
                Ok(())
            }
            Self::List { prefix, listing } => {
                let print = |found: Vec<Variable>| {
                    let rows = found
                        .iter()
                        .map(|it| row![it.namespace, it.path, date(it.modify_time)]);
                    Table::new("Namespace|Path|Last Updated", rows).print_or("No variables found");
                };
                listing
                    .show(client.variables().optional("prefix", prefix), print)
                    .await
            }
            Self::Purge { path, check_index } => {
                let deleted = client
                    .delete_variable(&path)
                    .optional("cas", check_index)
                    .await;
                deleted.map_err(|error| explain(error, &path))?;
                say!("Successfully purged variable {path:?}!");
                Ok(())
            }
        };
        done.map(|()| ExitCode::SUCCESS)
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Syntax {
    Hcl,
    Json,
}

#[derive(Args)]
pub(crate) struct Put {
    /// The path, an @FILE or - that describes the variable, or both; then its items
    #[arg(required = true, value_name = "PATH|@FILE|KEY=VALUE")]
    words: Vec<String>,
    /// Only if this is its ModifyIndex; without it, only if there is no such variable yet
    #[arg(long, value_name = "INDEX", conflicts_with = "force")]
    check_index: Option<Index>,
    /// Replace whatever is there
    #[arg(long)]
    force: bool,
    /// The description's language; by default JSON if the file's name ends in .json
    #[arg(long = "in", value_name = "FORMAT")]
    syntax: Option<Syntax>,
    #[command(flatten)]
    shown: Shown,
}

impl Put {
    async fn run(self, client: &Client) -> Result<()> {
        let layout = self.shown.asked()?;
        let mut words = self.words.iter().peekable();
        let is_file = |word: &&String| *word == "-" || word.starts_with('@');
        let path = words.next_if(|word| !is_file(word));
        // Paths are logged, so a forgotten one must not be made of the first item.
        if path.is_some_and(|path| path.contains('=')) {
            bail!("give the variable's path before its items; a path cannot contain `=`");
        }
        let mut variable = match words.next_if(is_file) {
            Some(file) => self.described(file.strip_prefix('@').unwrap_or(file))?,
            None => Variable::default(),
        };
        for (position, word) in words.enumerate() {
            // The word is not quoted, as it may be a secret.
            let pair = word.split_once('=').filter(|(key, _)| !key.is_empty());
            let (key, value) =
                pair.ok_or_else(|| miette!("item {} is not written KEY=VALUE", position + 1))?;
            let value = value_of(value).into_diagnostic();
            variable.items.insert(
                key.into(),
                value.wrap_err_with(|| format!("cannot read the value of {key:?}"))?,
            );
        }
        let path = path.unwrap_or(&variable.path);
        if path.is_empty() {
            bail!("neither the command nor the file gives the variable's path");
        }
        let client = match variable.namespace.as_str() {
            "" => client.clone(),
            namespace => client.in_namespace(namespace),
        };
        let check_index = (!self.force).then(|| self.check_index.unwrap_or(variable.modify_index));
        let written = client
            .put_variable(path, &variable)
            .optional("cas", check_index)
            .await;
        let written = written.map_err(|error| explain(error, path))?;
        let done = format!(
            "Wrote variable {path:?} with modify index {}\n",
            written.modify_index
        );
        if layout.is_none() {
            output::write_to_stderr(output::printable(&done).as_bytes());
        }
        self.shown.print(written, Layout::None)
    }

    fn described(&self, file: &str) -> Result<Variable> {
        let source = input::source(Path::new(file))?;
        match self
            .syntax
            .map_or(file.to_lowercase().ends_with(".json"), |syntax| {
                syntax == Syntax::Json
            }) {
            true => spec::variable_from_json(&source),
            false => spec::variable(&source),
        }
    }
}

/// One that is too long is read just far enough for the server to say so.
fn value_of(written: &str) -> io::Result<String> {
    let limit = MAX_ITEM_BYTES as u64 + 1;
    match written.strip_prefix('@') {
        Some(path) => io::read_to_string(File::open(path)?.take(limit)),
        None if written == "-" => io::read_to_string(io::stdin().take(limit)),
        None => Ok(written
            .strip_prefix('\\')
            .filter(|rest| rest.starts_with('@'))
            .unwrap_or(written)
            .into()),
    }
}

fn explain(error: client::Error, path: &str) -> miette::Report {
    let current = match &error {
        client::Error::Refused { status, message } if status.as_u16() == 409 => {
            serde_json::from_str(message).ok()
        }
        _ => None,
    };
    let current: Option<Variable> = current;
    if current.as_ref().is_some_and(|it| it.lock.is_some()) {
        return miette!("variable {path:?} is locked; nothing was changed");
    }
    match current.map(|it| it.modify_index) {
        None => error.into(),
        Some(0) => {
            miette!("check-and-set conflict: there is no variable {path:?}; nothing was changed")
        }
        Some(index) => miette!(
            help = format!(
                "if that is the version that you mean to change, give -check-index={index}"
            ),
            "check-and-set conflict: variable {path:?} is at index {index}; nothing was changed"
        ),
    }
}
