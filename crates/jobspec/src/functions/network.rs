//! Arithmetic on IP address ranges.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use num_bigint::BigInt;
use num_traits::{Signed, ToPrimitive};

use super::{Arguments, Function, MANY};
use crate::error::Outcome;
use crate::value::{Value, ValueError};

pub(super) const FUNCTIONS: &[Function] = &[
    ("cidrhost", 2..=2, cidrhost),
    ("cidrnetmask", 1..=1, |args| {
        Ok(Value::text(&args.get(0, network)?.netmask().to_string()))
    }),
    ("cidrsubnet", 3..=3, cidrsubnet),
    ("cidrsubnets", 1..=MANY, cidrsubnets),
];

fn network(value: &Value) -> Result<IpNet, ValueError> {
    let network = value.to_text()?.parse().ok().as_ref().map(IpNet::trunc);
    network.ok_or(ValueError::Expected("a prefix such as \"10.0.0.0/16\""))
}

fn whole(value: &Value) -> Result<BigInt, ValueError> {
    let number = value.to_number()?.to_integer().cloned();
    number.ok_or(ValueError::Expected("a whole number"))
}

/// The length of `network`'s prefix with as many more bits as an argument says.
fn extended(args: &Arguments<'_>, position: usize, network: IpNet) -> Outcome<u8> {
    let room = network.max_prefix_len() - network.prefix_len();
    match u8::try_from(args.integer(position)?) {
        Ok(bits) if bits <= room => Ok(network.prefix_len() + bits),
        _ => Err(args.reject(
            position,
            format!("{network} can be extended by at most {room} bits"),
        )),
    }
}

/// How many addresses a prefix of this length covers, in `network`'s family.
fn size(network: IpNet, length: u8) -> BigInt {
    BigInt::from(1) << (network.max_prefix_len() - length)
}

/// The subnet that starts `offset` addresses into `network`, if that is inside it.
fn subnet_at(network: IpNet, offset: &BigInt, length: u8) -> Option<IpNet> {
    let first: IpAddr = match network.network() {
        IpAddr::V4(base) => Ipv4Addr::from(base.to_bits().checked_add(offset.to_u32()?)?).into(),
        IpAddr::V6(base) => Ipv6Addr::from(base.to_bits().checked_add(offset.to_u128()?)?).into(),
    };
    IpNet::new(first, length)
        .ok()
        .filter(|subnet| network.contains(subnet))
}

/// A negative number counts back from the end.
fn cidrhost(args: &Arguments<'_>) -> Outcome<Value> {
    let (network, number) = (args.get(0, network)?, args.get(1, whole)?);
    let offset = match number.is_negative() {
        true => &number + size(network, network.prefix_len()),
        false => number.clone(),
    };
    let host = subnet_at(network, &offset, network.max_prefix_len())
        .ok_or_else(|| args.reject(1, format!("{network} has no host numbered {number}")))?;
    Ok(Value::text(&host.addr().to_string()))
}

fn cidrsubnet(args: &Arguments<'_>) -> Outcome<Value> {
    let (network, number) = (args.get(0, network)?, args.get(2, whole)?);
    let length = extended(args, 1, network)?;
    let subnet = subnet_at(network, &(&number * size(network, length)), length)
        .ok_or_else(|| args.reject(2, format!("{network} has no /{length} numbered {number}")))?;
    Ok(Value::text(&subnet.to_string()))
}

/// Each subnet is the first of its size after the one before.
fn cidrsubnets(args: &Arguments<'_>) -> Outcome<Value> {
    let network = args.get(0, network)?;
    let (mut subnets, mut used) = (Vec::new(), BigInt::ZERO);
    for position in 1..args.len() {
        let length = extended(args, position, network)?;
        let size = size(network, length);
        let aligned = (used + &size - 1u8) / &size * &size;
        let subnet = subnet_at(network, &aligned, length).ok_or_else(|| {
            args.reject(
                position,
                format!("{network} has no room left for a /{length}"),
            )
        })?;
        used = aligned + size;
        subnets.push(Value::text(&subnet.to_string()));
    }
    Ok(Value::list(subnets))
}
