//! The states of applications, tasks and nodes, and every way from one to another.

/// A state that steps lead on from.
pub(crate) trait Machine: Copy {
    type Step;

    /// `None` if the step makes no sense here, as when news crosses a decision.
    fn after(self, step: Self::Step) -> Option<Self>;

    /// Takes the step if there is one, and says whether there was.
    fn take(&mut self, step: Self::Step) -> bool {
        self.after(step).map(|next| *self = next).is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AppState {
    /// The planner has not heard of it.
    New,
    /// It waits for a queue.
    Submitted,
    Accepted,
    /// Its pods wait until every placeholder is bound.
    Reserving,
    /// Its placeholders are being deleted, and then it goes on without a gang.
    Resuming,
    Running,
    /// It has no pods, and lasts a little longer in case more come.
    Completing,
    Completed,
    Rejected,
    Failing,
    Failed,
    Killing,
    Killed,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum AppStep {
    Submit,
    Accept,
    Reject,
    Reserve,
    Run,
    /// Gives the gang up, and keeps the pods.
    Resume,
    Fail,
    Kill,
    Idle,
    /// Nothing is left to wait for.
    End,
}

impl Machine for AppState {
    type Step = AppStep;

    fn after(self, step: AppStep) -> Option<Self> {
        use {AppState::*, AppStep::*};
        Some(match (self, step) {
            (New, Submit) => Submitted,
            (Submitted, Accept) => Accepted,
            (Submitted, Reject) => Rejected,
            (Accepted, Reserve) => Reserving,
            (Accepted | Reserving | Resuming | Completing, Run) => Running,
            (Reserving, Resume) => Resuming,
            (Reserving, Fail) => Failing,
            (Running, Idle) => Completing,
            (Submitted | Accepted | Reserving | Resuming | Running | Completing, Kill) => Killing,
            (Rejected | Failing, End) => Failed,
            (Killing, End) => Killed,
            (New | Submitted | Accepted | Reserving | Resuming | Running | Completing, End) => {
                Completed
            }
            _ => return None,
        })
    }
}

impl AppState {
    /// Whether it is on its way out, and only waits for its pods to go.
    pub(crate) fn is_ending(self) -> bool {
        matches!(self, Self::Rejected | Self::Failing | Self::Killing)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TaskState {
    New,
    /// It asks for nothing yet: a gate, a claim, its gang or a back-off holds it.
    Pending,
    /// The planner looks for room.
    Scheduling,
    /// It is assumed: charged, while its binding or the lifting of its gate is under way.
    Allocated,
    /// Its gate is lifted, and another scheduler looks for a node.
    Admitted,
    Bound,
    /// Its phase is being set to `Failed`.
    Rejected,
    /// It is being deleted, and is charged until it has gone.
    Killing,
    Failed,
    Killed,
    Completed,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum TaskStep {
    Hold,
    Ask,
    Allocate,
    /// Undoes `Allocate`.
    Forget,
    Admit,
    Bind,
    Reject,
    Kill,
    /// The pod has finished or is gone.
    End,
}

impl Machine for TaskState {
    type Step = TaskStep;

    fn after(self, step: TaskStep) -> Option<Self> {
        use {TaskState::*, TaskStep::*};
        Some(match (self, step) {
            (New | Scheduling, Hold) | (Allocated, Forget) => Pending,
            (New | Pending, Ask) => Scheduling,
            (Scheduling, Allocate) => Allocated,
            // These two are facts, whoever brought them about.
            (New | Pending | Scheduling | Allocated, Admit) => Admitted,
            (New | Pending | Scheduling | Allocated | Admitted | Rejected, Bind) => Bound,
            (New | Pending | Scheduling, Reject) => Rejected,
            (New | Pending | Scheduling | Allocated | Admitted | Bound, Kill) => Killing,
            (Rejected, End) => Failed,
            (Killing, End) => Killed,
            (New | Pending | Scheduling | Allocated | Admitted | Bound, End) => Completed,
            _ => return None,
        })
    }
}

impl TaskState {
    /// Whether it has yet to be given anything.
    pub(crate) fn is_waiting(self) -> bool {
        matches!(self, Self::New | Self::Pending | Self::Scheduling)
    }

    /// Whether muster is ending it.
    pub(crate) fn is_ending(self) -> bool {
        matches!(self, Self::Rejected | Self::Killing)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NodeState {
    /// It appeared while muster watched, and the planner has not heard of it.
    New,
    /// It was in the first listing, and is not offered until its pods are known.
    Recovering,
    Healthy,
    /// Cordoned: it takes only pods that tolerate that.
    Draining,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum NodeStep {
    Enable,
    Cordon,
}

impl Machine for NodeState {
    type Step = NodeStep;

    fn after(self, step: NodeStep) -> Option<Self> {
        use {NodeState::*, NodeStep::*};
        match (self, step) {
            (New | Recovering | Draining, Enable) => Some(Healthy),
            (New | Recovering | Healthy, Cordon) => Some(Draining),
            _ => None,
        }
    }
}
