//! Has a task's driver fetch what it needs, such as an image, before each run.

use std::collections::BTreeSet;
use std::future::ready;

use futures::FutureExt;
use muster_model::job::{Task, Template};

use super::{Hook, HookFuture, Readiness};
use crate::process::Failure;
use crate::runner::background::{Background, Wakeup};
use crate::runner::events;
use crate::runner::state::AllocState;

enum Message {
    Progress(String),
    Done(Result<(), Failure>),
}

pub(super) struct Image {
    /// By task.
    fetches: Background<String, Message>,
    /// The tasks for whose next run the driver has what it needs.
    fetched: BTreeSet<String>,
}

impl Image {
    pub(super) fn new(wakeup: &Wakeup) -> Self {
        Self {
            fetches: Background::new(wakeup),
            fetched: BTreeSet::new(),
        }
    }

    fn fetch(&mut self, state: &AllocState, task: &Task) {
        let (agent, inputs, task) = (state.agent.clone(), state.launch_inputs(task), task.clone());
        self.fetches.start(task.name.clone(), |outbox| async move {
            // This is the last wait before a start, and strays may take their whole kill timeout to end.
            agent.stop_strays().await;
            let progress = |text| outbox.try_send(Message::Progress(text));
            let fetch = async {
                inputs
                    .driver(&task)?
                    .fetch(&inputs.launch(&task), &progress)
                    .await
            };
            outbox.send(Message::Done(fetch.await)).await;
        });
    }
}

impl Hook for Image {
    fn poll(&mut self, state: &mut AllocState) {
        let allocation = state.allocation();
        while let Some((name, message)) = self.fetches.take_message() {
            if matches!(message, Message::Done(_)) {
                self.fetches.cancel(&name);
            }
            let task = allocation.group().task(&name);
            let Some(task) = task.filter(|_| !state.record(&name).is_dead()) else {
                continue;
            };
            match message {
                Message::Progress(text) => state.task(&name).log(events::driver(&text)),
                Message::Done(Ok(())) => drop(self.fetched.insert(name)),
                Message::Done(Err(failure)) => state.task(&name).not_started(&failure, task),
            }
        }
    }

    fn prepare<'a>(
        &'a mut self,
        state: &'a mut AllocState,
        task: &'a Task,
    ) -> HookFuture<'a, Readiness> {
        async move {
            if self.fetched.contains(&task.name) {
                return Ok(Readiness::Ready);
            }
            if !self.fetches.contains(&task.name) {
                self.fetch(state, task);
            }
            Ok(Readiness::Waiting)
        }
        .boxed()
    }

    /// The image is fetched after the templates are rendered. A template that reads services may wait for
    /// the gang's other members, so the gang cannot wait for such a task's image.
    fn is_prepared(&self, _: &AllocState, task: &Task) -> bool {
        let may_read_services = |template: &Template| {
            !template.source().is_empty()
                || ["service", "Service"]
                    .iter()
                    .any(|word| template.data().contains(word))
        };
        self.fetched.contains(&task.name) || task.templates.iter().any(may_read_services)
    }

    fn start<'a>(&'a mut self, _: &'a mut AllocState, task: &'a Task) -> HookFuture<'a, ()> {
        self.fetched.remove(&task.name);
        ready(Ok(())).boxed()
    }

    fn task_dead(&mut self, _: &mut AllocState, task: &Task) {
        self.fetches.cancel(&task.name);
        self.fetched.remove(&task.name);
    }
}
