//! Where the engine's random numbers come from.

use muster_model::id::AllocId;
use rand::rngs::StdRng;
use rand::{Rng as _, SeedableRng};

/// So many ids of one series are wholly random, and so differ from their first digits on.
const SCATTERED: u32 = 32;
/// The five digits of a short id that still differ within a series.
const VARYING: u32 = 0x000f_ffff;
/// Odd, so that its multiples go through every value of those digits.
const STRIDE: u32 = 0x9_e377;

/// Separate streams, so that asking for a port does not change the ids that follow.
pub struct Rng {
    ids: StdRng,
    ports: StdRng,
}

/// The allocations that one search places.
#[derive(Default)]
pub(crate) struct Series {
    count: u32,
    stem: Option<u32>,
}

impl Rng {
    pub fn new(seed: [u8; 32]) -> Self {
        let mut ids = StdRng::from_seed(seed);
        Self {
            ports: StdRng::from_rng(&mut ids),
            ids,
        }
    }

    pub fn id(&mut self) -> u128 {
        self.ids.random()
    }

    pub(crate) fn port(&mut self) -> u32 {
        self.ports.random()
    }

    /// The rest of a long series share their first three digits. They then lie side by side in the
    /// state's index of ids, of which scattered ones would each have a whole path copied.
    pub(crate) fn allocation_id(&mut self, series: &mut Series) -> AllocId {
        series.count = series.count.wrapping_add(1);
        if series.count <= SCATTERED {
            return AllocId::from_bits(self.id());
        }
        let stem = *series.stem.get_or_insert_with(|| self.ids.random());
        let varying = stem.wrapping_add(series.count.wrapping_mul(STRIDE)) & VARYING;
        let short = u128::from((stem & !VARYING) | varying);
        AllocId::from_bits((short << 96) | (self.id() >> 32))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_long_series_lies_close_together_and_its_short_ids_differ() {
        let (mut rng, mut series) = (Rng::new([7; 32]), Series::default());
        let ids: Vec<_> = (0..5000)
            .map(|_| rng.allocation_id(&mut series).short())
            .collect();
        let distinct =
            |ids: &[String], digits| BTreeSet::from_iter(ids.iter().map(|id| &id[..digits])).len();
        assert_eq!((distinct(&ids, 8), distinct(&ids[32..], 3)), (5000, 1));
        assert!(distinct(&ids[..32], 3) > 28);
    }
}
