//! Runs the planner on a thread of its own, feeding it the log and submitting its plans.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use muster_scheduler::Planner;
use muster_state::Command;

use super::inquiries::Question;
use super::{Tools, aside};
use crate::publisher::Batch;
use crate::store::Store;

const MAX_SLEEP: Duration = Duration::from_secs(5);

enum Message {
    Applied(Arc<Batch>),
    Question(Question),
    Stop,
}

struct StopOnDrop(Sender<Message>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        // The thread may have ended already.
        let _ = self.0.send(Message::Stop);
    }
}

pub(super) async fn run(
    Tools {
        store,
        planning,
        inquiries,
        ..
    }: Tools,
    term: u64,
) {
    let (sender, messages) = mpsc::channel();
    let _stop = StopOnDrop(sender.clone());
    let questions = sender.clone();
    inquiries.send_by(move |question| drop(questions.send(Message::Question(question))));
    let state = store.follow(move |batch| sender.send(Message::Applied(batch.clone())).is_ok());
    aside(move || {
        let planner = Planner::new(state, term, rand::random());
        planning.cancel();
        plan(planner, &store, &messages)
    })
    .await;
}

fn plan(mut planner: Planner, store: &Store, messages: &Receiver<Message>) {
    let mut questions: Vec<Question> = Vec::new();
    loop {
        let plan = planner.next_plan(store.now());
        let was_asked = !questions.is_empty();
        // Only now, so that a job that has just been submitted has had its turn.
        questions
            .drain(..)
            .for_each(|question| question(&mut planner));
        let sleep = match plan {
            Some(plan) => {
                store.submit(Command::Plan(plan));
                Duration::ZERO
            }
            // An answer brings reservations up to date, which may free room.
            None if was_asked => Duration::ZERO,
            None => planner.next_deadline().map_or(MAX_SLEEP, |deadline| {
                (deadline - store.now()).to_duration().min(MAX_SLEEP)
            }),
        };
        let first = match messages.recv_timeout(sleep) {
            Ok(message) => Some(message),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        for message in first.into_iter().chain(messages.try_iter()) {
            let batch = match message {
                Message::Applied(batch) => batch,
                Message::Question(question) => {
                    questions.push(question);
                    continue;
                }
                Message::Stop => return,
            };
            for entry in &batch.entries {
                let plan = entry
                    .plan
                    .as_deref()
                    .map(|plan| (plan, entry.result.as_ref().err()));
                planner.observe(&batch.state, &entry.changes, plan);
            }
        }
    }
}
