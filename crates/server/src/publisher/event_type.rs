//! What the event stream calls each command.

use muster_state::{Command, DispatchCommand};

/// Nomad names an event after the command that caused it, whatever object it is about.
pub(crate) fn event_type(command: &Command) -> &'static str {
    match command {
        Command::RegisterJob(_)
        | Command::RegisterJobs(_)
        | Command::ScaleJob(_)
        | Command::RevertJob { .. }
        | Command::MarkStable { .. }
        | Command::TagVersion { .. }
        | Command::UntagVersion { .. }
        | Command::SkipLaunch { .. } => "JobRegistered",
        Command::StopJob { .. } | Command::Collect(_) => "JobDeregistered",
        Command::EvaluateJob { .. } | Command::EvaluateNode(_) => "EvaluationUpdated",
        Command::RegisterNode { .. } | Command::NodesSilent(_) | Command::GiveUpOnNodes(_) => {
            "NodeRegistration"
        }
        Command::SetEligibility { .. }
        | Command::DisableDevice { .. }
        | Command::EndQuarantine { .. }
        | Command::PutMaintenance(_)
        | Command::EndMaintenance(_) => "NodeEligibility",
        Command::Dispatch(command) => match **command {
            DispatchCommand::Announce { .. } => "NodeRegistration",
            DispatchCommand::Exclude { .. } => "NodeEligibility",
            DispatchCommand::Open(_) | DispatchCommand::Update(_) => "AllocationUpdated",
        },
        Command::SetDrain(_) | Command::CompleteDrains(_) => "NodeDrain",
        Command::PurgeNode(_) => "NodeDeregistration",
        Command::ReportAllocations(_) | Command::Recover(_) | Command::ReleaseDisk(_) => {
            "AllocationUpdated"
        }
        Command::StopAllocation { .. }
        | Command::CancelElements { .. }
        | Command::MigrateAllocations(_)
        | Command::ReleaseOrphans(_) => "AllocationUpdateDesiredStatus",
        Command::PromoteDeployment { .. } => "DeploymentPromotion",
        Command::PauseDeployment { .. } | Command::FailDeployment { .. } => {
            "DeploymentStatusUpdate"
        }
        Command::SetHealth { .. } => "DeploymentAllocHealth",
        Command::PutPool(_) => "NodePoolUpserted",
        Command::DeletePool(_) => "NodePoolDeleted",
        Command::Plan(_) => "PlanResult",
        Command::MoveJob { .. } | Command::SetPriority { .. } => "JobRegistered",
        Command::TimeOut(_) => "AllocationUpdateDesiredStatus",
        Command::Access(_)
        | Command::WriteVariable { .. }
        | Command::LockVariable { .. }
        | Command::Volume(_)
        | Command::OfferVariablesKey(_)
        | Command::AddSigningKey(_)
        | Command::RemoveSigningKey(_)
        | Command::Trust(_)
        | Command::SetAutopilotConfig { .. }
        | Command::SettleServers(_)
        | Command::SetQueues(_)
        | Command::BeginTerm(_)
        | Command::EndRecovery
        | Command::AdmitNodes(_)
        | Command::SetClock(_)
        | Command::AdoptRevision(_)
        | Command::DropDrainedQueues
        | Command::RecordSlack(_)
        | Command::RecordRuns(_)
        | Command::RecordCheckpoint { .. }
        | Command::PutNamespace(_)
        | Command::DeleteNamespace(_)
        | Command::SetSchedulerConfig { .. } => "",
    }
}
