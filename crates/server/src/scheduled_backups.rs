//! The backups that a server saves by itself, and how many of them it keeps.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader, BufWriter};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use muster_state::State;
use prometheus::Gauge;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::config::Backups;
use crate::raft::Cluster;
use crate::raft::backup::{Backup, Export};
use crate::store::Store;

const SUFFIX: &str = ".snap";
/// A server that has been out of touch for longer would save an old state under a new name.
const MAX_STALENESS: Duration = Duration::from_secs(10);
const PAUSE_UNTIL_CURRENT: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_mins(1);

/// `last` is set to when the newest backup was saved, in seconds since 1970.
pub(crate) async fn run(settings: Backups, cluster: Arc<Cluster>, store: Store, last: Gauge) {
    let Some(directory) = settings.directory.clone() else {
        return;
    };
    loop {
        let (state, is_current) = (
            store.state(),
            cluster.staleness().is_some_and(|age| age <= MAX_STALENESS),
        );
        // The cluster's id is in each name, so that one which has lost its data does not push the last good backups out.
        let Some(id) = state
            .lineage()
            .map(|lineage| lineage.cluster.to_string())
            .filter(|_| is_current)
        else {
            sleep(PAUSE_UNTIL_CURRENT).await;
            continue;
        };
        let server = cluster.me.name.replace(
            |letter: char| !letter.is_alphanumeric() && letter != '-',
            "_",
        );
        let series = Series {
            directory: directory.clone(),
            prefix: format!("muster-{}-{server}.", &id[..8]),
        };
        let (settings, cluster, last) = (settings.clone(), cluster.clone(), last.clone());
        let longest = settings.interval;
        let outcome =
            spawn_blocking(move || series.save_if_due(&settings, &cluster, &state, &last)).await;
        let pause = outcome
            .map_err(io::Error::other)
            .flatten()
            .unwrap_or_else(|error| {
                tracing::error!("cannot save a backup in {}: {error}", directory.display());
                PAUSE_AFTER_FAILURE.min(longest)
            });
        sleep(pause).await;
    }
}

/// One server's backups of one cluster.
struct Series {
    directory: PathBuf,
    prefix: String,
}

impl Series {
    /// Returns the time until the next one.
    fn save_if_due(
        &self,
        settings: &Backups,
        cluster: &Cluster,
        state: &State,
        last: &Gauge,
    ) -> io::Result<Duration> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.directory)?;
        let note = |time: SystemTime| {
            last.set(
                time.duration_since(SystemTime::UNIX_EPOCH)
                    .unwrap_or_default()
                    .as_secs_f64(),
            )
        };
        let earlier = self.oldest_first()?;
        // One from the future, after the clock has been set back, must not put the next off.
        if let Some((time, age)) = earlier
            .iter()
            .rev()
            .find_map(|(time, _)| Some((*time, time.elapsed().ok()?)))
        {
            note(time);
            if age < settings.interval {
                return Ok(settings.interval - age);
            }
        }
        let stamp = jiff::Timestamp::try_from(SystemTime::now())
            .map_err(io::Error::other)?
            .strftime("%Y%m%dT%H%M%SZ");
        let path = self
            .directory
            .join(format!("{}{stamp}{SUFFIX}", self.prefix));
        self.save(&Export::take(cluster, state)?, &path)?;
        note(SystemTime::now());
        tracing::info!("saved the backup {}", path.display());
        let others: Vec<_> = earlier.iter().filter(|(_, other)| *other != path).collect();
        for (_, old) in &others[..(others.len() + 1).saturating_sub(settings.retain)] {
            fs::remove_file(old)?;
        }
        Ok(settings.interval)
    }

    fn oldest_first(&self) -> io::Result<Vec<(SystemTime, PathBuf)>> {
        let mut all = Vec::new();
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            let name = entry.file_name();
            let stamp = name
                .to_str()
                .and_then(|name| name.strip_prefix(&self.prefix)?.strip_suffix(SUFFIX));
            // A copy that an operator has renamed is theirs.
            if stamp.is_some_and(|stamp| {
                stamp
                    .chars()
                    .all(|letter| letter.is_ascii_digit() || "TZ".contains(letter))
            }) {
                all.push((entry.metadata()?.modified()?, entry.path()));
            }
        }
        all.sort();
        Ok(all)
    }

    /// The file gets its name only once it has been read back.
    fn save(&self, export: &Export, path: &Path) -> io::Result<()> {
        // Always the same, so that crashes leave at most one.
        let name = format!(".{}partial", self.prefix);
        fs::remove_file(self.directory.join(&name)).ok();
        let draft = tempfile::Builder::new()
            .prefix(&name)
            .rand_bytes(0)
            .tempfile_in(&self.directory)?;
        export.write(BufWriter::new(draft.as_file()))?;
        draft.as_file().sync_all()?;
        Backup::inspect(BufReader::new(draft.reopen()?))?;
        draft.persist(path)?;
        File::open(&self.directory)?.sync_all()
    }
}
