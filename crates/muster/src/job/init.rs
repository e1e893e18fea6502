//! `muster job init`.

use std::path::PathBuf;

use clap::Args;
use miette::Result;

use crate::example_file::{self, SHARED};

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
        example_file::create(&self.file, SHARED, "job", &text, "job run -dev ")
    }
}
