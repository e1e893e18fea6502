//! One application's placeholders: creating them, deleting them, and giving the gang up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use muster_model::external::AppId;
use muster_model::time::Timestamp;
use serde_json::Value;

use super::agenda::Timer;
use super::app::App;
use super::cache::Cache;
use super::effects::Effects;
use super::task::{Task, Tasks};
use super::write_queue::Purpose;
use crate::facts::{ObjectId, Phase};
use crate::metadata::{GangPlan, Style};
use crate::placeholder;
use crate::settings::Settings;
use crate::states::{AppState, AppStep};
use crate::writes::Explanation;

/// Between rounds of creating placeholders, in case something keeps removing them.
const CREATION_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct GangController<'a> {
    app: &'a mut App,
    tasks: &'a mut Tasks,
    effects: &'a mut Effects,
}

impl<'a> GangController<'a> {
    /// `None` if the application has ended.
    pub(super) fn of(id: AppId, cache: &'a mut Cache, effects: &'a mut Effects) -> Option<Self> {
        Some(Self {
            app: cache.apps.get_mut(id)?,
            tasks: &mut cache.tasks,
            effects,
        })
    }

    /// Says whether the placeholders have all gone.
    pub(super) fn release_all(&mut self) -> bool {
        if let Some(gang) = &mut self.app.gang {
            gang.expected.clear();
        }
        self.release(|_| true);
        self.app.placeholders.is_empty()
    }

    fn release(&mut self, is_surplus: impl Fn(&Task) -> bool) -> usize {
        (self.app).release_placeholders(self.tasks, self.effects, is_surplus)
    }

    /// For a new application, which an earlier leader may have known.
    pub(super) fn decide_on_reserving(&mut self, is_recovered: bool) {
        let (app, tasks, agenda) = (&mut *self.app, &*self.tasks, &mut self.effects.agenda);
        let Some(timeout) = app.gang.as_ref().map(|gang| gang.plan.timeout) else {
            return;
        };
        let was_abandoned = (app.members.iter()).any(|id| tasks[*id].facts.gang_was_abandoned);
        let own =
            (app.live_placeholders(tasks)).filter(|task| task.owner() == Some(&app.originator.uid));
        let own = own.filter_map(|task| task.facts.placeholder.as_ref());
        let own: Vec<_> = own.map(|facts| facts.bound_at).collect();
        let has_finished = !is_recovered && tasks.finished.any_in(&app.intent.app);
        let is_wanted = !(app.has_run || was_abandoned || (has_finished && own.is_empty()));
        let now = Timestamp::from(agenda.clock.wall());
        let left =
            |since| timeout.saturating_sub((now - agenda.clock.to_local(since)).to_duration());
        let left = match was_abandoned {
            true => Some(Duration::ZERO),
            false => own.into_iter().flatten().min().map(left),
        };
        if let Some(gang) = &mut app.gang {
            gang.is_wanted = is_wanted;
            gang.deadline = left.map(|left| agenda.set_timer(left, Timer::App(app.id)));
        }
    }

    /// For an application that has members.
    pub(super) fn reconcile(&mut self) {
        let Some(plan) = self.app.gang.as_ref().map(|gang| gang.plan.clone()) else {
            self.release_all();
            return;
        };
        self.replace_owner();
        let owner = self.app.originator.clone();
        self.release(|task| {
            task.facts.phase != Phase::Live
                || task.owner().is_some_and(|uid| *uid != *owner.uid)
                || task.group().is_none_or(|name| plan.group(name).is_none())
        });
        let has_begun =
            (self.app.live_placeholders(self.tasks)).any(|task| task.facts.node.is_some());
        let (Some(gang), agenda) = (&mut self.app.gang, &mut self.effects.agenda) else {
            return;
        };
        if has_begun && gang.deadline.is_none() {
            gang.deadline = Some(agenda.set_timer(plan.timeout, Timer::App(self.app.id)));
        }
        let is_late = gang
            .deadline
            .is_some_and(|deadline| deadline <= agenda.clock.now());
        let (state, is_marked) = (self.app.state, gang.unmarked == 0);
        let is_cleared = state == AppState::Resuming && is_marked && self.release_all();
        match state {
            AppState::Reserving => self.reserve(&plan, is_late),
            AppState::Resuming if is_cleared => {
                self.app.step(AppStep::Run, " without a gang", self.effects);
            }
            AppState::Running => {
                let count = self.release(|task| is_late || task.facts.node.is_none());
                if count > 0 {
                    let message = format!("{count} unused placeholders are being deleted");
                    self.effects
                        .events
                        .normal(&owner, "GangScheduling", message);
                }
            }
            _ => {}
        }
    }

    /// The placeholders go with their owner. The members that remain then reserve anew.
    fn replace_owner(&mut self) {
        let app = &mut *self.app;
        if let Some(gang) = app.gang.as_mut().filter(|gang| gang.is_wanted)
            && let Some(oldest) = app.members.first()
            && self.tasks.id_of(&app.originator.uid).is_none()
        {
            app.originator = self.tasks[*oldest].facts.pod.clone();
            gang.expected.clear();
            gang.deadline = None;
            // They may all be being deleted.
            self.pause_creation();
        }
    }

    fn pause_creation(&mut self) {
        if let Some(gang) = &mut self.app.gang {
            let until = (self.effects.agenda).set_timer(CREATION_PAUSE, Timer::App(self.app.id));
            gang.creates_from = Some(until);
        }
    }

    fn reserve(&mut self, plan: &GangPlan, is_late: bool) {
        let mut missing: BTreeMap<_, _> = (plan
            .groups
            .iter()
            .map(|group| (&*group.name, group.members)))
        .collect();
        let wanted: u32 = missing.values().sum();
        let (mut bound, mut surplus, mut seen) = (0, Vec::new(), Vec::new());
        for task in self.app.live_placeholders(self.tasks) {
            seen.push(task.facts.pod.name.clone());
            match task.group().and_then(|name| missing.get_mut(&**name)) {
                Some(count @ 1..) => {
                    *count -= 1;
                    bound += u32::from(task.facts.node.is_some());
                }
                _ => surplus.push(task.id),
            }
        }
        self.tasks.delete_pods(surplus, self.effects);
        let Some(gang) = &mut self.app.gang else {
            return;
        };
        if bound == wanted {
            gang.is_wanted = false;
            (self.app).step(AppStep::Run, ": every placeholder is bound", self.effects);
            return;
        }
        if is_late {
            let seconds = plan.timeout.as_secs();
            let why = format!("only {bound} of {wanted} placeholders were bound after {seconds} s");
            let why = Explanation::new("ResourceReservationTimeout", why.into());
            return self.give_up(plan.style, &why);
        }
        for name in seen {
            gang.expected.remove(&name);
        }
        for group in gang.expected.values() {
            if let Some(count) = missing.get_mut(&**group) {
                *count = count.saturating_sub(1);
            }
        }
        missing.retain(|_, count| *count > 0);
        let Effects {
            events,
            writes,
            agenda,
            ..
        } = self.effects;
        if missing.is_empty() || gang.creates_from > Some(agenda.clock.now()) {
            return;
        }
        for (group, count) in missing {
            let message = format!("Creating {count} placeholders for task group {group}");
            events.normal(&self.app.originator, "GangScheduling", message);
            for _ in 0..count {
                let name = Arc::<str>::from(placeholder::name(&self.app.intent.app, group));
                gang.expected.insert(name.clone(), group.into());
                writes.push(Purpose::Create(self.app.id, name));
            }
        }
        self.pause_creation();
    }

    /// A placeholder's owner and manifest, unless it is no longer wanted.
    pub(super) fn manifest(
        &self,
        name: &str,
        settings: &Settings,
    ) -> Option<(Arc<ObjectId>, Value)> {
        let app = &*self.app;
        let gang = app
            .gang
            .as_ref()
            .filter(|_| app.state == AppState::Reserving)?;
        let group = gang.plan.group(gang.expected.get(name)?)?;
        let owner = (&*app.originator, &*app.intent);
        let manifest = placeholder::manifest(name, (&gang.plan, group), owner, settings);
        Some((app.originator.clone(), manifest))
    }

    /// The API server will not have a placeholder.
    pub(super) fn note_refusal(&mut self, name: &str, why: &str) {
        if (self.app.gang.as_ref()).is_some_and(|gang| gang.expected.contains_key(name)) {
            let why = format!("a placeholder could not be created: {why}");
            self.give_up(
                Style::Soft,
                &Explanation::new("PlaceholderRefused", why.into()),
            );
        }
    }

    fn give_up(&mut self, style: Style, why: &Explanation) {
        let step = match style {
            Style::Soft => AppStep::Resume,
            Style::Hard => AppStep::Fail,
        };
        let app = &mut *self.app;
        if !app.step(step, &format!(": {}", why.message), self.effects) {
            return;
        }
        if let Some(gang) = &mut app.gang {
            gang.expected.clear();
            (gang.is_wanted, gang.unmarked) = (false, app.members.len());
        }
        for &id in &app.members {
            if style == Style::Soft {
                (self.effects.writes).push(Purpose::AbandonGang(app.id, id, why.clone()));
            } else if let Some(member) = self.tasks.get_mut(id) {
                member.fail("GangScheduling", why, self.effects);
            }
        }
    }

    /// One more member has been marked with the gang's end, or needs no mark.
    pub(super) fn note_marked(&mut self) {
        if let Some(gang) = &mut self.app.gang {
            gang.unmarked = gang.unmarked.saturating_sub(1);
            self.effects.agenda.apps.insert(self.app.id);
        }
    }
}
