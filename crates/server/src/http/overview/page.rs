//! Numbered pages of a search, with how many rows there are in each state.

use std::collections::BTreeMap;

use muster_model::queue::QueuePath;
use serde::Serialize;

use crate::http::call::Call;
use crate::http::queues::queue_named;
use crate::http::{Error, Result};

const DEFAULT_ROWS: usize = 50;
const MAX_ROWS: usize = 1000;

pub(super) struct Search {
    /// In lower case.
    text: String,
    queue: Option<QueuePath>,
    state: Option<String>,
    /// From 1.
    page: usize,
    per_page: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(super) struct Page<T> {
    /// The last one, if a later one was asked for.
    page: usize,
    total: usize,
    /// Whichever state was asked for.
    states: BTreeMap<&'static str, usize>,
    rows: Vec<T>,
}

impl Search {
    pub(super) fn of(call: &Call) -> Result<Self> {
        let per_page = call.parsed("per_page")?.unwrap_or(DEFAULT_ROWS);
        if !(1..=MAX_ROWS).contains(&per_page) {
            let message = format!("per_page must be from 1 to {MAX_ROWS}");
            return Err(Error::bad_request(message));
        }
        let queue = call.text("queue").map(queue_named).transpose()?;
        Ok(Self {
            text: call.text("search").unwrap_or_default().to_lowercase(),
            queue,
            state: call.text("state").map(str::to_owned),
            page: call.parsed("page")?.unwrap_or(1),
            per_page,
        })
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    pub(super) fn finds(&self, name: &str) -> bool {
        self.text.is_empty() || name.to_lowercase().contains(&self.text)
    }

    pub(super) fn covers(&self, queue: &QueuePath) -> bool {
        (self.queue.as_ref()).is_none_or(|top| queue.is_within(top.as_str()))
    }

    /// Each candidate comes with its state and its place in the order. Only the page is sorted.
    pub(super) fn page<K: Ord, T, V>(
        &self,
        candidates: impl Iterator<Item = (&'static str, K, T)>,
        view: impl Fn(&'static str, T) -> V,
    ) -> Page<V> {
        let mut states = BTreeMap::new();
        let mut rows: Vec<_> = candidates
            .inspect(|(state, ..)| *states.entry(*state).or_default() += 1)
            .filter(|(state, ..)| self.state.as_ref().is_none_or(|it| it == state))
            .collect();
        let total = rows.len();
        let page = self.page.min(total.div_ceil(self.per_page)).max(1);
        let order = |a: &(_, K, T), b: &(_, K, T)| a.1.cmp(&b.1);
        let (first, end) = ((page - 1) * self.per_page, page * self.per_page);
        if end < total {
            rows.select_nth_unstable_by(end, order);
            rows.truncate(end);
        }
        if first > 0 {
            rows.select_nth_unstable_by(first, order);
            rows.drain(..first);
        }
        rows.sort_unstable_by(order);
        let rows = rows.into_iter().map(|(state, _, row)| view(state, row));
        Page {
            page,
            total,
            states,
            rows: rows.collect(),
        }
    }
}
