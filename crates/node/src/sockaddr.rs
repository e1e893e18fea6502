//! Address templates, which pick among the machine's addresses with a pipeline such as
//! `{{ GetPrivateInterfaces | include "network" "10.0.0.0/8" | attr "address" }}`.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use gotmpl::parse::{CommandNode, Expr, Node};
use ipnet::{IpNet, Ipv4Net};
use muster_model::job::Template;
use regex::Regex;

use crate::host::{self, Address};

const CARRIER_GRADE_NAT: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10);
const UNKNOWN: &str = "muster has GetPrivateIP, GetPublicIP, GetInterfaceIP, and Get…Interfaces for All, Default, Private or \
    Public, piped through include and exclude (by name, network, type or flags), sort (by address, default, name, private \
    or type) and limit, and into attr (address or name)";

/// Stands for any number among a function's arguments.
const NUMBER: &str = "\0";

type Compile<'a> = &'a dyn Fn(&str) -> Result<Arc<Regex>, String>;

/// A pipeline that leaves no address gives an error.
pub fn render(template: &str) -> Result<String, String> {
    let compile = |pattern: &str| {
        Regex::new(pattern)
            .map(Arc::new)
            .map_err(|_| format!("{pattern:?} is not a regular expression"))
    };
    let text = render_with(template, &compile)?;
    match text.is_empty() || text.starts_with(':') && !text.starts_with("::") {
        true => Err("this machine has no such address".into()),
        false => Ok(text),
    }
}

pub(crate) fn render_with(template: &str, compile: Compile<'_>) -> Result<String, String> {
    let trees = Template::default()
        .parse(template)
        .map_err(|error| error.to_string())?;
    let nodes = trees.0.first().map_or(&[][..], |(_, list)| &list.nodes[..]);
    let each = nodes.iter().map(|node| match node {
        Node::Action(action) => evaluate(&action.pipe.commands, compile),
        Node::Text(text) => Ok(text.text.to_string()),
        _ => Err(UNKNOWN.into()),
    });
    Ok(each.collect::<Result<String, _>>()?.trim().into())
}

fn evaluate(commands: &[CommandNode], compile: Compile<'_>) -> Result<String, String> {
    let default = host::default_route_interface();
    let is_default = |address: &Address| Some(&address.interface) == default.as_ref();
    let mut chosen = host::addresses();
    chosen.sort_by_key(|address| (!is_default(address), address.ip.is_ipv6()));
    let mut attribute = None;
    for command in commands {
        let words = words(command)
            .filter(|_| attribute.is_none())
            .ok_or(UNKNOWN)?;
        match words[..] {
            ["GetAllInterfaces"] => {}
            ["GetDefaultInterfaces"] => chosen.retain(is_default),
            ["GetPrivateInterfaces" | "GetPrivateIP"] => {
                chosen.retain(|address| is_private(address.ip))
            }
            ["GetPublicInterfaces" | "GetPublicIP"] => {
                chosen.retain(|address| !is_private(address.ip) && !address.ip.is_loopback())
            }
            ["GetInterfaceIP", name] => filter(&mut chosen, ("name", name), true, compile)?,
            [verb @ ("include" | "exclude"), by, wanted] => {
                filter(&mut chosen, (by, wanted), verb == "include", compile)?
            }
            ["sort", keys] => keys
                .rsplit(',')
                .try_for_each(|key| sort(&mut chosen, key.trim(), &is_default))?,
            // `attr` takes the first address, however many are left.
            ["limit", NUMBER] => {}
            ["attr", name] => attribute = Some(name),
            _ => return Err(UNKNOWN.into()),
        }
        attribute = attribute.or(words[0].ends_with("IP").then_some("address"));
    }
    let first = chosen.into_iter().next();
    match attribute {
        Some("address") => Ok(first
            .map(|address| address.ip.to_string())
            .unwrap_or_default()),
        Some("name") => Ok(first.map(|address| address.interface).unwrap_or_default()),
        _ => Err(UNKNOWN.into()),
    }
}

/// A function's name, then its arguments, which have to be quoted text or numbers.
fn words(command: &CommandNode) -> Option<Vec<&str>> {
    let words = command.args.iter().map(|expression| match expression {
        Expr::Identifier(_, name) => Some(name.as_str()),
        Expr::String(_, text) => Some(&**text),
        Expr::Number(..) => Some(NUMBER),
        _ => None,
    });
    words.collect()
}

fn is_private(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(v4) => v4.is_private() || CARRIER_GRADE_NAT.contains(&v4),
        IpAddr::V6(v6) => v6.is_unique_local(),
    }
}

fn filter(
    chosen: &mut Vec<Address>,
    (by, wanted): (&str, &str),
    keep: bool,
    compile: Compile<'_>,
) -> Result<(), String> {
    match (by, wanted.to_lowercase().as_str()) {
        ("name", _) => {
            let pattern = compile(wanted)?;
            chosen.retain(|address| pattern.is_match(&address.interface) == keep);
        }
        ("network", _) => {
            let network = wanted
                .parse::<IpNet>()
                .map_err(|_| "a network is written as in 10.0.0.0/8")?;
            chosen.retain(|address| network.contains(&address.ip) == keep);
        }
        ("type", "ipv4") => chosen.retain(|address| address.ip.is_ipv4() == keep),
        ("type", "ipv6") => chosen.retain(|address| address.ip.is_ipv6() == keep),
        ("flag" | "flags", "loopback") => chosen.retain(|address| address.ip.is_loopback() == keep),
        // Only interfaces that are up are listed at all.
        ("flag" | "flags", "up") => chosen.retain(|_| keep),
        ("flag" | "flags", "forwardable" | "forwardable|up" | "up|forwardable") => {
            chosen.retain(|address| {
                let is_link_local = matches!(address.ip, IpAddr::V4(v4) if v4.is_link_local());
                (address.ip.is_loopback() || is_link_local) != keep
            })
        }
        _ => return Err(UNKNOWN.into()),
    }
    Ok(())
}

/// It is stable, so several keys are applied last to first. A leading `-` turns the order round.
fn sort(
    chosen: &mut [Address],
    key: &str,
    is_default: &dyn Fn(&Address) -> bool,
) -> Result<(), String> {
    let compare: &dyn Fn(&Address, &Address) -> std::cmp::Ordering =
        match key.trim_start_matches(['+', '-']) {
            "address" => &|one, other| one.ip.cmp(&other.ip),
            "default" => &|one, other| is_default(other).cmp(&is_default(one)),
            "name" => &|one, other| one.interface.cmp(&other.interface),
            "private" => &|one, other| is_private(other.ip).cmp(&is_private(one.ip)),
            "type" => &|one, other| one.ip.is_ipv6().cmp(&other.ip.is_ipv6()),
            _ => return Err(UNKNOWN.into()),
        };
    chosen.sort_by(|one, other| {
        if key.starts_with('-') {
            compare(other, one)
        } else {
            compare(one, other)
        }
    });
    Ok(())
}
