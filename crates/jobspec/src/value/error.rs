//! Why a value does not suit the place where it is used.

use std::rc::Rc;

use muster_model::time::InvalidSpan;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ValueError {
    #[error("expected {0}")]
    Expected(&'static str),
    #[error("expected {wanted}, found {found}")]
    WrongType {
        wanted: &'static str,
        found: &'static str,
    },
    /// The text is not quoted, as it may be a secret.
    #[error("expected {wanted}, found a string that is not one")]
    WrongText { wanted: &'static str },
    #[error("expected {wanted}, found {reference}, which is not defined here and so stays text")]
    NotYetKnown {
        wanted: &'static str,
        reference: Rc<str>,
    },
    #[error("expected a whole number of 64 bits, found {0}")]
    NotAnInteger(f64),
    #[error("a number is out of range")]
    Unrepresentable,
    #[error("{number} is not between {min} and {max}")]
    OutOfRange { number: i64, min: i128, max: i128 },
    #[error(transparent)]
    Duration(#[from] InvalidSpan),
    #[error("index {index} is outside a list of {length}")]
    NoSuchIndex { index: i64, length: usize },
    #[error("there is no key {0:?}")]
    NoSuchKey(Rc<str>),
    #[error("{0} cannot be indexed")]
    NotIndexable(&'static str),
    #[error("the values must all be of one type")]
    MixedTypes,
    #[error("expected {wanted} elements, found {found}")]
    WrongLength { wanted: usize, found: usize },
    #[error("attribute {0:?} is required")]
    MissingAttribute(Rc<str>),
    #[error("attribute {0:?}: {1}")]
    InAttribute(Rc<str>, Box<ValueError>),
    #[error("invalid {0}: {1}")]
    InSetting(String, Box<ValueError>),
    #[error("invalid value for variable {0:?}: {1}")]
    InVariable(String, Box<ValueError>),
}
