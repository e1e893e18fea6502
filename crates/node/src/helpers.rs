//! The hidden modes in which this program runs beside a task, in place of being an agent.

use std::path::Path;

use crate::driver::docker::witness::{self, WITNESS_MODE};
use crate::supervisor::{self, ENTER_MODE, SUPERVISOR_MODE};

/// Becomes a supervisor or another helper, and never returns, if this process was started as one.
/// Call it first in `main`: every thread and allocation before it is paid for by each task.
pub fn run_helper_if_requested() {
    let mut arguments = std::env::args_os().skip(1);
    let (Some(mode), Some(directory)) = (arguments.next(), arguments.next()) else {
        return;
    };
    if mode == SUPERVISOR_MODE {
        supervisor::supervise(Path::new(&directory));
        std::process::exit(0);
    } else if mode == WITNESS_MODE {
        supervisor::close_inherited_files();
        let recorded = witness::run(Path::new(&directory));
        std::process::exit(i32::from(recorded.is_err()));
    } else if mode == ENTER_MODE {
        std::process::exit(supervisor::enter_task(Path::new(&directory), arguments));
    }
}
