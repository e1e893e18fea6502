//! Keeps the state's timestamps in step with the leader's wall clock, without disturbing any timer.

use std::fs;
use std::time::Duration;

use muster_model::time::{Span, Timestamp};
use muster_state::{Anchor, ClockSetting, Command, State};
use tokio::time::sleep;

use super::{Tools, periodic};
use crate::clock::now;
use crate::raft::LeadershipTerm;
use crate::raft::WriteError;

/// Servers' clocks may differ by this much without it counting as a jump.
const TOLERANCE: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

fn is_jump(difference: Span) -> bool {
    Duration::from_nanos(difference.0.unsigned_abs()) > TOLERANCE
}

/// What makes the state follow a wall clock that differs from its own by `jump`.
pub fn clock_setting(state: &State, steady: Timestamp, jump: Span) -> Box<ClockSetting> {
    let now = state.clock().wall(steady) + jump;
    Box::new(ClockSetting {
        jump,
        anchor: None,
        resumptions: periodic::resumptions(state, now, jump),
    })
}

/// Runs before a leadership term's duties start.
pub(super) async fn set(Tools { store, cluster, .. }: &Tools) {
    let (state, boot) = (store.state(), this_boot(cluster.id()));
    let clock = state.clock();
    let by_uptime = (clock.anchor.as_ref().zip(boot.as_ref()))
        .filter(|(anchor, (boot, uptime))| anchor.boot == *boot && anchor.uptime <= *uptime)
        .map(|(anchor, (_, uptime))| anchor.steady + Span(uptime.0 - anchor.uptime.0));
    let by_wall = clock.steady(now());
    // After a reboot of all servers only the wall clock says how long they were down.
    let measured = store.clock.reading().or(by_uptime).unwrap_or(by_wall);
    let steady = Some(measured.max(clock.latest))
        .filter(|steady| is_jump(by_wall - *steady))
        .unwrap_or(by_wall);
    store.clock.set(steady);

    let jump = by_wall - steady;
    let mut setting = clock_setting(&state, steady, jump);
    setting.anchor = boot.map(|(boot, uptime)| Anchor {
        boot,
        uptime,
        steady,
    });
    if jump != Span::ZERO {
        tracing::warn!(%jump, "this server's clock differs from the cluster's time; stored times move with it");
    } else if by_uptime.is_some() && setting.resumptions.is_empty() {
        return;
    }
    // A server of an older release does not know the command. Any other failure ends the
    // leadership term.
    if let Err(WriteError::Refused(_)) = store.write(Command::SetClock(setting)).await {
        store.clock.set(clock.steady(now()));
    }
}

/// Ends the leadership term when the wall clock jumps, so that the next one begins with [`set`].
pub(super) async fn watch(Tools { store, .. }: Tools, leadership: LeadershipTerm) {
    while !is_jump(now() - store.now()) {
        sleep(CHECK_INTERVAL).await;
    }
    leadership.end();
}

/// A name for this server during this boot of its machine, and the time since the boot.
fn this_boot(server: u64) -> Option<(String, Span)> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let uptime = fs::read_to_string("/proc/uptime").ok()?;
    let uptime = format!("{}s", uptime.split(' ').next()?).parse().ok()?;
    Some((format!("{server}/{}", boot.trim()), uptime))
}
