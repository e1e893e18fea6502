//! A tree of queues whose file another system keeps.

use muster_jobspec::{Source, parse_queues};
use muster_state::Command;

use super::Lead;

impl Lead {
    /// Commits the tree of a file, unless that is the present one, and returns any warnings about it.
    /// One that is invalid changes nothing. `origin` is what errors call the file.
    pub async fn adopt_queues(&self, origin: &str, text: String) -> Result<Vec<String>, String> {
        let source = Source::new(origin.to_owned(), text);
        let parsed = tokio::task::spawn_blocking(move || parse_queues(&source)).await;
        let parsed = parsed.map_err(|error| error.to_string())?;
        let (config, warnings) = parsed.map_err(|error| error.to_plain_text())?;
        if self.state().queues().source != config.source {
            let written = self.tools.store.write(Command::SetQueues(Box::new(config)));
            written.await.map_err(|error| error.to_string())?;
        }
        Ok(warnings)
    }
}
