//! The first four invariants of queues, which are about entitlement, on random trees.

use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::seeded;
use crate::entitlement::{Portion, Terms, entitle};

struct Tree {
    capacity: u64,
    children: Vec<Vec<usize>>,
    /// Without their children.
    queues: Vec<Terms<'static>>,
}

impl Tree {
    /// Some are in units so large that products need 128 bits.
    fn random(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let (count, unit) = (
            random.random_range(2..14),
            [1, 1, 1_000_003, 1 << 52][random.random_range(0..4)],
        );
        let mut children = vec![Vec::new(); count];
        (1..count).for_each(|id| children[random.random_range(0..id.min(5))].push(id));
        let mut queues: Vec<Terms> = Vec::new();
        let mut promised = vec![0; count];
        for id in (0..count).rev() {
            let below: u64 = children[id].iter().map(|it| promised[*it]).sum();
            let guaranteed = random
                .random_bool(0.5)
                .then(|| below + random.random_range(0..30) * unit);
            promised[id] = guaranteed.unwrap_or(below);
            queues.push(Terms {
                children: None,
                guaranteed,
                max: (id > 0 && random.random_bool(0.3))
                    .then(|| promised[id] + random.random_range(0..60) * unit),
                share: random.random_range(1..5),
                is_static: random.random_bool(0.2),
                demand: random.random_range(0..80) * unit,
            });
        }
        queues.reverse();
        Self {
            capacity: random.random_range(0..250 * unit),
            children,
            queues,
        }
    }

    fn solve(&self) -> Vec<Portion> {
        let terms = self
            .queues
            .iter()
            .zip(&self.children)
            .map(|(terms, children)| Terms {
                children: Some(&children[..]).filter(|it| !it.is_empty()),
                ..*terms
            });
        entitle(&terms.collect::<Vec<_>>(), &[(0, self.capacity)])
    }
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn invariant_1_children_get_all_that_they_can_use_and_no_more(seed: u64) {
        let (tree, portions) = (Tree::random(seed), Tree::random(seed).solve());
        for (id, children) in tree.children.iter().enumerate() {
            prop_assert!(portions[id].entitlement <= tree.queues[id].max.unwrap_or(tree.capacity).min(portions[id].max));
            let sum = |of: fn(&Portion) -> u64| children.iter().map(|it| u128::from(of(&portions[*it]))).sum::<u128>();
            prop_assert_eq!(sum(|it| it.entitlement), sum(|it| it.max).min(portions[id].entitlement.into()));
        }
    }

    #[test]
    fn invariant_2_guarantees_hold_if_the_capacity_covers_them(seed: u64) {
        let mut tree = Tree::random(seed);
        let portions = tree.solve();
        tree.capacity = tree.capacity.max(tree.children[0].iter().map(|it| portions[*it].guaranteed).sum());
        for portion in &tree.solve()[1..] {
            prop_assert!(portion.entitlement >= portion.need.min(portion.guaranteed));
        }
    }

    #[test]
    fn invariant_3_while_one_lacks_no_sibling_has_more_than_its_share(seed: u64) {
        let (tree, portions) = (Tree::random(seed), Tree::random(seed).solve());
        let above = |id: usize| {
            let Portion { entitlement, need, guaranteed, .. } = portions[id];
            i128::from(entitlement.saturating_sub(need.min(guaranteed)))
        };
        let share = |id: usize| i128::from(tree.queues[id].share);
        for siblings in &tree.children {
            for &lacking in siblings.iter().filter(|it| portions[**it].entitlement < portions[**it].need) {
                for &other in siblings {
                    prop_assert!(portions[other].entitlement <= portions[other].need);
                    prop_assert!((above(other) - 1) * share(lacking) <= (above(lacking) + 1) * share(other));
                }
            }
        }
    }

    #[test]
    fn invariant_4_order_is_irrelevant_and_more_demand_never_hurts(seed: u64, more in 1..u64::MAX >> 8) {
        let (mut tree, mut random) = (Tree::random(seed), StdRng::seed_from_u64(!seed));
        let before = tree.solve();

        // The same tree, with its queues met in another order.
        let (mut order, mut open) = (Vec::new(), vec![0]);
        while let Some(id) = open.pop() {
            order.push(id);
            open.extend(&tree.children[id]);
            open.shuffle(&mut random);
        }
        let number = |id: &usize| order.iter().position(|it| it == id).unwrap();
        let renumbered = Tree {
            capacity: tree.capacity,
            children: order.iter().map(|id| tree.children[*id].iter().map(number).collect()).collect(),
            queues: order.iter().map(|id| tree.queues[*id]).collect(),
        };
        prop_assert_eq!(renumbered.solve(), order.iter().map(|id| before[*id]).collect::<Vec<_>>());

        // Each of a level's three steps may round by a unit.
        let leaf = *order.last().unwrap();
        tree.queues[leaf].demand += more >> random.random_range(0..56);
        prop_assert!(tree.solve()[leaf].entitlement + 3 * 5 >= before[leaf].entitlement);
    }
}
