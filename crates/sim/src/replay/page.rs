//! A replay as one HTML page that needs nothing else.

use super::Replayed;

/// Time is cut into this many steps.
const STEPS: usize = 300;
const WIDTH: f64 = 900.0;
const HEIGHT: f64 = 170.0;

const STYLE: &str = "\
:root { color-scheme: light dark; --ink: #2b6cb0 }
body { font: 15px system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; overflow-wrap: anywhere } h2 { font-size: 1.05rem; margin: 1.6rem 0 .3rem }
dl { display: flex; flex-wrap: wrap; gap: 1rem 2.4rem } dt { opacity: .7 } dd { margin: 0; font-size: 1.4rem }
svg { width: 100% } text { fill: currentColor; font-size: 12px; opacity: .75 }
line { stroke: currentColor; opacity: .15 } path { fill: var(--ink); fill-opacity: .3; stroke: var(--ink) }";

impl Replayed<'_> {
    pub fn page(&self, name: &str) -> String {
        let name = name
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;");
        let (summary, processors) = (self.summary(), self.log.processors);
        let figures = [
            ("Jobs", summary.jobs.to_string()),
            ("Utilisation", format!("{:.1}%", summary.utilisation_pct)),
            ("Mean wait", format!("{:.1} min", summary.mean_wait_min)),
            ("Longest wait", format!("{:.1} h", summary.longest_wait_h)),
            (
                "Mean bounded slowdown",
                format!("{:.1}", summary.mean_bounded_slowdown),
            ),
        ];
        let figures =
            figures.map(|(name, value)| format!("<div><dt>{name}</dt><dd>{value}</dd></div>"));
        let runs = self.jobs().map(|(job, start)| {
            (
                start,
                start + job.run,
                100.0 * f64::from(job.size) / f64::from(processors),
            )
        });
        let waits = self.jobs().map(|(job, start)| (job.submit, start, 1.0));
        let mut longest = [0.0; STEPS];
        for (entry, start) in self.jobs() {
            let step = &mut longest[self.step_of(entry.submit)];
            *step = f64::max(*step, (start - entry.submit) as f64 / 3600.0);
        }
        let charts = [
            self.chart("Utilisation, %", &self.mean_over_time(runs)),
            self.chart("Jobs waiting", &self.mean_over_time(waits)),
            self.chart("Longest wait by time of submission, hours", &longest),
        ];
        format!(
            "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">\
             <meta name=\"viewport\" content=\"width=device-width\"><title>Replay of {name}</title>\
             <style>{STYLE}</style>\n<h1>Replay of {name}</h1>\n<p>{processors} processors; backfill: {}.</p>\n\
             <dl>{}</dl>\n{}</html>\n",
            self.backfill,
            figures.concat(),
            charts.concat()
        )
    }

    fn step_of(&self, time: i64) -> usize {
        let (first, length) = (self.first, self.last - self.first + 1);
        usize::try_from((time - first) * STEPS as i64 / length).unwrap_or(0)
    }

    /// Of the sum of some amounts, each of which is there from one time to another.
    fn mean_over_time(&self, spells: impl Iterator<Item = (i64, i64, f64)>) -> [f64; STEPS] {
        let (mut means, length) = (
            [0.0; STEPS],
            (self.last - self.first + 1) as f64 / STEPS as f64,
        );
        for (from, to, amount) in spells {
            let steps = means.iter_mut().enumerate().take(self.step_of(to) + 1);
            for (step, mean) in steps.skip(self.step_of(from)) {
                let begin = self.first as f64 + step as f64 * length;
                let overlap = (to as f64).min(begin + length) - (from as f64).max(begin);
                *mean += amount * overlap.max(0.0) / length;
            }
        }
        means
    }

    fn chart(&self, title: &str, values: &[f64; STEPS]) -> String {
        let highest = values.iter().copied().fold(0.01, f64::max) * 0.9999;
        let power = 10f64.powf(highest.log10().floor());
        let top = [2.0, 4.0, 6.0, 8.0, 10.0]
            .into_iter()
            .map(|factor| factor * power)
            .find(|top| *top >= highest);
        let (top, seconds) = (top.unwrap_or(highest), (self.last - self.first) as f64);
        let (unit, length) = if seconds > 4.0 * 86_400.0 {
            ("d", 86_400.0)
        } else {
            ("h", 3600.0)
        };
        let short = |number: f64| (number * 1e4).round() / 1e4;
        let ticks = (0..=4).map(|tick| {
            let part = f64::from(tick) / 4.0;
            let (x, y) = (WIDTH * part, HEIGHT * (1.0 - part));
            format!(
                "<line x2=\"{WIDTH}\" y1=\"{y}\" y2=\"{y}\"/><text x=\"-8\" y=\"{y}\" dy=\"4\" text-anchor=\"end\">{}</text>\
                 <text x=\"{x}\" y=\"{HEIGHT}\" dy=\"20\" text-anchor=\"middle\">{:.1} {unit}</text>",
                short(top * part),
                seconds * part / length
            )
        });
        let steps = values.iter().map(|value| {
            format!(
                "V{:.1}h{}",
                HEIGHT * (1.0 - value / top),
                WIDTH / STEPS as f64
            )
        });
        format!(
            "<h2>{title}</h2>\n<svg viewBox=\"-55 -12 990 210\" role=\"img\" aria-label=\"{title}\">{}\
             <path d=\"M0 {HEIGHT}{}V{HEIGHT}Z\"/></svg>\n",
            ticks.collect::<String>(),
            steps.collect::<String>()
        )
    }
}
