//! The limits on what evaluating a file may cost.

use std::cell::Cell;

use crate::error::{Outcome, Span};
use crate::value::MAX_WEIGHT;

/// How much one file may compute, in the unit of a value's weight. It bounds time and memory alike.
const BUDGET: usize = 128 << 20;

#[derive(Default)]
pub(crate) struct Budget {
    spent: Cell<usize>,
}

impl Budget {
    pub(crate) fn charge(&self, span: Span, cost: usize) -> Outcome<()> {
        self.spent.set(self.spent.get().saturating_add(cost));
        if self.spent.get() > BUDGET {
            let fault = span.fault(format!(
                "the file expands beyond the limit of {} MiB",
                BUDGET >> 20
            ));
            return Err(
                fault.help("look for nested loops or dynamic blocks over large collections")
            );
        }
        Ok(())
    }
}

/// Also for use ahead of building a value that could be huge.
pub(crate) fn check_weight(span: Span, weight: usize) -> Outcome<()> {
    if weight > MAX_WEIGHT {
        return Err(span.fault(format!(
            "this value is larger than the limit of {} MiB",
            MAX_WEIGHT >> 20
        )));
    }
    Ok(())
}
