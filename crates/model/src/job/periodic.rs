//! When a periodic job launches.

use croner::Cron;
use croner::parser::CronParser;
use jiff::tz::{TimeZone, TimeZoneDatabase};

use super::Periodic;
use crate::time::Timestamp;

/// Nomad's last year. It also ends the search for a date that never comes.
const LAST_YEAR: i16 = 2099;

const ALIASES: [(&str, &str); 6] = [
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
    ("@monthly", "0 0 1 * *"),
    ("@weekly", "0 0 * * 0"),
    ("@daily", "0 0 * * *"),
    ("@hourly", "0 * * * *"),
];

impl Periodic {
    /// The first launch later than `after`, whether or not the schedule is enabled.
    ///
    /// Launches follow the wall clock: a time that daylight saving skips has no launch that day,
    /// and one that it repeats has two.
    pub fn next_after(&self, after: Timestamp) -> Option<Timestamp> {
        let zone = self.zone()?;
        let after = jiff::Timestamp::from_second(after.0.div_euclid(1_000_000_000)).ok()?;
        let next = self
            .expressions()
            .filter_map(|text| next_launch(&parse_cron(text).ok()?, &zone, after))
            .min()?;
        next.as_nanosecond().try_into().ok().map(Timestamp)
    }

    pub(super) fn expressions(&self) -> impl Iterator<Item = &str> {
        let single = Some(self.cron()).filter(|cron| !cron.is_empty());
        single
            .into_iter()
            .chain(self.crons.iter().map(String::as_str))
    }

    /// The host's rules come first, as they may be newer than the bundled ones.
    pub(super) fn zone(&self) -> Option<TimeZone> {
        match self.time_zone() {
            "" | "UTC" => Some(TimeZone::UTC),
            "Local" => Some(TimeZone::system()),
            name => TimeZone::get(name)
                .or_else(|_| TimeZoneDatabase::bundled().get(name))
                .ok(),
        }
    }
}

/// Searches one stretch of constant offset after another.
fn next_launch(cron: &Cron, zone: &TimeZone, after: jiff::Timestamp) -> Option<jiff::Timestamp> {
    let mut from = after.checked_add(jiff::SignedDuration::from_secs(1)).ok()?;
    loop {
        let offset = zone.to_offset(from);
        let wall_clock = cron
            .find_next_occurrence(&offset.to_datetime(from), true)
            .ok();
        let launch = wall_clock
            .filter(|time| time.year() <= LAST_YEAR)
            .and_then(|time| offset.to_timestamp(time).ok());
        let Some(change) = zone.following(from).next().map(|change| change.timestamp()) else {
            return launch;
        };
        match launch {
            Some(launch) if launch < change => return Some(launch),
            // The schedule has ended, unless the clock is about to be set back into it.
            None if change.duration_since(from).as_hours() > 24 => return None,
            _ => from = change,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub(super) enum InvalidCron {
    #[error("it needs 5 to 7 fields, or a name such as @daily")]
    FieldCount,
    #[error("{item:?} is not valid in the {field} field")]
    Item { item: String, field: &'static str },
    #[error(transparent)]
    Rejected(#[from] croner::errors::CronError),
}

/// Five fields run from minute to weekday. A sixth is the year, and a seventh puts seconds first.
pub(super) fn parse_cron(text: &str) -> Result<Cron, InvalidCron> {
    let alias = ALIASES.iter().find(|(alias, _)| *alias == text.trim());
    let text = alias.map_or(text, |(_, fields)| fields).to_uppercase();
    let mut fields: Vec<_> = text.split_whitespace().map(str::to_owned).collect();
    match fields.len() {
        5 | 6 => fields.insert(0, "0".into()),
        7 => {}
        _ => return Err(InvalidCron::FieldCount),
    }
    fields.resize(7, "*".into());
    for (field, range) in fields.iter_mut().zip(&FIELDS) {
        let items: Result<Vec<_>, _> = field.split(',').map(|item| range.spell_out(item)).collect();
        *field = items?.join(",");
    }
    Ok(CronParser::new().parse(&fields.join(" "))?)
}

struct FieldRange {
    name: &'static str,
    first: usize,
    last: usize,
    words: &'static str,
}

const FIELDS: [FieldRange; 7] = [
    FieldRange::new("second", 0, 59, ""),
    FieldRange::new("minute", 0, 59, ""),
    FieldRange::new("hour", 0, 23, ""),
    FieldRange::new("day", 1, 31, ""),
    FieldRange::new(
        "month",
        1,
        12,
        "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER",
    ),
    FieldRange::new(
        "weekday",
        0,
        7,
        "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY",
    ),
    FieldRange::new("year", 1970, LAST_YEAR as usize, ""),
];

impl FieldRange {
    const fn new(name: &'static str, first: usize, last: usize, words: &'static str) -> Self {
        Self {
            name,
            first,
            last,
            words,
        }
    }

    /// Turns names, ranges and steps into lists of numbers, on which all dialects agree.
    fn spell_out(&self, item: &str) -> Result<String, InvalidCron> {
        let plain = match (self.name, item) {
            (_, "*" | "?") => Some("*".to_owned()),
            ("day", _) if item.ends_with(['L', 'W']) => Some(item.to_owned()),
            ("weekday", _) if item.ends_with('L') || item.contains('#') => {
                let (day, week) = item
                    .split_once('#')
                    .unwrap_or((item.trim_end_matches('L'), "L"));
                self.number(day).map(|day| format!("{day}#{week}"))
            }
            _ => self.numbers(item).map(|numbers| numbers.join(",")),
        };
        plain.ok_or_else(|| InvalidCron::Item {
            item: item.into(),
            field: self.name,
        })
    }

    fn numbers(&self, item: &str) -> Option<Vec<String>> {
        let (range, step) = item.split_once('/').unwrap_or((item, "1"));
        let step = step
            .parse()
            .ok()
            .filter(|step| (1..=self.last).contains(step))?;
        // Sunday is both 0 and 7, but a week has only one.
        let last = if self.name == "weekday" { 6 } else { self.last };
        let (from, to) = match range.split_once('-') {
            Some((from, to)) => (self.number(from)?, self.number(to)?),
            None if range == "*" => (self.first, last),
            None if item.contains('/') => (self.number(range)?, last),
            None => (self.number(range)?, self.number(range)?),
        };
        let numbers: Vec<_> = if from <= to {
            (from..=to).collect()
        } else {
            (from..=last).chain(self.first..=to).collect()
        };
        Some(numbers.iter().step_by(step).map(usize::to_string).collect())
    }

    fn number(&self, text: &str) -> Option<usize> {
        let named = |word: &str| word == text || word[..3] == *text;
        match self.words.split_whitespace().position(named) {
            Some(position) => Some(self.first + position),
            None => text
                .parse()
                .ok()
                .filter(|number| (self.first..=self.last).contains(number)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn next(cron: &str, zone: &str, after: &str) -> Option<String> {
        let periodic = Periodic {
            crons: cron.split(';').map(str::to_owned).collect(),
            time_zone: Some(zone.to_owned()),
            ..Periodic::default()
        };
        let after: jiff::Timestamp = format!("{after}Z").parse().unwrap();
        let next = periodic.next_after(Timestamp(after.as_nanosecond().try_into().unwrap()))?;
        let next = jiff::Timestamp::from_nanosecond(next.0.into()).unwrap();
        Some(next.to_string().replace('Z', ""))
    }

    #[test]
    fn each_form_of_expression_finds_its_next_time() {
        // That day is a Wednesday.
        for (cron, expected) in [
            ("* * * * *", "2025-01-15T12:01:00"),
            ("*/15 * * * * *", "2025-01-15T12:15:00"),
            ("*/15 * * * * * *", "2025-01-15T12:00:15"),
            ("5/20 * * * *", "2025-01-15T12:05:00"),
            ("@weekly;@daily", "2025-01-16T00:00:00"),
            ("0 22-2 * * *", "2025-01-15T22:00:00"),
            ("0 0 ? * sat-sun", "2025-01-18T00:00:00"),
            ("0 0 * * 7", "2025-01-19T00:00:00"),
            ("0 0 1 * friday", "2025-01-17T00:00:00"),
            ("0 0 L feb *", "2025-02-28T00:00:00"),
            ("0 0 LW 5 *", "2025-05-30T00:00:00"),
            ("0 0 18W * *", "2025-01-17T00:00:00"),
            ("0 0 * * 5L", "2025-01-31T00:00:00"),
            ("0 0 * * MON#3", "2025-01-20T00:00:00"),
            ("0 0 29 2 * 2030-2040", "2032-02-29T00:00:00"),
        ] {
            let found = next(cron, "UTC", "2025-01-15T12:00:00");
            assert_eq!(found.as_deref(), Some(expected), "{cron}");
        }
    }

    #[test]
    fn a_schedule_can_end_or_never_start() {
        for cron in ["0 0 30 2 *", "0 0 1 1 * 2020"] {
            assert_eq!(next(cron, "Europe/Paris", "2025-01-15T12:00:00"), None);
        }
    }

    #[test]
    fn daylight_saving_skips_a_missing_time_and_repeats_a_doubled_one() {
        for (cron, after, expected) in [
            ("30 2 * * *", "2025-03-08T07:30:00", "2025-03-10T06:30:00"),
            ("0 3 * * *", "2025-03-08T08:00:00", "2025-03-09T07:00:00"),
            ("30 1 * * *", "2025-11-01T05:30:00", "2025-11-02T05:30:00"),
            ("30 1 * * *", "2025-11-02T05:30:00", "2025-11-02T06:30:00"),
            ("30 1 * * *", "2025-11-02T06:30:00", "2025-11-03T06:30:00"),
        ] {
            let found = next(cron, "America/New_York", after);
            assert_eq!(found.as_deref(), Some(expected), "{cron} after {after}");
        }
    }

    #[test]
    fn broken_expressions_are_errors() {
        for cron in [
            "",
            "@reboot",
            "* * * *",
            "60 * * * *",
            "*/0 * * * *",
            "é * * é *",
        ] {
            assert!(parse_cron(cron).is_err(), "{cron}");
        }
    }
}
