//! Hands the lead over if nobody can call on this server.
//!
//! Raft needs only the leader's own calls to get through. A leader whose address has changed, or that a firewall shuts in,
//! would go on leading without any node or request reaching it, and would give every node up for lost.

use std::sync::atomic::Ordering;
use std::time::Duration;

use muster_state::Revision;
use tokio::time::sleep;

use super::Tools;

const TICK: Duration = Duration::from_secs(1);
/// Each follower calls every 2 seconds for the steady time, and a slow call takes up to 6 more. A node may be silent for 10.
const MAX_QUIET_TICKS: u32 = 8;

pub(super) async fn run(Tools { cluster, store, .. }: Tools) {
    // Ticks are counted, so that a pause of this process is not taken for silence.
    let mut quiet = 0;
    loop {
        sleep(TICK).await;
        // Followers of the first release do not call.
        let expects_calls = !cluster.is_alone() && store.state().revision() >= Revision::Second;
        quiet = match cluster.was_called.swap(false, Ordering::Relaxed) || !expects_calls {
            true => 0,
            false => quiet + 1,
        };
        if quiet >= MAX_QUIET_TICKS {
            tracing::warn!(
                "no other server gets through to {}, so another has to lead",
                cluster.me.address
            );
            cluster.hand_over().await;
            quiet = 0;
        }
    }
}
