//! `sockaddr`, which picks among the node's addresses.

use super::render::Run;
use super::value::{Args, Outcome, text};

/// What asking the kernel is charged.
const WORK_BYTES: usize = 1 << 20;

pub(super) fn sockaddr(run: &Run, args: Args<'_>) -> Outcome {
    run.spend(WORK_BYTES)?;
    let compile =
        |pattern: &str| super::functions::regex(run, pattern).map_err(|why| why.to_string());
    Ok(text(crate::sockaddr::render_with(
        &format!("{{{{ {} }}}}", args.text()?),
        &compile,
    )?))
}
