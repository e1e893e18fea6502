//! Shell completions and man pages, made from the command line's own definition.

use std::fs;
use std::path::PathBuf;

use clap::{Args, Command};
use clap_complete::Shell;
use miette::{Result, miette};

use crate::output::{self, say};

#[derive(Args)]
#[command(after_help = "Example:\n  source <(muster completions bash)")]
pub(crate) struct Completions {
    /// The shell to complete in
    shell: Shell,
}

impl Completions {
    pub(crate) fn print(self, mut definition: Command) {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut definition, "muster", &mut script);
        output::write(&script);
    }
}

#[derive(Args)]
pub(crate) struct Man {
    /// Where to put them, such as /usr/local/share/man/man1
    directory: PathBuf,
}

impl Man {
    pub(crate) fn write(self, definition: Command) -> Result<()> {
        let place = self.directory.display();
        fs::create_dir_all(&self.directory)
            .and_then(|()| clap_mangen::generate_to(definition, &self.directory))
            .map_err(|error| miette!("cannot write man pages to {place}: {error}"))?;
        say!("Wrote a man page for each command to {place}.");
        Ok(())
    }
}
