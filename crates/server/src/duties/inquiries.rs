//! Questions for the planner, which it answers between two plans.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster_scheduler::Planner;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

use crate::locking::Lock;

/// More than this many at a time are turned away. Only one is with the planner, so that they cannot
/// keep it from planning.
const MAX_WAITING: usize = 256;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) type Question = Box<dyn FnOnce(&mut Planner) + Send>;
pub(crate) type PlannerSender = Arc<dyn Fn(Question) + Send + Sync>;

pub(crate) enum Unanswered {
    NoPlanner,
    /// Or the planner did not get to this one in time.
    TooMany,
}

pub(crate) struct Inquiries {
    /// That of the last planner that there was.
    sender: Mutex<Option<PlannerSender>>,
    places: Semaphore,
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Default for Inquiries {
    fn default() -> Self {
        Self {
            sender: Mutex::default(),
            places: Semaphore::new(MAX_WAITING),
            turn: Arc::default(),
        }
    }
}

impl Inquiries {
    /// A question that the sender cannot deliver is to be dropped.
    pub(super) fn send_by(&self, sender: impl Fn(Question) + Send + Sync + 'static) {
        *self.sender.locked() = Some(Arc::new(sender));
    }

    /// A way to the present planner, and to no later one, that waits for no turn.
    pub(crate) fn planner_sender(&self) -> PlannerSender {
        (self.sender.locked().clone()).unwrap_or_else(|| Arc::new(drop))
    }

    /// The planner has by then seen every write that was answered before this call.
    pub(crate) async fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Planner) -> T + Send + 'static,
    ) -> Result<T, Unanswered> {
        let _place = self.places.try_acquire().map_err(|_| Unanswered::TooMany)?;
        let answered = timeout(ANSWER_TIMEOUT, self.ask_in_turn(question)).await;
        answered.map_err(|_| Unanswered::TooMany)?
    }

    async fn ask_in_turn<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Planner) -> T + Send + 'static,
    ) -> Result<T, Unanswered> {
        let (turn, (reply, answer)) = (self.turn.clone().lock_owned().await, oneshot::channel());
        // The turn goes with the question, which stays with the planner even if its asker hangs up.
        let question: Question = Box::new(move |planner| {
            drop(reply.send(question(planner)));
            drop(turn);
        });
        match &*self.sender.locked() {
            Some(sender) => sender(question),
            None => return Err(Unanswered::NoPlanner),
        }
        answer.await.map_err(|_| Unanswered::NoPlanner)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn an_abandoned_question_keeps_its_turn() {
        let (inquiries, (sender, delivered)) = (Inquiries::default(), std::sync::mpsc::channel());
        inquiries.send_by(move |question| sender.send(question).unwrap());
        for _ in 0..2 {
            for _ in 0..3 {
                assert!(inquiries.ask(|_| ()).now_or_never().is_none());
            }
            assert_eq!(delivered.try_iter().count(), 1);
        }
    }
}
