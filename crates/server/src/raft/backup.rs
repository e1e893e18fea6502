//! What `operator snapshot save` writes: the state and the history of runs, with nothing of the servers that held it.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use muster_model::Index;
use muster_model::time::Timestamp;
use muster_state::{Restore, State};
use serde::{Deserialize, Serialize};

use super::directory::FORMAT;
use super::{Cluster, frame, snapshot};
use crate::clock::now;
use crate::history::{Reader, Row};

const MAGIC: &[u8] = b"muster backup\n";
/// Nomad's are compressed with gzip.
const NOMAD_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// Indexes go on from the backup's, and JSON holds no larger whole number exactly.
const MAX_INDEX: Index = 1 << 53;

#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    format: u32,
    build: String,
    taken: Timestamp,
    /// The state's blocks are followed by the history's, which end in the same way.
    #[serde(default)]
    pub(super) has_history: bool,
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
    /// Checks and decodes every record, and holds only one at a time.
    pub fn inspect(mut input: impl Read) -> io::Result<Self> {
        let header = read_header(&mut input)?;
        let (mut records, mut index) = (BTreeMap::<_, (usize, usize)>::new(), None);
        snapshot::read_records(&mut input, |record| {
            let encoded = rmp_serde::to_vec_named(&record).map_err(io::Error::other)?;
            let named = rmp_serde::from_slice::<BTreeMap<String, serde::de::IgnoredAny>>(&encoded);
            let kind = named.ok().and_then(|named| named.into_keys().next());
            let kind = match kind.unwrap_or_default() {
                short if short == "A" => "Allocation".into(),
                kind => kind,
            };
            let (count, bytes) = records.entry(kind).or_default();
            (*count, *bytes) = (*count + 1, *bytes + encoded.len());
            // The first record holds the index.
            if index.is_none() {
                let mut restore = Restore::default();
                restore.push(record).map_err(frame::damaged)?;
                index = Some(restore.finish().index());
            }
            Ok(())
        })?;
        let history = check_history(&header, input)?;
        records.extend((history.0 > 0).then(|| ("History".to_owned(), history)));
        Ok(Self {
            format: header.format,
            build: header.build,
            taken: header.taken,
            index: index.ok_or_else(|| frame::damaged("it holds no records"))?,
            records,
        })
    }
}

/// A state that is being saved. It gives the same bytes each time that it is written.
pub(crate) struct Export {
    header: Header,
    state: State,
    history: Reader,
}

impl Export {
    /// It may take long.
    pub(crate) fn take(cluster: &Cluster, state: &State) -> io::Result<Self> {
        // A key that only this server has may be there by mistake, and not be kept.
        let state = match cluster.keys_are_in_order() {
            true => cluster.config.keyring.without_cluster_key(state),
            false => state.clone(),
        };
        Ok(Self::of(state, cluster.history.read()?))
    }

    pub(crate) fn of(mut state: State, history: Reader) -> Self {
        state.redact_node_secrets();
        state.drop_authorities();
        let header = Header {
            format: FORMAT,
            build: env!("CARGO_PKG_VERSION").into(),
            taken: now(),
            has_history: true,
        };
        Self {
            header,
            state,
            history,
        }
    }

    pub(crate) fn write(&self, mut out: impl Write) -> io::Result<()> {
        out.write_all(MAGIC)?;
        snapshot::write(&mut out, &self.header, &self.state)?;
        let mut next = Some(0);
        while let Some(start) = next {
            let rows;
            (rows, next) = self.history.page(start, 0).map_err(io::Error::other)?;
            if !rows.is_empty() {
                snapshot::write_block(
                    &mut out,
                    &rmp_serde::to_vec_named(&rows).map_err(io::Error::other)?,
                )?;
            }
        }
        snapshot::write_block(&mut out, &[])?;
        out.flush()
    }
}

pub(super) fn decode_history(block: &[u8]) -> io::Result<Vec<Row>> {
    rmp_serde::from_slice(block).map_err(frame::damaged)
}

/// Reads what follows the state, and counts its rows and bytes.
fn check_history(header: &Header, mut input: impl Read) -> io::Result<(usize, usize)> {
    let (mut rows, mut bytes) = (0, 0);
    while header.has_history
        && let block = snapshot::read_block(&mut input)?
        && !block.is_empty()
    {
        (rows, bytes) = (rows + decode_history(&block)?.len(), bytes + block.len());
    }
    Ok((rows, bytes))
}

pub(crate) fn read(mut input: impl Read) -> io::Result<State> {
    let header = read_header(&mut input)?;
    let state = snapshot::read_state(&mut input)?;
    check_history(&header, input)?;
    if state.index() > MAX_INDEX {
        return Err(frame::damaged("its index is out of range"));
    }
    Ok(state)
}

pub(super) fn read_header(mut input: impl Read) -> io::Result<Header> {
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
    let header = snapshot::read_header::<Header>(input)?;
    if header.format > FORMAT {
        return Err(frame::damaged(format!(
            "it was saved by a newer muster, {} (format {}; this one reads up to {FORMAT})",
            header.build, header.format
        )));
    }
    Ok(header)
}
