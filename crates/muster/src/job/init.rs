//! `muster job init`.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use miette::{IntoDiagnostic, Result, WrapErr};

use crate::output::say;

const EXAMPLE: &str = include_str!("example.nomad.hcl");

#[derive(Args)]
pub(crate) struct Init {
    /// The file to create; it must not exist
    #[arg(default_value = "example.nomad.hcl")]
    file: PathBuf,
    /// Leave out the comments
    #[arg(long)]
    short: bool,
}

impl Init {
    pub(super) fn run(self) -> Result<()> {
        let lines = EXAMPLE.split_inclusive('\n');
        let wanted = |line: &&str| !(self.short && line.trim_start().starts_with('#'));
        let text: String = lines.filter(wanted).collect();
        let name = self.file.display();
        File::create_new(&self.file)
            .and_then(|mut file| file.write_all(text.as_bytes()))
            .into_diagnostic()
            .wrap_err_with(|| format!("cannot create {name}"))?;
        say!("Example job file written to {name}\nTry it with: muster job run -dev {name}");
        Ok(())
    }
}
