//! Sets of Linux capabilities.

use serde::{Deserialize, Serialize};

/// In the kernel's order.
const NAMES: &str = "
    chown dac_override dac_read_search fowner fsetid kill setgid setuid setpcap linux_immutable
    net_bind_service net_broadcast net_admin net_raw ipc_lock ipc_owner sys_module sys_rawio
    sys_chroot sys_ptrace sys_pacct sys_admin sys_boot sys_nice sys_resource sys_time
    sys_tty_config mknod lease audit_write audit_control setfcap mac_override mac_admin syslog
    wake_alarm block_suspend audit_read perfmon bpf checkpoint_restore";
/// Docker's default, without `net_raw`.
const USUAL: &str = "
    audit_write chown dac_override fowner fsetid kill mknod net_bind_service setfcap setgid
    setpcap setuid sys_chroot";
/// Those that give a task on the host's files no way to root, to others' files or to others' processes.
const HARMLESS: &str = "net_bind_service sys_chroot";

#[derive(Debug, thiserror::Error)]
#[error("there is no capability {0:?}")]
pub struct UnknownCapability(String);

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Capabilities(pub(crate) u64);

impl Capabilities {
    /// Takes `NET_ADMIN`, `cap_net_admin` and `all`.
    pub fn parse<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<Self, UnknownCapability> {
        let mut bits = 0;
        for given in names {
            let name = given.to_lowercase();
            let name = name.strip_prefix("cap_").unwrap_or(&name);
            bits |= match NAMES.split_whitespace().position(|each| each == name) {
                Some(number) => 1 << number,
                None if name == "all" => (1 << NAMES.split_whitespace().count()) - 1,
                None => return Err(UnknownCapability(given.into())),
            };
        }
        Ok(Self(bits))
    }

    pub(crate) fn of(names: &str) -> Self {
        Self::parse(names.split_whitespace()).unwrap_or_default()
    }

    pub(crate) fn usual() -> Self {
        Self::of(USUAL)
    }

    pub(crate) fn harmless() -> Self {
        Self::of(HARMLESS)
    }

    pub(crate) fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub(crate) fn within(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub(crate) fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub(crate) fn has(self, number: usize) -> bool {
        self.0 >> number & 1 == 1
    }

    pub(crate) fn has_any(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub(crate) fn names(self) -> Vec<String> {
        let all = NAMES.split_whitespace().enumerate();
        let held = all.filter(|(number, _)| self.has(*number));
        held.map(|(_, name)| name.to_uppercase()).collect()
    }
}
