//! What alike tasks share: a shape to search by, and a template to be charged by. Both point at a
//! job that exists only here.

use std::sync::Arc;

use muster_model::allocation::Template;
use muster_model::guest::{self, AppId, Guest, Status};
use muster_model::id::{EvalId, JobKey};
use muster_model::job::{Job, JobType, TaskGroup};
use muster_model::queue::{Membership, QueuePath, Quota};
use muster_model::resources::{Resource, Resources};
use muster_model::rules::Shared;

use super::Pool;
use super::nodes::nowhere_of;
use crate::fleet::Filter;
use crate::queues::{Amounts, Names};
use crate::shape::Shape;

/// Begins the namespace of each guest's key. No job's namespace may contain it.
const MARK: char = '#';

pub(crate) fn is_guest(key: &JobKey) -> bool {
    key.namespace().starts_with(MARK)
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Likeness {
    app: Option<(AppId, QueuePath)>,
    shape: Shared<guest::Shape>,
    priority: i32,
    gang: Option<Arc<str>>,
    pub(super) is_gated: bool,
    pub(super) is_placeholder: bool,
    pub(super) evicts: bool,
}

pub(crate) struct Kind {
    pub(super) likeness: Likeness,
    pub(super) shape: Arc<Shape>,
    pub(super) template: Arc<Template>,
    /// Without extended resources, whose measures may change.
    pub(crate) size: Amounts,
}

impl Kind {
    pub(crate) fn line(&self) -> &JobKey {
        &self.template.key
    }
}

/// Nodes count as `cpu` what queues count as `vcore`. Here both are in thousandths of a core.
pub(super) fn on_node(amounts: &Resources) -> Resources {
    let each = amounts.iter().map(|(resource, amount)| {
        let is_cpu = *resource == Resource::VCORE;
        let resource = if is_cpu { &Resource::CPU } else { resource };
        (resource.clone(), amount.max(0))
    });
    each.collect()
}

pub(super) fn template(shape: &Shape, key: JobKey, membership: Arc<Membership>) -> Arc<Template> {
    Arc::new(Template {
        key,
        job: shape.job.clone(),
        group: 0,
        membership,
        priority: None,
        roster: None,
        claimed_at: Quota::new(),
        demand: shape.demand.clone(),
        profile: shape.profile.clone(),
        oversubscribed: false,
        eval: EvalId::MIN,
        deployment: None,
        orphan: false,
        outlined_work: None,
        metrics: Arc::default(),
        guest: shape.guest.clone(),
    })
}

impl Pool {
    /// `place` tells it from the pool's other keys, and `name` is what users see of it.
    pub(super) fn key(&self, place: std::fmt::Arguments<'_>, name: &str) -> JobKey {
        JobKey::new(&format!("{MARK}{}/{place}", self.number), name)
    }

    pub(super) fn job(&self, namespace: &str, name: &str) -> Job {
        Job {
            namespace: Some(namespace.to_owned()),
            id: Some(name.to_owned()),
            pool: Some(self.name.clone()),
            groups: vec![TaskGroup {
                name: Some(name.to_owned()),
                ..TaskGroup::default()
            }],
            ..Job::default()
        }
    }

    /// A task of an unknown application is foreign.
    pub(super) fn kind_of(&mut self, task: &guest::Task) -> Arc<Kind> {
        let queue = |id| Some((id, self.apps.get(&id)?.membership.queue.clone()));
        let likeness = Likeness {
            app: task.app.and_then(queue),
            shape: task.shape.clone(),
            priority: task.priority,
            gang: task.gang.clone(),
            is_gated: matches!(task.status, Status::Gated | Status::Admitted),
            is_placeholder: task.is_placeholder,
            evicts: task.evicts,
        };
        if let Some(kind) = self.kinds.get(&likeness) {
            return kind.clone();
        }
        let serial = self.next_serial();
        let kind = Arc::new(self.new_kind(likeness.clone(), serial));
        self.kinds.insert(likeness, kind.clone());
        kind
    }

    /// For a kind that a task no longer has.
    pub(super) fn retire(&mut self, kind: Arc<Kind>) {
        if Arc::strong_count(&kind) == 2 {
            self.kinds.remove(&kind.likeness);
        }
    }

    fn new_kind(&self, likeness: Likeness, serial: u64) -> Kind {
        let app = (likeness.app.as_ref()).and_then(|(id, _)| Some((id.0, self.apps.get(id)?)));
        let (namespace, name) = app.map_or(("", ""), |(_, it)| (&it.told.namespace, &it.told.name));
        let mut job = self.job(namespace, name);
        job.priority = Some(likeness.priority);
        let key = match (app, &likeness.gang) {
            (Some((id, _)), Some(gang)) => {
                job.gang = Some(Box::default());
                self.key(format_args!("{id}/{gang}"), name)
            }
            (Some((id, _)), None) => self.key(format_args!("{id}+{serial:012}"), name),
            (None, _) => {
                // Like a system job's runs, it is not expected to make way.
                job.job_type = Some(JobType::System.to_string());
                self.key(format_args!("foreign"), name)
            }
        };
        let (job, request) = (Arc::new(job), &likeness.shape.request);
        let mut shape = match likeness.is_gated {
            false => Shape::of_guest(&job, on_node(request), &likeness.shape.profile),
            true => Shape {
                filters: vec![Filter::GuestPool(nowhere_of(&self.name))],
                ..Shape::of_guest(&job, Resources::default(), &Shared::default())
            },
        };
        shape.guest = Some(Arc::new(Guest {
            request: request.clone(),
            app: app.map(|(_, it)| it.key.clone()),
            evicts: likeness.evicts,
        }));
        let membership = app.map_or_else(Arc::default, |(_, it)| it.membership.clone());
        Kind {
            size: Amounts::of_guest(request, &Names::default()),
            template: template(&shape, key, membership),
            shape: Arc::new(shape),
            likeness,
        }
    }
}
