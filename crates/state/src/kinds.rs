//! The names of the commands, as they are stored. Servers of different releases compare them.

use strum::VariantNames;

use crate::{AccessCommand, Command, DispatchCommand, Revision, TrustCommand, VolumeCommand};

/// The variants of the enum that a command wraps, if it wraps one.
fn inner_variants(command: &str) -> &'static [&'static str] {
    match command {
        "Access" => AccessCommand::VARIANTS,
        "AdoptRevision" => Revision::VARIANTS,
        "Dispatch" => DispatchCommand::VARIANTS,
        "Trust" => TrustCommand::VARIANTS,
        "Volume" => VolumeCommand::VARIANTS,
        _ => &[],
    }
}

impl Command {
    /// Each variant, and as `Outer.Inner` each variant of an enum that one wraps.
    pub fn kinds() -> Vec<String> {
        let with_inner = |outer: &&'static str| {
            let outer = *outer;
            let inner = inner_variants(outer).iter();
            inner
                .map(move |inner| format!("{outer}.{inner}"))
                .chain([outer.to_owned()])
        };
        Self::VARIANTS.iter().flat_map(with_inner).collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The names that serde offers in place of the variant `?`. None if `command` has no enum there.
    fn stored_names(command: Value) -> Vec<String> {
        let error = serde_json::from_value::<Command>(command).err();
        let message = error.map(|error| error.to_string()).unwrap_or_default();
        let offered = message
            .strip_prefix("unknown variant `?`")
            .unwrap_or_default();
        offered
            .split('`')
            .skip(1)
            .step_by(2)
            .map(str::to_owned)
            .collect()
    }

    /// Fails for a variant that serde renames, and for a wrapped enum that [`inner_variants`] lacks.
    #[test]
    fn the_kinds_are_the_stored_names() {
        assert_eq!(stored_names(json!("?")), Command::VARIANTS);
        for outer in Command::VARIANTS {
            assert_eq!(
                stored_names(json!({*outer: "?"})),
                inner_variants(outer),
                "{outer}"
            );
        }
        assert!(Command::kinds().contains(&"AdoptRevision.Second".to_owned()));
    }
}
