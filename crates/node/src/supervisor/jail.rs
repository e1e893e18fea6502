//! Shutting a task in: its namespaces, and the file system that it sees.
//!
//! The task's directory becomes its root, and it may have left anything there. So every mount
//! point is reached one name at a time, never through a link, and is then named by its descriptor.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::libc;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, SFlag, mkdirat, mknodat};
use nix::unistd::{chdir, fchdir, pivot_root, sethostname, symlinkat};
use serde::{Deserialize, Serialize};

use crate::capabilities::Capabilities;
use crate::cgroup::{Cgroup, ResourceLimits};
use crate::files::{self, FileError, failed, pinned};
use crate::process::{Mount, Propagation};

const HARMLESS_DEVICES: [&str; 6] = [
    "/dev/full",
    "/dev/null",
    "/dev/random",
    "/dev/tty",
    "/dev/urandom",
    "/dev/zero",
];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("ptmx", "pts/ptmx"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
];
/// Root could change the whole machine through these, without any capability.
const KERNEL_SETTINGS: [&str; 5] = ["bus", "fs", "irq", "sys", "sysrq-trigger"];

// From <linux/mount.h>.
const READ_ONLY: u64 = 1;
const NO_SET_USER: u64 = 2;
const NO_DEVICES: u64 = 4;
const OPEN_TREE_CLONE: libc::c_int = 1;
const BOTH_BY_DESCRIPTOR: libc::c_uint = 0x44;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ProbeError {
    #[error("cannot create namespaces: {0}")]
    Namespaces(Errno),
    #[error("cannot make a read-only mount, which takes Linux 5.12: {0}")]
    ReadOnlyMount(io::Error),
    #[error(transparent)]
    Thread(io::Error),
    #[error("the probe failed")]
    Panicked,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Jail {
    pub(crate) root: PathBuf,
    /// What the task has under the same names is laid over these.
    pub(crate) system: Vec<Mount>,
    /// Files and directories of the host that stay out of sight even if they lie within `system`.
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) mounts: Vec<Mount>,
    pub(crate) devices: Vec<PathBuf>,
    pub(crate) own_pids: bool,
    pub(crate) own_ipc: bool,
    pub(crate) hostname: Option<String>,
    pub(crate) capabilities: Capabilities,
    pub(crate) cgroup: Cgroup,
    #[serde(rename = "allotment")]
    pub(crate) resource_limits: ResourceLimits,
}

impl Jail {
    /// Tries what a jail needs of the kernel, on a thread that then ends and takes it all along.
    pub(crate) fn probe() -> Result<(), ProbeError> {
        let attempt = || {
            let kinds = CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWIPC;
            leave_the_host(kinds).map_err(ProbeError::Namespaces)?;
            let copied = copy("/dev/null".as_ref(), READ_ONLY, Propagation::Private);
            copied.map(drop).map_err(ProbeError::ReadOnlyMount)
        };
        let thread = std::thread::Builder::new().spawn(attempt);
        let outcome = thread.map_err(ProbeError::Thread)?.join();
        outcome.map_err(|_| ProbeError::Panicked)?
    }

    /// Shuts the calling process in.
    pub(super) fn build(&self) -> Result<(), FileError> {
        let mut kinds = CloneFlags::CLONE_NEWCGROUP | CloneFlags::CLONE_NEWUTS;
        kinds.set(CloneFlags::CLONE_NEWIPC, self.own_ipc);
        let begin = || {
            leave_the_host(kinds)?;
            self.hostname.as_ref().map_or(Ok(()), sethostname)?;
            let place = files::open_directory(&self.root)?;
            let tree = copy(
                &pinned(&place),
                NO_SET_USER | NO_DEVICES,
                Propagation::Private,
            )?;
            attach(&tree, &place.into())?;
            Ok(Root(tree))
        };
        let root = begin().map_err(failed("create namespaces around", &self.root))?;
        for mount in &self.system {
            (self.show_system(&root, mount)).map_err(failed("mount", &mount.target))?;
        }
        (self.show_kernel(&root)).map_err(failed("mount", "/proc and /sys".as_ref()))?;
        (self.show_devices(&root)).map_err(failed("mount", "/dev".as_ref()))?;
        let shared = self
            .mounts
            .iter()
            .position(|mount| mount.target == Path::new("/alloc"));
        for (position, mount) in self.mounts.iter().enumerate() {
            let attributes = NO_SET_USER | if mount.read_only { READ_ONLY } else { 0 };
            root.bind(&mount.source, &mount.target, attributes, mount.propagation)
                .map_err(failed("mount", &mount.target))?;
            if Some(position) == shared {
                // A shipper that runs as root on the host would follow a link that the task put among the logs.
                let logs = mount.target.join("logs");
                root.make_read_only(&logs).map_err(failed("mount", &logs))?;
            }
        }
        let finish = || {
            fchdir(&root.0)?;
            pivot_root(".", ".")?;
            umount2(".", MntFlags::MNT_DETACH)?;
            Ok(chdir("/")?)
        };
        finish().map_err(failed("change the root to", &self.root))
    }

    fn show_system(&self, root: &Root, system: &Mount) -> io::Result<()> {
        let source = fs::canonicalize(&system.source)?;
        // A volume's mount point cannot be made later, in what is read-only by then.
        for mount in &self.mounts {
            if let Ok(rest) = mount.target.strip_prefix(&system.target)
                && source.join(rest).symlink_metadata().is_err()
            {
                root.place(&mount.target, mount.source.is_dir())?;
            }
        }
        let place = root.place(&system.target, source.is_dir())?;
        if fs::read_dir(pinned(&place)).is_ok_and(|mut own| own.next().is_some()) {
            let below = File::open(&source)?;
            let (upper, lower) = (pinned(&place), pinned(&below));
            let layers = format!("lowerdir={}:{}", upper.display(), lower.display());
            root.mount("overlay", &system.target, MsFlags::MS_RDONLY, &layers)?;
        } else {
            let attributes = READ_ONLY | NO_SET_USER | NO_DEVICES;
            attach(&copy(&source, attributes, Propagation::Private)?, &place)?;
        }
        for path in &self.hidden {
            let Ok(rest) = path.strip_prefix(&source) else {
                continue;
            };
            let target = system.target.join(rest);
            let covered = if path.is_dir() {
                root.mount("tmpfs", &target, MsFlags::MS_RDONLY, "")
            } else {
                let empty = Path::new("/dev/null");
                root.bind(empty, &target, READ_ONLY, Propagation::Private)
            };
            match covered {
                // It is out of sight already: below what is hidden, or on a mount that an overlay omits.
                Err(error) if error.kind() == io::ErrorKind::ReadOnlyFilesystem => {}
                covered => covered?,
            }
        }
        Ok(())
    }

    fn show_kernel(&self, root: &Root) -> io::Result<()> {
        let show = |source: &Path, target: &Path| {
            root.bind(source, target, READ_ONLY, Propagation::Private)
        };
        let (processes, groups) = (Path::new("/proc"), Path::new("/sys/fs/cgroup"));
        root.mount("proc", processes, MsFlags::MS_NOEXEC, "hidepid=2")?;
        let own = root.place(processes, true)?;
        for name in KERNEL_SETTINGS {
            if processes.join(name).exists() {
                show(&pinned(&own).join(name), &processes.join(name))?;
            }
        }
        root.mount("sysfs", "/sys".as_ref(), MsFlags::MS_RDONLY, "")?;
        // Runtimes size their heaps and thread pools by what they read here.
        root.mount("tmpfs", groups, MsFlags::MS_NOEXEC, "mode=755,size=4k")?;
        let mut directories = self.cgroup.directories().into_iter();
        directories.try_for_each(|(name, directory)| show(&directory, &groups.join(name)))
    }

    fn show_devices(&self, root: &Root) -> io::Result<()> {
        let plain = MsFlags::empty();
        root.mount("tmpfs", "/dev".as_ref(), plain, "mode=755,size=64k")?;
        let options = "newinstance,ptmxmode=0666,mode=0620";
        root.mount("devpts", "/dev/pts".as_ref(), plain, options)?;
        let memory = Path::new("/dev/shm");
        if self.own_ipc {
            root.mount("tmpfs", memory, plain, "mode=1777")?;
        } else {
            root.bind(memory, memory, NO_SET_USER, Propagation::Private)?;
        }
        let granted = self.devices.iter().map(PathBuf::as_path);
        for path in HARMLESS_DEVICES.map(Path::new).into_iter().chain(granted) {
            root.bind(path, path, READ_ONLY, Propagation::Private)?;
        }
        let directory = root.place("/dev".as_ref(), true)?;
        let link = |(name, target): (&str, &str)| symlinkat(target, &directory, name);
        Ok(DEVICE_LINKS.into_iter().try_for_each(link)?)
    }
}

/// After this, no mount that is made here shows on the host.
fn leave_the_host(kinds: CloneFlags) -> nix::Result<()> {
    unshare(kinds | CloneFlags::CLONE_NEWNS)?;
    let flags = MsFlags::MS_REC | MsFlags::MS_SLAVE;
    mount(None::<&str>, "/", None::<&str>, flags, None::<&str>)
}

struct Root(OwnedFd);

impl Root {
    /// Finds a mount point, or makes it.
    fn place(&self, target: &Path, is_directory: bool) -> io::Result<OwnedFd> {
        let mut names = target.components().filter_map(|each| match each {
            Component::Normal(name) => Some(name),
            _ => None,
        });
        let last = names.next_back().ok_or(Errno::EINVAL)?;
        let mut at = self.0.try_clone()?;
        let mode = Mode::from_bits_truncate(0o755);
        for (name, is_directory) in names.map(|name| (name, true)).chain([(last, is_directory)]) {
            let mut flags = OFlag::O_PATH | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
            flags.set(OFlag::O_DIRECTORY, is_directory);
            let open = || openat(&at, name, flags, Mode::empty());
            at = match open() {
                Err(Errno::ENOENT) if is_directory => {
                    mkdirat(&at, name, mode).and_then(|()| open())
                }
                Err(Errno::ENOENT) => {
                    mknodat(&at, name, SFlag::S_IFREG, mode, 0).and_then(|()| open())
                }
                found => found,
            }?;
        }
        Ok(at)
    }

    fn bind(
        &self,
        source: &Path,
        target: &Path,
        attributes: u64,
        propagation: Propagation,
    ) -> io::Result<()> {
        let tree = copy(source, attributes, propagation)?;
        attach(&tree, &self.place(target, source.is_dir())?)
    }

    fn make_read_only(&self, directory: &Path) -> io::Result<()> {
        let place = self.place(directory, true)?;
        attach(
            &copy(
                &pinned(&place),
                READ_ONLY | NO_SET_USER,
                Propagation::Private,
            )?,
            &place,
        )
    }

    fn mount(&self, kind: &str, target: &Path, flags: MsFlags, options: &str) -> io::Result<()> {
        let place = self.place(target, true)?;
        let mut flags = flags | MsFlags::MS_NOSUID;
        flags.set(MsFlags::MS_NODEV, kind != "devpts");
        Ok(mount(
            Some(kind),
            &pinned(&place),
            Some(kind),
            flags,
            Some(options),
        )?)
    }
}

/// A copy of the mounts at and below `source`, which is attached nowhere yet.
fn copy(source: &Path, attributes: u64, propagation: Propagation) -> io::Result<OwnedFd> {
    let path = CString::new(source.as_os_str().as_bytes())?;
    let flags = OPEN_TREE_CLONE | libc::O_CLOEXEC | libc::AT_RECURSIVE;
    // SAFETY: `path` is a C string that outlives the call.
    let tree = unsafe { libc::syscall(libc::SYS_open_tree, libc::AT_FDCWD, path.as_ptr(), flags) };
    let tree = Errno::result(tree)?.try_into().map_err(|_| Errno::EBADF)?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    let tree = unsafe { OwnedFd::from_raw_fd(tree) };
    let propagation = match propagation {
        Propagation::Private => MsFlags::MS_PRIVATE,
        Propagation::HostToTask | Propagation::Bidirectional => MsFlags::MS_SLAVE,
    };
    // A `struct mount_attr`: what to set, what to clear, propagation, and a user namespace.
    let change: [u64; 4] = [attributes, 0, propagation.bits(), 0];
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    let (fd, size) = (tree.as_raw_fd(), size_of_val(&change));
    // SAFETY: the path is a C string, and `change` has the size that is given.
    let set = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            fd,
            c"".as_ptr(),
            flags,
            change.as_ptr(),
            size,
        )
    };
    Errno::result(set)?;
    Ok(tree)
}

fn attach(tree: &OwnedFd, place: &OwnedFd) -> io::Result<()> {
    let (from, to, here) = (tree.as_raw_fd(), place.as_raw_fd(), c"".as_ptr());
    // SAFETY: both paths are C strings.
    let moved = unsafe {
        libc::syscall(
            libc::SYS_move_mount,
            from,
            here,
            to,
            here,
            BOTH_BY_DESCRIPTOR,
        )
    };
    Ok(Errno::result(moved).map(drop)?)
}
