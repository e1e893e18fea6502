//! The series of one scrape, as they are collected.

use std::collections::HashMap;

use prometheus::proto::MetricFamily;
use prometheus::{CounterVec, GaugeVec, Opts, Registry};

const VALID: &str = "a metric's name and labels are valid constants";

/// Names are given without `muster_`. Values with the same name and labels add up.
#[derive(Default)]
pub(super) struct Sheet {
    registry: Registry,
    gauges: HashMap<&'static str, GaugeVec>,
    counters: HashMap<&'static str, CounterVec>,
    names: Vec<&'static str>,
    values: Vec<String>,
}

impl Sheet {
    /// Sets the labels of the series that follow.
    pub(super) fn label(&mut self, labels: &[(&'static str, &str)]) {
        (self.names, self.values) = labels
            .iter()
            .map(|(name, value)| (*name, (*value).to_owned()))
            .unzip();
    }

    pub(super) fn gauge(&mut self, name: &'static str, help: &str, value: f64) {
        let family = self.gauges.entry(name).or_insert_with(|| {
            let family = GaugeVec::new(options(name, help), &self.names).expect(VALID);
            self.registry
                .register(Box::new(family.clone()))
                .expect(VALID);
            family
        });
        family.with_label_values(&self.values).add(value);
    }

    pub(super) fn counter(&mut self, name: &'static str, help: &str, value: f64) {
        let family = self.counters.entry(name).or_insert_with(|| {
            let family = CounterVec::new(options(name, help), &self.names).expect(VALID);
            self.registry
                .register(Box::new(family.clone()))
                .expect(VALID);
            family
        });
        family.with_label_values(&self.values).inc_by(value);
    }

    pub(super) fn finish(self) -> Vec<MetricFamily> {
        self.registry.gather()
    }
}

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("muster")
}
