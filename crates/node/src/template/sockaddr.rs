//! `sockaddr`, which picks among the node's addresses with a pipeline such as
//! `GetPrivateInterfaces | include "network" "10.0.0.0/8" | attr "name"`.

use std::net::{IpAddr, Ipv4Addr};

use gotmpl::parse::{CommandNode, Expr, Node};
use ipnet::{IpNet, Ipv4Net};
use muster_model::job::Template;

use super::render::Run;
use super::value::{Args, Outcome, text};
use crate::host::{self, Address};

/// What asking the kernel is charged.
const WORK_BYTES: usize = 1 << 20;
const CARRIER_GRADE_NAT: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10);
const UNKNOWN: &str = "muster has GetPrivateIP, GetPublicIP, GetInterfaceIP, and Get…Interfaces for All, Default, \
    Private or Public, piped through include and exclude (by name, network or type) and into attr (address or name)";

pub(super) fn sockaddr(run: &Run, args: Args<'_>) -> Outcome {
    run.spend(WORK_BYTES)?;
    let parsed = Template::default().parse(&format!("{{{{ {} }}}}", args.text()?));
    let trees = parsed.map_err(|error| error.to_string())?;
    let Some([Node::Action(action), Node::Text(_)]) =
        trees.0.first().map(|(_, list)| &list.nodes[..])
    else {
        return Err(UNKNOWN.into());
    };
    let default = host::default_route_interface();
    let is_default = |address: &Address| Some(&address.interface) == default.as_ref();
    let mut chosen = host::addresses();
    chosen.sort_by_key(|address| (!is_default(address), address.ip.is_ipv6()));
    let mut attribute = None;
    for command in &action.pipe.commands {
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
            ["GetInterfaceIP", name] => filter(run, &mut chosen, "name", name, true)?,
            [verb @ ("include" | "exclude"), by, wanted] => {
                filter(run, &mut chosen, by, wanted, verb == "include")?
            }
            ["attr", name] => attribute = Some(name),
            _ => return Err(UNKNOWN.into()),
        }
        attribute = attribute.or(words[0].ends_with("IP").then_some("address"));
    }
    match attribute {
        Some("address") => Ok(text(
            chosen
                .first()
                .map(|address| address.ip.to_string())
                .unwrap_or_default(),
        )),
        Some("name") => Ok(text(
            chosen.first().map_or("", |address| &address.interface),
        )),
        _ => Err(UNKNOWN.into()),
    }
}

/// A function's name, then its arguments, which have to be quoted text.
fn words(command: &CommandNode) -> Option<Vec<&str>> {
    let words = command.args.iter().map(|expression| match expression {
        Expr::Identifier(_, name) => Some(name.as_str()),
        Expr::String(_, text) => Some(&**text),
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

fn filter(run: &Run, chosen: &mut Vec<Address>, by: &str, wanted: &str, keep: bool) -> Outcome<()> {
    match (by, wanted.to_lowercase().as_str()) {
        ("name", _) => {
            let pattern = super::functions::regex(run, wanted)?;
            chosen.retain(|address| pattern.is_match(&address.interface) == keep);
        }
        ("network", _) => {
            let network = wanted.parse::<IpNet>().ok();
            let network = network.ok_or("a network is written as in 10.0.0.0/8")?;
            chosen.retain(|address| network.contains(&address.ip) == keep);
        }
        ("type", "ipv4") => chosen.retain(|address| address.ip.is_ipv4() == keep),
        ("type", "ipv6") => chosen.retain(|address| address.ip.is_ipv6() == keep),
        _ => return Err(UNKNOWN.into()),
    }
    Ok(())
}
