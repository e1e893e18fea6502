//! Reading one setting's value. As in Nomad, a number or a truth value may be written in quotes.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use ipnet::IpNet;
use muster_api::view::port_ranges;
use muster_jobspec::config::{Entry, Node, Value};
use muster_model::job::Identity;
use muster_model::text::parse_bool;
use muster_model::time::Span;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("{0}")]
    Invalid(String),
    /// Valid, but safety depends on it and muster cannot honour it.
    #[error("{0}")]
    Refused(String),
    /// Valid, and without effect.
    #[error("{0}")]
    Ignored(String),
}

pub(super) type Outcome<T = ()> = Result<T, Problem>;

pub(super) fn invalid<T>(why: impl Display) -> Outcome<T> {
    Err(Problem::Invalid(why.to_string()))
}

pub(super) fn refuse_if(condition: bool, why: &str) -> Outcome {
    if condition {
        Err(Problem::Refused(why.into()))
    } else {
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Field<'a> {
    node: &'a Node,
    /// The label of the nearest block that has one.
    pub(super) label: &'a str,
}

impl<'a> Field<'a> {
    pub(super) fn new(node: &'a Node, label: &'a str) -> Self {
        Self { node, label }
    }

    /// A single value counts as a list of one.
    fn items(self) -> impl Iterator<Item = Self> {
        let nodes = match &self.node.value {
            Value::List(nodes) => nodes.as_slice(),
            _ => std::slice::from_ref(self.node),
        };
        nodes.iter().map(move |node| Self { node, ..self })
    }

    /// In JSON a block may be written as a list of objects.
    pub(super) fn entries(self) -> Outcome<Vec<&'a Entry>> {
        let mut all = Vec::new();
        for item in self.items() {
            match &item.node.value {
                Value::Object(entries) => all.extend(entries),
                _ => return invalid("expected a block"),
            }
        }
        Ok(all)
    }

    /// Whether it asks for nothing: false, empty, or a block that is disabled or all of that kind.
    pub(super) fn is_off(self) -> bool {
        let off = |entry: &Entry| Field::new(&entry.node, "").is_off();
        match &self.node.value {
            Value::Null | Value::Bool(false) => true,
            Value::Bool(true) | Value::Number(_) => false,
            Value::Text(text) => text.is_empty() || text == "false",
            Value::List(_) => self.items().all(Self::is_off),
            Value::Object(entries) => {
                entries.iter().all(off) || entries.iter().any(|e| e.key == "enabled" && off(e))
            }
        }
    }

    pub(super) fn text(self) -> Outcome<String> {
        match &self.node.value {
            Value::Text(text) => Ok(text.clone()),
            Value::Number(number) => Ok(number.to_string()),
            Value::Bool(flag) => Ok(flag.to_string()),
            _ => invalid("expected a single value"),
        }
    }

    /// `None` for empty text, which Nomad takes as "not set".
    pub(super) fn optional<T: From<String>>(self) -> Outcome<Option<T>> {
        Ok(Some(self.text()?).filter(|t| !t.is_empty()).map(T::from))
    }

    pub(super) fn name(self) -> Outcome<String> {
        match self.text()? {
            name if name.is_empty() || name.contains(|c: char| c == '*' || c.is_control()) => {
                invalid("must not be empty, or contain `*` or a control character")
            }
            name => Ok(name),
        }
    }

    pub(super) fn url(self) -> Outcome<String> {
        let text = self.text()?;
        let uri = text.parse::<hyper::Uri>().ok();
        let is_plain = |uri: &hyper::Uri| uri.query().is_none() && !text.contains('@');
        match uri
            .as_ref()
            .filter(|uri| is_plain(uri))
            .and_then(hyper::Uri::scheme_str)
        {
            Some("http" | "https") => Ok(text),
            _ => invalid(
                "must be a URL that starts with http:// or https://, without a user or a query",
            ),
        }
    }

    pub(super) fn absolute_path(self) -> Outcome<PathBuf> {
        match PathBuf::from(self.text()?) {
            path if path.is_absolute() => Ok(path),
            _ => invalid("must be an absolute path"),
        }
    }

    pub(super) fn flag(self) -> Outcome<bool> {
        parse_bool(&self.text()?.to_lowercase())
            .map_or_else(|| invalid("must be true or false"), Ok)
    }

    pub(super) fn number<T>(self, range: RangeInclusive<T>) -> Outcome<T>
    where
        T: FromStr + PartialOrd + Display,
    {
        let number = self.text()?.parse().ok().filter(|n| range.contains(n));
        let (low, high) = range.into_inner();
        number.map_or_else(
            || invalid(format!("must be a whole number from {low} to {high}")),
            Ok,
        )
    }

    /// An amount of a resource, bounded so that sums over a fleet cannot overflow.
    pub(super) fn amount(self) -> Outcome<i64> {
        self.number(0..=i64::from(u32::MAX))
    }

    /// An amount for which zero means "measure it".
    pub(super) fn measure(self) -> Outcome<Option<i64>> {
        Ok(Some(self.amount()?).filter(|amount| *amount > 0))
    }

    pub(super) fn count(self) -> Outcome<usize> {
        self.number(0..=u32::MAX as usize)
    }

    pub(super) fn user_id(self) -> Outcome<u32> {
        self.number(0..=u32::MAX)
    }

    pub(super) fn port(self) -> Outcome<u16> {
        self.number(0..=u16::MAX)
    }

    pub(super) fn duration(self) -> Outcome<Duration> {
        match self.text()?.parse::<Span>() {
            Ok(span) if span >= Span::ZERO => Ok(span.to_duration()),
            Ok(_) => invalid("must not be negative"),
            Err(error) => invalid(error),
        }
    }

    pub(super) fn period(self) -> Outcome<Duration> {
        match self.duration()? {
            Duration::ZERO => invalid("must be longer than zero"),
            period => Ok(period),
        }
    }

    /// Such as `512`, `64KB` or `1MiB`.
    pub(super) fn bytes(self) -> Outcome<usize> {
        let text = self.text()?.to_lowercase();
        let digits = text.trim_end_matches(char::is_alphabetic);
        let unit = match text[digits.len()..].trim_end_matches('b') {
            "" => Some(1),
            "k" => Some(1000),
            "m" => Some(1_000_000),
            "ki" => Some(1 << 10),
            "mi" => Some(1 << 20),
            _ => None,
        };
        let size = || digits.trim().parse::<usize>().ok()?.checked_mul(unit?);
        size().map_or_else(
            || invalid("must be a size such as \"64KB\" or \"1MiB\""),
            Ok,
        )
    }

    /// Such as `22,8000-8100`.
    pub(super) fn ranges(self) -> Outcome<Vec<RangeInclusive<u16>>> {
        let complaint = |_| invalid("must list numbers and ranges, such as \"2,8-10\"");
        port_ranges(&self.text()?).or_else(complaint)
    }

    pub(super) fn cores(self) -> Outcome<Vec<u16>> {
        let mut cores: Vec<_> = self.ranges()?.into_iter().flatten().collect();
        cores.sort_unstable();
        cores.dedup();
        Ok(cores)
    }

    pub(super) fn texts(self) -> Outcome<Vec<String>> {
        self.items().map(Self::text).collect()
    }

    pub(super) fn map(self) -> Outcome<BTreeMap<String, String>> {
        let pair = |entry: &Entry| match Field::new(&entry.node, "").text() {
            Ok(text) => Ok((entry.key.clone(), text)),
            Err(_) => invalid(format!("{:?} must have a single value", entry.key)),
        };
        self.entries()?.into_iter().map(pair).collect()
    }

    /// A block that describes a default identity.
    pub(super) fn identity(self) -> Outcome<Identity> {
        let mut identity = Identity::default();
        for entry in self.entries()? {
            let field = Field::new(&entry.node, "");
            match entry.key.as_str() {
                "aud" => identity.audience = field.texts()?,
                "ttl" => identity.ttl = field.duration()?.into(),
                "env" | "file" if field.is_off() => {}
                other => {
                    return invalid(format!(
                        "takes aud and ttl, not {other}; a task's own identity block takes more"
                    ));
                }
            }
        }
        Ok(identity)
    }

    pub(super) fn ip(self) -> Outcome<IpAddr> {
        let text = self.text()?;
        match text.trim_matches(['[', ']']).parse::<IpAddr>() {
            Ok(address) => Ok(address),
            _ if text == "localhost" => Ok(Ipv4Addr::LOCALHOST.into()),
            _ => Err(Problem::Refused(format!(
                "must be one IP address, a host name or an address template, not {text:?}"
            ))),
        }
    }

    pub(super) fn cidr(self) -> Outcome<IpNet> {
        (self.text()?.parse()).or_else(|_| invalid("must be a network such as \"10.0.0.0/8\""))
    }
}

/// `host` or `host:port`, as `host:port`.
pub(super) fn with_port(address: &str, default_port: u16) -> Outcome<String> {
    let address = address.trim();
    if let Ok(ip) = address.trim_matches(['[', ']']).parse() {
        return Ok(SocketAddr::new(ip, default_port).to_string());
    }
    let is_host = |host: &str| {
        !host.is_empty()
            && host
                .chars()
                .all(|c| c.is_alphanumeric() || ".-_".contains(c))
    };
    match address.rsplit_once(':') {
        _ if address.parse::<SocketAddr>().is_ok() => Ok(address.into()),
        None if is_host(address) => Ok(format!("{address}:{default_port}")),
        Some((host, port)) if is_host(host) && port.parse::<u16>().is_ok() => Ok(address.into()),
        // Not quoted, because a cloud discovery string may hold credentials.
        _ => invalid("an address must be HOST or HOST:PORT; cloud discovery is not supported"),
    }
}
