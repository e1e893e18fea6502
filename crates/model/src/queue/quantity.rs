//! Quantities as Kubernetes writes them, and the names that queues have for resources.

use crate::resources::Resource;

const SUFFIXES: [(&str, i128); 12] = [
    ("Ei", 1 << 60),
    ("Pi", 1 << 50),
    ("Ti", 1 << 40),
    ("Gi", 1 << 30),
    ("Mi", 1 << 20),
    ("Ki", 1 << 10),
    ("E", 10i128.pow(18)),
    ("P", 10i128.pow(15)),
    ("T", 10i128.pow(12)),
    ("G", 10i128.pow(9)),
    ("M", 10i128.pow(6)),
    ("k", 10i128.pow(3)),
];

/// One name for each resource, whichever system's spelling is given.
pub fn resource(name: &str) -> Resource {
    match name {
        "cpu" | "vcore" => Resource::VCORE,
        "gpu" | "nvidia/gpu" | "nvidia.com/gpu" => Resource::GPU,
        "ephemeral-storage" => Resource::DISK,
        other => Resource::named(other),
    }
}

fn counts_thousandths(resource: &Resource) -> bool {
    [Resource::VCORE, Resource::GPU, Resource::SLACK].contains(resource)
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidQuantity {
    #[error("{0:?} is not a quantity, such as 10, 500m or 64Gi")]
    Syntax(String),
    #[error("{0:?} is more than 63 bits can count")]
    TooLarge(String),
    #[error("{:?} is less than one unit of {}", .0, .1.name())]
    TooSmall(String, Resource),
}

/// Reads `10`, `0.5`, `500m`, `64Gi` and the like, into the resource's units.
pub fn parse(resource: &Resource, text: &str) -> Result<i64, InvalidQuantity> {
    let text = text.trim();
    let digits = text.find(|each: char| !each.is_ascii_digit() && each != '.');
    let (number, suffix) = text.split_at(digits.unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let invalid = || InvalidQuantity::Syntax(text.into());
    let (factor, divisor) = match suffix.trim_start() {
        "" => (1, 1),
        "m" => (1, 1000),
        suffix => {
            let known = SUFFIXES.iter().find(|(name, _)| *name == suffix);
            (known.ok_or_else(invalid)?.1, 1)
        }
    };
    let number: i128 = format!("{whole}{fraction}")
        .parse()
        .map_err(|_| invalid())?;
    let units = if counts_thousandths(resource) {
        1000
    } else {
        1
    };
    let amount = || {
        let divisor = 10i128.checked_pow(fraction.len().try_into().ok()?)?;
        Some((number.checked_mul(factor * units)?, divisor))
    };
    let too_large = || InvalidQuantity::TooLarge(text.into());
    let (scaled, tens) = amount().ok_or_else(too_large)?;
    let amount = scaled / tens / divisor;
    if amount == 0 && number > 0 {
        return Err(InvalidQuantity::TooSmall(text.into(), resource.clone()));
    }
    amount.try_into().map_err(|_| too_large())
}

/// For people: to three decimals, and bytes to one.
pub fn show(resource: &Resource, amount: i64) -> String {
    let trimmed = |text: String| text.trim_end_matches('0').trim_end_matches('.').to_owned();
    if counts_thousandths(resource) {
        return trimmed(format!("{:.3}", amount as f64 / 1000.0));
    }
    let mut binary = SUFFIXES.iter().filter(|(name, _)| name.ends_with('i'));
    match binary.find(|(_, size)| i128::from(amount) >= *size) {
        Some((name, size)) if [Resource::MEMORY, Resource::DISK].contains(resource) => {
            trimmed(format!("{:.1}", amount as f64 / *size as f64)) + name
        }
        _ => amount.to_string(),
    }
}

/// Such as `2 vcore, 1.5Gi memory`.
pub fn show_all<'a>(amounts: impl IntoIterator<Item = (&'a Resource, &'a i64)>) -> String {
    let each = (amounts.into_iter())
        .map(|(resource, amount)| format!("{} {}", show(resource, *amount), resource.name()));
    each.collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_read_as_in_kubernetes() {
        for (name, text, amount, shown) in [
            ("vcore", "10", 10_000, "10"),
            ("cpu", "250m", 250, "0.25"),
            ("nvidia.com/gpu", "0.5", 500, "0.5"),
            ("memory", "1.5Gi", 3 << 29, "1.5Gi"),
            ("memory", "2 G", 2_000_000_000, "1.9Gi"),
            ("memory", "0", 0, "0"),
            ("pods", "2k", 2000, "2000"),
        ] {
            assert_eq!(parse(&resource(name), text), Ok(amount));
            assert_eq!(show(&resource(name), amount), shown);
        }
        let long = format!("0.{}1", "0".repeat(60));
        for text in ["", "-1", "1GB", "Gi", "1.2.3", "9Ei", "1m", "１", &long] {
            assert!(parse(&Resource::MEMORY, text).is_err(), "{text}");
        }
    }
}
