//! `muster config`.

use std::path::PathBuf;

use clap::Subcommand;
use miette::Result;

use super::config::{self, Settings};
use crate::output::{self, say};

#[derive(Subcommand)]
pub(crate) enum Config {
    /// Check an agent's configuration without starting it
    Validate {
        /// Files and directories, merged as by `agent -config`
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<PathBuf>,
    },
}

impl Config {
    pub(crate) fn run(self) -> Result<()> {
        let (Self::Validate { paths }, mut settings) = (self, Settings::default());
        for path in &paths {
            config::read(path, &mut settings)?;
        }
        for warning in settings.check()?.warnings {
            output::warn(&warning);
        }
        say!("Configuration is valid!");
        Ok(())
    }
}
