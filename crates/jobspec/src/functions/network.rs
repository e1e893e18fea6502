//! Arithmetic on IP address ranges.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use num_bigint::BigInt;
use num_traits::{Signed, ToPrimitive};

use super::{Arguments, Function, MANY};
use crate::error::Outcome;
use crate::value::Value;

pub(super) const FUNCTIONS: &[Function] = &[
    ("cidrhost", 2..=2, cidrhost),
    ("cidrnetmask", 1..=1, cidrnetmask),
    ("cidrsubnet", 3..=3, cidrsubnet),
    ("cidrsubnets", 1..=MANY, cidrsubnets),
];

#[derive(Clone, Copy)]
struct Prefix {
    first: u128,
    length: u32,
    /// 32 or 128.
    width: u32,
}

impl Prefix {
    fn parse(value: &Value) -> Result<Self, String> {
        let parse = |text: &str| {
            let (address, length) = text.split_once('/')?;
            let (first, width) = match address.parse().ok()? {
                IpAddr::V4(address) => (address.to_bits().into(), 32),
                IpAddr::V6(address) => (address.to_bits(), 128),
            };
            let length = length.parse().ok().filter(|length| *length <= width)?;
            let prefix = Self {
                first,
                length,
                width,
            };
            Some(Self {
                first: first & !prefix.host_mask(),
                ..prefix
            })
        };
        parse(&value.to_text()?)
            .ok_or_else(|| "expected a prefix such as \"10.0.0.0/16\"".to_owned())
    }

    fn host_mask(self) -> u128 {
        u128::MAX
            .checked_shr(128 - (self.width - self.length))
            .unwrap_or(0)
    }

    fn last(self) -> u128 {
        self.first | self.host_mask()
    }

    fn address(self, bits: u128) -> IpAddr {
        match u32::try_from(bits) {
            Ok(bits) if self.width == 32 => Ipv4Addr::from_bits(bits).into(),
            _ => Ipv6Addr::from_bits(bits).into(),
        }
    }

    /// The first subnet with this many more bits.
    fn extended(self, bits: &Value) -> Result<Self, String> {
        let room = self.width - self.length;
        match u32::try_from(bits.to_i64()?) {
            Ok(bits) if bits <= room => Ok(Self {
                length: self.length + bits,
                ..self
            }),
            _ => Err(format!("{self} can be extended by at most {room} bits")),
        }
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address(self.first), self.length)
    }
}

fn whole(value: &Value) -> Result<BigInt, String> {
    value
        .to_number()?
        .to_integer()
        .cloned()
        .ok_or_else(|| "expected a whole number".to_owned())
}

/// A negative number counts back from the end.
fn cidrhost(args: &Arguments<'_>) -> Outcome<Value> {
    let (prefix, number) = (args.get(0, Prefix::parse)?, args.get(1, whole)?);
    let offset = if number.is_negative() {
        &number + prefix.host_mask() + 1u8
    } else {
        number.clone()
    };
    let offset = offset
        .to_u128()
        .filter(|offset| *offset <= prefix.host_mask());
    let offset =
        offset.ok_or_else(|| args.reject(1, format!("{prefix} has no host numbered {number}")))?;
    Ok(Value::text(
        &prefix.address(prefix.first | offset).to_string(),
    ))
}

fn cidrnetmask(args: &Arguments<'_>) -> Outcome<Value> {
    let prefix = args.get(0, Prefix::parse)?;
    let everything = Prefix {
        length: 0,
        ..prefix
    }
    .host_mask();
    Ok(Value::text(
        &prefix.address(everything ^ prefix.host_mask()).to_string(),
    ))
}

fn cidrsubnet(args: &Arguments<'_>) -> Outcome<Value> {
    let (prefix, number) = (args.get(0, Prefix::parse)?, args.get(2, whole)?);
    let subnet = args.get(1, |bits| prefix.extended(bits))?;
    let offset = (&number << (subnet.width - subnet.length))
        .to_u128()
        .filter(|offset| *offset <= prefix.host_mask());
    let offset = offset.ok_or_else(|| {
        args.reject(
            2,
            format!("{prefix} has no /{} numbered {number}", subnet.length),
        )
    })?;
    Ok(Value::text(
        &Prefix {
            first: prefix.first | offset,
            ..subnet
        }
        .to_string(),
    ))
}

/// Each subnet is the first of its size after the one before.
fn cidrsubnets(args: &Arguments<'_>) -> Outcome<Value> {
    let prefix = args.get(0, Prefix::parse)?;
    let (mut subnets, mut last_used) = (Vec::new(), None::<u128>);
    for position in 1..args.len() {
        let mut subnet = args.get(position, |bits| prefix.extended(bits))?;
        if let Some(end) = last_used.map(|last| last | subnet.host_mask()) {
            if end == prefix.last() {
                return Err(args.reject(
                    position,
                    format!("{prefix} has no room left for a /{}", subnet.length),
                ));
            }
            subnet.first = end + 1;
        }
        last_used = Some(subnet.last());
        subnets.push(Value::text(&subnet.to_string()));
    }
    Ok(Value::list(subnets))
}
