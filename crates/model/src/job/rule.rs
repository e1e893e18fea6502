//! Where work must, and where it would rather, run.

use super::schema::blocks;

blocks! {
    pub struct Constraint {
        attribute: String = "LTarget",
        value: String = "RTarget",
        operator: String = "Operand",
    }

    pub struct Affinity {
        attribute: String = "LTarget",
        value: String = "RTarget",
        operator: String = "Operand",
        weight: Option<i8> = "Weight" -> i8 = 50,
    }

    pub struct Spread {
        attribute: String = "Attribute",
        weight: Option<i8> = "Weight" -> i8 = 50,
        targets: Vec<SpreadTarget> = "SpreadTarget" as "target",
    }

    pub struct SpreadTarget {
        value: String = "Value" [Label],
        percent: u8 = "Percent",
    }
}

/// The text under which an evaluation counts the nodes that this constraint ruled out.
impl std::fmt::Display for Constraint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} {}", self.attribute, self.operator, self.value)
    }
}
