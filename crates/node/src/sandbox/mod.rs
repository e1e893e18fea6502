//! A group's own network: its namespace, the plugins that connect it, and its host names.

mod cni;
mod environment;
pub(crate) mod names;

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use futures::future::BoxFuture;
use muster_model::allocation::Allocation;
use muster_model::id::AllocId;
use muster_model::job::Network;
use muster_model::node::Fingerprint;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::statfs::{NSFS_MAGIC, statfs};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

pub(crate) use cni::modes;
pub(crate) use environment::group_environment;

use self::cni::{Attachment, CniError};

use crate::Cause;
use crate::config::Config;
use crate::files::{self, Durability, FileError, failed};
use crate::record_dir::RecordDir;

const RECORD: &str = "network";
const NAMESPACE: &str = "network-namespace";
/// Plugins that change the firewall trip over each other when they set it up for the first time.
const ATTEMPTS: usize = 3;

/// The tasks of one allocation may ask at the same time. Others seldom share their lock.
static LOCKS: [Mutex<()>; 64] = [const { Mutex::const_new(()) }; 64];

#[derive(Debug, thiserror::Error)]
pub(crate) enum NetworkError {
    #[error("the group's network has not been set up")]
    NotSetUp,
    #[error("cannot set up the {0} network: {1}")]
    Setup(String, BuildError),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BuildError {
    #[error(transparent)]
    Cni(#[from] CniError),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Driver(Cause),
}

/// A driver whose tasks can only join a network namespace that it has made itself.
pub(crate) trait NamespaceOwner: Send + Sync {
    /// Returns the id of what keeps the namespace alive, and the namespace's path.
    fn create_namespace(
        &self,
        allocation: AllocId,
        hostname: Option<String>,
    ) -> BoxFuture<'_, Result<(String, PathBuf), Cause>>;

    /// Does nothing if `holder` is gone, or is another driver's.
    fn remove_namespace<'a>(&'a self, holder: &'a str) -> BoxFuture<'a, ()>;
}

/// A group's network. It is recorded before it is connected, so that a crash leaves nothing unknown.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Sandbox {
    pub(crate) namespace: PathBuf,
    /// The container that owns the namespace, if containers are to join it.
    pub(crate) holder: Option<String>,
    pub(crate) address: Option<IpAddr>,
    attachment: Attachment,
    connected: bool,
}

impl Sandbox {
    /// `None` if the group uses the host's network.
    pub(crate) fn of(
        config: &Config,
        allocation: &Allocation,
    ) -> Result<Option<Self>, NetworkError> {
        if allocation.group().own_network().is_none() {
            return Ok(None);
        }
        let found = Self::load(config, allocation.id()).filter(|sandbox| sandbox.connected);
        found.map(Some).ok_or(NetworkError::NotSetUp)
    }

    fn load(config: &Config, id: AllocId) -> Option<Self> {
        files::load(&path(config, id, RECORD)).ok().flatten()
    }

    /// It goes with the machine, and with the engine that runs its holder.
    fn exists(&self) -> bool {
        statfs(&self.namespace).is_ok_and(|mount| mount.filesystem_type() == NSFS_MAGIC)
    }
}

fn path(config: &Config, id: AllocId, name: &str) -> PathBuf {
    RecordDir::new(&config.state_dir, id).path().join(name)
}

fn lock(id: AllocId) -> &'static Mutex<()> {
    let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(id);
    &LOCKS[usize::from(hash.to_le_bytes()[0]) % LOCKS.len()]
}

/// Sets up the group's own network, unless it is there already.
pub(crate) async fn establish(
    config: &Config,
    fingerprint: &Fingerprint,
    allocation: &Allocation,
    owner: Option<&dyn NamespaceOwner>,
) -> Result<(), NetworkError> {
    let Some(network) = allocation.group().own_network() else {
        return Ok(());
    };
    let _turn = lock(allocation.id()).lock().await;
    let found = Sandbox::load(config, allocation.id());
    if found.is_some_and(|sandbox| sandbox.connected && sandbox.exists()) {
        return Ok(());
    }
    let mut outcome = Ok(());
    for _ in 0..ATTEMPTS {
        dismantle(config, allocation.id(), owner.as_slice()).await;
        outcome = build(config, fingerprint, allocation, network, owner).await;
        if outcome.is_ok() {
            break;
        }
    }
    outcome.map_err(|why| NetworkError::Setup(network.mode.clone(), why))
}

async fn build(
    config: &Config,
    fingerprint: &Fingerprint,
    allocation: &Allocation,
    network: &Network,
    owner: Option<&dyn NamespaceOwner>,
) -> Result<(), BuildError> {
    let id = allocation.id();
    let attachment = Attachment::new(config, fingerprint, allocation, network)?;

    let (namespace, holder) = if let Some(owner) = owner {
        let hostname = names::hostname(config, fingerprint, allocation);
        let (holder, namespace) = owner
            .create_namespace(id, hostname)
            .await
            .map_err(BuildError::Driver)?;
        (namespace, Some(holder))
    } else {
        let namespace = path(config, id, NAMESPACE);
        create_namespace(&namespace)?;
        (namespace, None)
    };
    let mut sandbox = Sandbox {
        namespace,
        holder,
        address: None,
        attachment,
        connected: false,
    };
    let record = path(config, id, RECORD);
    let save = |sandbox: &Sandbox| files::save(&record, sandbox, Durability::PowerLoss);
    save(&sandbox)?;
    sandbox.address = sandbox.attachment.add(config, &sandbox.namespace).await?;
    sandbox.connected = true;
    Ok(save(&sandbox)?)
}

/// A mount keeps the namespace alive after the thread that made it has ended.
fn create_namespace(path: &Path) -> Result<(), FileError> {
    let create = || -> io::Result<()> {
        File::create(path)?;
        unshare(CloneFlags::CLONE_NEWNET)?;
        let own = Some("/proc/thread-self/ns/net");
        Ok(mount(
            own,
            path,
            None::<&str>,
            MsFlags::MS_BIND,
            None::<&str>,
        )?)
    };
    let created = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, create)?;
        thread.join().unwrap_or(Err(io::ErrorKind::Other.into()))
    });
    created.map_err(failed("create a network namespace at", path))
}

/// Removes the network, if there is one. To be called once no task of the allocation runs.
pub(crate) async fn release(config: &Config, id: AllocId, owners: &[&dyn NamespaceOwner]) {
    if [RECORD, NAMESPACE]
        .iter()
        .any(|name| path(config, id, name).exists())
    {
        let _turn = lock(id).lock().await;
        dismantle(config, id, owners).await;
    }
}

/// Follows [`release`] for an allocation whose record is gone. If it was on the bridge, its forwarded ports
/// would otherwise hide those of the next allocation that gets them.
pub(crate) async fn release_unrecorded(config: &Config, id: AllocId) {
    if modes(config).iter().any(|mode| mode == "bridge") {
        let attachment = Attachment::presumed_on_bridge(config, id);
        attachment.delete(config, None).await;
    }
}

async fn dismantle(config: &Config, id: AllocId, owners: &[&dyn NamespaceOwner]) {
    if let Some(sandbox) = Sandbox::load(config, id) {
        let namespace = sandbox.exists().then_some(sandbox.namespace.as_path());
        sandbox.attachment.delete(config, namespace).await;
        if let Some(holder) = &sandbox.holder {
            for owner in owners {
                owner.remove_namespace(holder).await;
            }
        }
    }
    // Neither need exist.
    let _ = umount2(&path(config, id, NAMESPACE), MntFlags::MNT_DETACH);
    for name in [NAMESPACE, RECORD] {
        let _ = fs::remove_file(path(config, id, name));
    }
}
