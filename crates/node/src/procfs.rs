//! The host's process table, as `/proc` shows it.

use std::collections::HashMap;
use std::fs;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::unistd::{Pid, SysconfVar, sysconf};

use crate::lock;
use crate::process::Usage;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Entry {
    pub(crate) pid: Pid,
    pub(crate) parent: Pid,
    pub(crate) session: Pid,
    /// In clock ticks, and with the children that it has waited for.
    pub(crate) user_time: u64,
    pub(crate) system_time: u64,
    pub(crate) resident_pages: u64,
}

pub(crate) fn all() -> impl Iterator<Item = Entry> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| find(Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)))
}

pub(crate) fn find(pid: Pid) -> Option<Entry> {
    parse(pid, &fs::read(format!("/proc/{pid}/stat")).ok()?)
}

/// What `/proc` calls this process, which in a new PID namespace is not what it calls itself.
pub(crate) fn own_id() -> Pid {
    let listed = || fs::read_link("/proc/self").ok()?.to_str()?.parse().ok();
    listed().map_or_else(Pid::this, Pid::from_raw)
}

pub(crate) fn usage_below(root: Pid) -> Usage {
    let constant = |name| sysconf(name).ok().flatten().map_or(1, i64::unsigned_abs);
    let members = descendants(&fresh_table(), root);
    let sum = |field: fn(&Entry) -> u64| members.iter().map(field).sum::<u64>();
    let time = |ticks| Duration::from_millis(ticks * 1000 / constant(SysconfVar::CLK_TCK));
    Usage {
        user: time(sum(|each| each.user_time)),
        system: time(sum(|each| each.system_time)),
        resident: sum(|each| each.resident_pages) * constant(SysconfVar::PAGE_SIZE),
        ..Usage::default()
    }
}

/// Processes by their parent.
type Table = HashMap<Pid, Vec<Entry>>;

fn table() -> Table {
    let mut children = Table::new();
    for entry in all() {
        children.entry(entry.parent).or_default().push(entry);
    }
    children
}

/// A table whose reading began after this call did. A scrape asks about every task at once, and those calls share one.
fn fresh_table() -> Arc<Table> {
    static LAST: Mutex<Option<(Instant, Arc<Table>)>> = Mutex::new(None);
    let asked = Instant::now();
    let mut last = lock(&LAST);
    last.take_if(|(began, _)| *began < asked);
    last.get_or_insert_with(|| (Instant::now(), Arc::new(table())))
        .1
        .clone()
}

pub(crate) fn below(root: Pid) -> Vec<Entry> {
    descendants(&table(), root)
}

fn descendants(table: &Table, root: Pid) -> Vec<Entry> {
    // The table is not read in one instant, so reused ids could form a loop.
    let children = |parent| {
        table
            .get(&parent)
            .into_iter()
            .flatten()
            .filter(|child| child.pid != root)
    };
    let mut found: Vec<Entry> = children(root).copied().collect();
    let mut next = 0;
    while let Some(entry) = found.get(next) {
        found.extend(children(entry.pid));
        next += 1;
    }
    found
}

pub(crate) fn is_named(pid: Pid, name: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|own| own.trim_end() == name)
}

/// Whether a process was started with `NAME=value` in its environment.
pub(crate) fn has_variable(pid: Pid, variable: &str) -> bool {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let mut variables = environment.split(|byte| *byte == 0);
    variables.any(|each| each == variable.as_bytes())
}

fn parse(pid: Pid, stat: &[u8]) -> Option<Entry> {
    // The second field is the command's name in brackets, and may hold any bytes.
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    let fields: Vec<_> = str::from_utf8(after_name)
        .ok()?
        .split_whitespace()
        .collect();
    let field = |number: usize| fields.get(number - 3);
    let count = |number| field(number)?.parse::<u64>().ok();
    Some(Entry {
        pid,
        parent: Pid::from_raw(field(4)?.parse().ok()?),
        session: Pid::from_raw(field(6)?.parse().ok()?),
        user_time: count(14)? + count(16)?,
        system_time: count(15)? + count(17)?,
        resident_pages: count(24)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_name_cannot_shift_the_fields() {
        let stat = b"7 (a) b \xff) S 3 7 5 0 -1 0 0 0 0 0 10 20 1 2 20 0 1 0 99 4096 42 0";
        let entry = parse(Pid::from_raw(7), stat).unwrap();
        assert_eq!((entry.parent.as_raw(), entry.session.as_raw()), (3, 5));
        assert_eq!(
            (entry.user_time, entry.system_time, entry.resident_pages),
            (11, 22, 42)
        );
    }
}
