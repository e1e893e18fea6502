//! Giving applications their queues.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use muster_model::guest::{self, AppId, Decision};
use muster_model::queue::{Membership, Ordering, QueuePath};

use super::{App, Desk};
use crate::queues::Amounts;

/// The tag by which placement rules read [`guest::App::parent_queue`].
const PARENT_TAG: &str = "namespace.parentqueue";

impl Desk<'_> {
    pub(super) fn put_app(&mut self, id: AppId, told: guest::App) {
        if let Some(app) = self.pool.apps.get_mut(&id) {
            let has_new_terms = app.told.leaf != told.leaf;
            let reserves_otherwise = app.told.reserves != told.reserves;
            app.told = told;
            if reserves_otherwise {
                self.wake_app(id);
            }
            if has_new_terms {
                self.shape_leaf(id);
            }
            return;
        }
        let app = App {
            key: self.pool.key(format_args!("{}", id.0), &told.name),
            membership: Arc::default(),
            rejection: None,
            arrival: self.state.index(),
            tasks: BTreeSet::new(),
            lines: BTreeSet::new(),
            minimums: HashMap::default(),
            running: 0,
            ranked_at: 0,
            used: Amounts::default(),
            told,
        };
        self.pool.apps.insert(id, app);
        let decision = self.enrol(id);
        self.pool.answers.decisions.extend(decision);
    }

    pub(super) fn remove_app(&mut self, id: AppId) {
        let tasks = self.pool.apps.get(&id).map(|app| app.tasks.clone());
        (tasks.into_iter().flatten()).for_each(|task| self.remove_task(task));
        self.pool.apps.remove(&id);
    }

    pub(super) fn put_gang(&mut self, id: AppId, name: Arc<str>, minimum: Option<u32>) {
        let Some(app) = self.pool.apps.get_mut(&id) else {
            return;
        };
        let lines = app.lines.iter();
        let of_gang = lines.filter(|it| self.pool.lines[*it].gang.as_ref() == Some(&name));
        self.pool.changed.extend(of_gang.cloned());
        match minimum {
            Some(minimum) => app.minimums.insert(name, minimum),
            None => app.minimums.remove(&name),
        };
    }

    /// The queues have been built anew. An application whose leaf has gone is placed again.
    pub(super) fn enrol_again(&mut self) {
        let apps = self.pool.apps.iter();
        let accepted = apps.filter(|(_, app)| app.rejection.is_none());
        let mut accepted: Vec<_> =
            (accepted.map(|(id, app)| (*id, app.membership.clone()))).collect();
        accepted.sort_unstable_by_key(|(id, _)| *id);
        for (id, before) in accepted {
            let leaf = self.ledger.queues.leaf_of(&self.pool.name, &before);
            if self.ledger.queues[leaf].path != QueuePath::recovery() {
                self.shape_leaf(id);
                continue;
            }
            let decision = self.enrol(id);
            let app = &self.pool.apps[&id];
            if app.membership != before || app.rejection.is_some() {
                self.pool.answers.decisions.extend(decision);
                for task in app.tasks.clone() {
                    self.pool.leave_line(task);
                    self.put_task(task, self.pool.tasks[&task].told.clone());
                }
            }
        }
    }

    fn enrol(&mut self, id: AppId) -> Option<Decision> {
        let told = &self.pool.apps.get(&id)?.told;
        let mut job = self.pool.job(&told.namespace, &told.name);
        job.queue = told.queue.clone();
        if let Some(parent) = &told.parent_queue {
            job.meta.insert(PARENT_TAG.to_owned(), parent.clone());
        }
        let config = self.ledger.queues.config.clone();
        let partition = &config.partitions[config.partition_of(&self.pool.name)];
        let homeless = Membership {
            queue: QueuePath::recovery(),
            created: false,
            submitter: told.submitter.clone(),
        };
        let placed = partition.place(&job, &told.submitter);
        let app = self.pool.apps.get_mut(&id)?;
        let is_running = app.told.is_running || app.running > 0;
        app.membership = Arc::new(placed.as_ref().unwrap_or(&homeless).clone());
        self.shape_leaf(id);
        let rejection = match placed {
            _ if is_running => None,
            Ok(_) => self.objection_to_reserves(id),
            Err(why) => Some(format!("it has no queue: {why}")),
        };
        let app = self.pool.apps.get_mut(&id)?;
        app.rejection = rejection.clone();
        Some(match rejection {
            Some(why) => Decision::Rejected { app: id, why },
            None => Decision::Accepted {
                app: id,
                queue: app.membership.queue.clone(),
            },
        })
    }

    fn shape_leaf(&mut self, id: AppId) {
        let (app, queues) = (&self.pool.apps[&id], &mut self.ledger.queues);
        let leaf = queues.leaf_of(&self.pool.name, &app.membership);
        if app.membership.created && queues.shape_leaf(leaf, &app.told.leaf) {
            self.chores.start_over();
            self.order.widen(|offer| offer.claims = true);
            self.pool.is_stirred = true;
        }
    }

    fn objection_to_reserves(&mut self, id: AppId) -> Option<String> {
        let (app, queues) = (&self.pool.apps[&id], &mut self.ledger.queues);
        let total = Amounts::of_guest(&app.told.reserves, &queues.names);
        total.positive().next()?;
        let leaf = queues.leaf_of(&self.pool.name, &app.membership);
        if queues[leaf].properties.ordering == Some(Ordering::Fair) {
            let path = &queues[leaf].path;
            return Some(format!(
                "placeholders need a queue whose application.sort.policy is fifo, and that of {path} is fair"
            ));
        }
        queues.lineage(leaf).find_map(|id| {
            let (measure, max) = queues[id].max.set().find(|(it, max)| total[*it] > *max)?;
            let [asked, max] = [total[measure], max].map(|it| queues.names.show(measure, it));
            let path = &queues[id].path;
            Some(format!(
                "its gang asks for {asked}, and {path} has a max of {max}"
            ))
        })
    }
}
