//! What `operator snapshot save` writes: the state, with nothing of the servers that held it.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use muster_model::Index;
use muster_model::time::Timestamp;
use muster_state::{Outcome, State};
use serde::{Deserialize, Serialize};

use super::directory::FORMAT;
use super::{Cluster, Proposal, Reign, frame, snapshot};
use crate::store::{WriteError, now};

/// A backup is restored as one entry of the log, which makes that atomic.
pub(crate) const MAX_BACKUP_BYTES: usize = 512 << 20;
const MAGIC: &[u8] = b"muster backup\n";
/// Nomad's are compressed with gzip.
const NOMAD_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// Indexes go on from the backup's, and JSON holds no larger whole number exactly.
const MAX_INDEX: Index = 1 << 53;

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    build: String,
    taken: Timestamp,
}

/// What a backup holds.
pub struct Backup {
    pub format: u32,
    /// The release that wrote it.
    pub build: String,
    pub taken: Timestamp,
    pub index: Index,
    /// By kind, how many records there are and how many bytes they take.
    pub records: BTreeMap<String, (usize, usize)>,
}

impl Backup {
    /// Reads all of it, so that a backup which passes can be restored.
    pub fn inspect(input: impl Read) -> io::Result<Self> {
        let (header, state) = read_with_header(input)?;
        let mut records = BTreeMap::<_, (usize, usize)>::new();
        for record in state.records() {
            let encoded = rmp_serde::to_vec_named(&record).map_err(io::Error::other)?;
            let named = rmp_serde::from_slice::<BTreeMap<String, serde::de::IgnoredAny>>(&encoded);
            let kind = named.ok().and_then(|named| named.into_keys().next());
            let kind = match kind.unwrap_or_default() {
                short if short == "A" => "Allocation".into(),
                kind => kind,
            };
            let (count, bytes) = records.entry(kind).or_default();
            (*count, *bytes) = (*count + 1, *bytes + encoded.len());
        }
        Ok(Self {
            format: header.format,
            build: header.build,
            taken: header.taken,
            index: state.index(),
            records,
        })
    }
}

pub(crate) fn write(mut out: impl Write, state: &State) -> io::Result<()> {
    let header = Header {
        format: FORMAT,
        build: env!("CARGO_PKG_VERSION").into(),
        taken: now(),
    };
    out.write_all(MAGIC)?;
    snapshot::write(out, &header, state)
}

pub(crate) fn read(input: impl Read) -> io::Result<State> {
    Ok(read_with_header(input)?.1)
}

fn read_with_header(mut input: impl Read) -> io::Result<(Header, State)> {
    let mut magic = Vec::new();
    (&mut input)
        .take(MAGIC.len() as u64)
        .read_to_end(&mut magic)?;
    if magic != MAGIC {
        return Err(frame::damaged(match magic.starts_with(&NOMAD_MAGIC) {
            true => "it is compressed, or a snapshot of Nomad's, which muster cannot read",
            false => "it is not a snapshot that muster saved",
        }));
    }
    let (header, records) = (snapshot::read_header::<Header>(&mut input)?, input);
    if header.format > FORMAT {
        return Err(frame::damaged(format!(
            "it was saved by a newer muster, {} (format {}; this one reads up to {FORMAT})",
            header.build, header.format
        )));
    }
    let state = snapshot::read_state(records)?;
    if state.index() > MAX_INDEX {
        return Err(frame::damaged("its index is out of range"));
    }
    Ok((header, state))
}

impl Cluster {
    /// `backup` must have been read once already: a server that cannot read an entry stops.
    pub(crate) async fn restore(
        &self,
        after: &Reign,
        backup: Vec<u8>,
    ) -> Result<Outcome, WriteError> {
        tokio::select! {
            outcome = self.proposer.propose(Proposal::restore(backup)) => outcome,
            () = self.deposed(after) => Err(WriteError::NoLeader),
        }
    }
}
