//! Who gets a connection when: bindings first, then conditions, then events.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::LocalBoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use muster_backend::BinderHandle;
use tokio::time::sleep;

use crate::api::Api;
use crate::cluster::{Cluster, Errand, Order};
use crate::events::Event;
use crate::facts::ObjectId;
use crate::settings::Settings;
use crate::writes::Outcome;

/// How many may be in flight, beside bindings and without any. An autoscaler waits for conditions.
const REPORTS: (usize, usize) = (1, 8);
const EVENTS: (usize, usize) = (0, 16);
/// How long a confirmation of leadership is good for.
const PERMIT_LIFETIME: Duration = Duration::from_secs(2);
const EVENT_RETRY: Duration = Duration::from_secs(1);
const MAX_EVENT_ATTEMPTS: u32 = 300;

#[derive(Clone, Copy)]
pub(crate) enum Lane {
    Errand,
    Report,
    Event,
    /// Mostly waits, so it has no limit.
    Volumes,
    Confirmation,
}

pub(crate) struct Landing(Lane, Cargo);

enum Cargo {
    Nothing,
    Outcome(Errand, Arc<ObjectId>, Outcome),
    Permit(Permit),
}

/// The first errands in line were decided before this server last proved that it leads.
struct Permit {
    errands: usize,
    until: Instant,
}

pub(crate) struct Writer {
    api: Api,
    leader: Arc<dyn BinderHandle>,
    settings: Arc<Settings>,
    flights: FuturesUnordered<LocalBoxFuture<'static, Landing>>,
    /// By lane.
    in_flight: [usize; 5],
    permit: Permit,
}

impl Writer {
    pub(crate) fn new(api: Api, leader: Arc<dyn BinderHandle>, settings: Arc<Settings>) -> Self {
        Self {
            api,
            leader,
            settings,
            flights: FuturesUnordered::new(),
            in_flight: [0; 5],
            permit: Permit {
                errands: 0,
                until: Instant::now(),
            },
        }
    }

    /// Starts as many writes as there is room for.
    pub(crate) fn dispatch(&mut self, cluster: &mut Cluster) {
        while cluster.errands_waiting() > 0
            && self.count(Lane::Errand) < self.settings.bind_concurrency
        {
            if self.permit.errands == 0 || self.permit.until < Instant::now() {
                self.confirm(cluster.errands_waiting());
                break;
            }
            self.permit.errands -= 1;
            match cluster.take_errand() {
                Some(order) if order.wanted.is_some() => self.start(Lane::Volumes, order),
                Some(order) => self.start(Lane::Errand, order),
                None => {}
            }
        }
        let is_busy = cluster.errands_waiting() + self.count(Lane::Errand) > 0;
        while self.count(Lane::Report) < if is_busy { REPORTS.0 } else { REPORTS.1 }
            && let Some(order) = cluster.take_report()
        {
            self.start(Lane::Report, order);
        }
        let gives_way = is_busy && !cluster.events.is_overdue();
        while self.count(Lane::Event) < if gives_way { EVENTS.0 } else { EVENTS.1 }
            && let Some(event) = cluster.events.pop()
        {
            self.announce(event);
        }
    }

    pub(crate) async fn next(&mut self) -> Landing {
        match self.flights.next().await {
            Some(landing) => landing,
            None => std::future::pending().await,
        }
    }

    pub(crate) fn land(&mut self, Landing(lane, cargo): Landing, cluster: &mut Cluster) {
        self.in_flight[lane as usize] -= 1;
        match cargo {
            Cargo::Nothing => {}
            Cargo::Outcome(errand, pod, outcome) => cluster.conclude(errand, &pod, outcome),
            Cargo::Permit(permit) => self.permit = permit,
        }
    }

    pub(crate) fn requests_in_flight(&self) -> usize {
        self.count(Lane::Errand) + self.count(Lane::Report) + self.count(Lane::Event)
    }

    fn count(&self, lane: Lane) -> usize {
        self.in_flight[lane as usize]
    }

    fn launch(&mut self, lane: Lane, flight: impl Future<Output = Cargo> + 'static) {
        self.in_flight[lane as usize] += 1;
        (self.flights).push(flight.map(move |cargo| Landing(lane, cargo)).boxed_local());
    }

    fn confirm(&mut self, errands: usize) {
        if self.count(Lane::Confirmation) > 0 {
            return;
        }
        let leader = self.leader.clone();
        self.launch(Lane::Confirmation, async move {
            // From the asking, since this process may be frozen before it reads the answer.
            let until = Instant::now() + PERMIT_LIFETIME;
            if leader.confirm_leadership().await {
                return Cargo::Permit(Permit { errands, until });
            }
            sleep(PERMIT_LIFETIME).await;
            Cargo::Nothing
        });
    }

    fn start(&mut self, lane: Lane, order: Order) {
        let (api, leader) = (self.api.clone(), self.leader.clone());
        self.launch(lane, async move {
            let (name, began) = (order.write.name(), Instant::now());
            let writing = order.write.carry_out(&api, &order.pod);
            let outcome = match &order.wanted {
                None => Some(writing.await),
                Some(wanted) => Box::pin(wanted.run_until_cancelled(writing)).await,
            };
            let Some(outcome) = outcome else {
                return Cargo::Nothing;
            };
            let has_failed = matches!(outcome, Outcome::Failed(_) | Outcome::Unsure(_));
            leader.record_call(name, !has_failed, began.elapsed());
            Cargo::Outcome(order.errand, order.pod, outcome)
        });
    }

    /// An event that fails keeps its connection, so during an outage the others wait behind it.
    fn announce(&mut self, event: Event) {
        let (api, leader, settings) =
            (self.api.clone(), self.leader.clone(), self.settings.clone());
        self.launch(Lane::Event, async move {
            for _ in 0..MAX_EVENT_ATTEMPTS {
                let began = Instant::now();
                let written = event.write(&api, &settings.scheduler_name).await;
                leader.record_call("event", written.is_ok(), began.elapsed());
                match written {
                    Ok(()) => break,
                    Err(error) if error.is_passing() => sleep(EVENT_RETRY).await,
                    Err(error) => {
                        tracing::debug!(?event, "dropping an event: {error}");
                        break;
                    }
                }
            }
            Cargo::Nothing
        });
    }
}
