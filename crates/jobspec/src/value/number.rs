//! HCL's numbers: binary floating point with 512 bits, so whole numbers are exact.

use std::fmt;
use std::rc::Rc;

use num_bigint::BigInt;
use num_rational::BigRational;
use num_traits::{One, Signed, ToPrimitive, Zero};

const PRECISION: u64 = 512;
/// Magnitudes are kept between 2^-1024 and 2^1024.
const MAX_EXPONENT: u64 = 1024;
const MAX_DIGITS: usize = 500;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Number(Rc<BigRational>);

impl Number {
    /// The nearest number; `None` if out of range.
    pub(crate) fn new(exact: BigRational) -> Option<Self> {
        let (above, below) = (exact.numer().bits(), exact.denom().bits());
        if above.abs_diff(below) > MAX_EXPONENT {
            return None;
        }
        let fits = above <= PRECISION && exact.is_integer();
        Some(Self(Rc::new(if fits { exact } else { round(&exact) })))
    }

    /// Reads decimal notation, with an optional sign, fraction and exponent.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        if text.len() > MAX_DIGITS || text.contains('_') || fraction.starts_with(['+', '-']) {
            return None;
        }
        let exponent =
            i32::from(exponent.parse::<i16>().ok()?) - i32::try_from(fraction.len()).ok()?;
        if exponent.unsigned_abs() as usize > 2 * MAX_DIGITS {
            return None;
        }
        let digits: BigInt = format!("{whole}{fraction}").parse().ok()?;
        let scale = BigInt::from(10).pow(exponent.unsigned_abs());
        // Reducing the fraction would take far longer than rounding it.
        Self::new(if exponent < 0 {
            BigRational::new_raw(digits, scale)
        } else {
            (digits * scale).into()
        })
    }

    /// The number that prints as this float does.
    pub(crate) fn from_f64(float: f64) -> Option<Self> {
        Self::parse(&format!("{float:e}"))
    }

    pub(crate) fn exact(&self) -> &BigRational {
        &self.0
    }

    pub(crate) fn to_integer(&self) -> Option<&BigInt> {
        self.0.is_integer().then(|| self.0.numer())
    }

    pub(crate) fn to_i64(&self) -> Option<i64> {
        self.to_integer()?.to_i64()
    }

    pub(crate) fn to_f64(&self) -> f64 {
        self.0.to_f64().unwrap_or(f64::MAX)
    }
}

impl From<i64> for Number {
    fn from(integer: i64) -> Self {
        Self(Rc::new(BigRational::from_integer(integer.into())))
    }
}

fn power_of_ten(exponent: i32) -> BigRational {
    BigRational::from_integer(10.into()).pow(exponent)
}

/// To `PRECISION` bits, ties to even.
fn round(exact: &BigRational) -> BigRational {
    let (numerator, denominator) = (exact.numer().abs(), exact.denom());
    // Scaled by 2^shift, the quotient has some bits to spare.
    let shift = (PRECISION + 2 + denominator.bits()).saturating_sub(numerator.bits());
    let scaled = numerator << shift;
    let (quotient, remainder) = (&scaled / denominator, &scaled % denominator);
    let spare = quotient.bits().saturating_sub(PRECISION).max(1);
    let is_tie = remainder.is_zero() && quotient.trailing_zeros() == Some(spare - 1);
    let rounds_up = quotient.bit(spare - 1) && (!is_tie || quotient.bit(spare));
    let kept = ((quotient >> spare) + u8::from(rounds_up)) << spare;
    let common = kept.trailing_zeros().unwrap_or(shift).min(shift);
    BigRational::new_raw(
        (kept >> common) * exact.numer().signum(),
        BigInt::one() << (shift - common),
    )
}

/// The fewest decimals that read back as the same number, and never an exponent.
impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(integer) = self.to_integer() {
            return integer.fmt(f);
        }
        let magnitude = self.0.abs();
        let digits = |decimals| (&magnitude * power_of_ten(decimals)).round();
        let reads_back =
            |decimals| round(&(digits(decimals) / power_of_ten(decimals))) == magnitude;
        let mut enough = 1;
        while !reads_back(enough) {
            enough *= 2;
        }
        let candidates: Vec<i32> = (enough / 2 + 1..=enough).collect();
        let decimals = candidates[candidates.partition_point(|decimals| !reads_back(*decimals))];
        let width = decimals.unsigned_abs() as usize;
        let padded = format!("{:01$}", digits(decimals).numer(), width + 1);
        let (whole, fraction) = padded.split_at(padded.len() - width);
        let sign = if self.0.is_negative() { "-" } else { "" };
        write!(f, "{sign}{whole}.{fraction}")
    }
}
