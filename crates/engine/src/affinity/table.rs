//! Values that are found by key once, and by number from then on.

use std::hash::Hash;
use std::ops::{Index, IndexMut};

use foldhash::HashMap;

/// The number of a removed row is given out again.
#[derive(Clone)]
pub(super) struct Table<K, V> {
    numbers: HashMap<K, usize>,
    rows: Vec<Option<(K, V)>>,
    vacant: Vec<usize>,
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self {
            numbers: HashMap::default(),
            rows: Vec::new(),
            vacant: Vec::new(),
        }
    }
}

const IN_USE: &str = "a row is kept for as long as its number is";

impl<K: Clone + Eq + Hash, V> Table<K, V> {
    pub(super) fn len(&self) -> usize {
        self.numbers.len()
    }

    pub(super) fn number(&self, key: &K) -> Option<usize> {
        self.numbers.get(key).copied()
    }

    pub(super) fn key(&self, number: usize) -> &K {
        &self.rows[number].as_ref().expect(IN_USE).0
    }

    /// What the next row will get.
    pub(super) fn next_number(&self) -> usize {
        self.vacant.last().copied().unwrap_or(self.rows.len())
    }

    /// The key must be new.
    pub(super) fn insert(&mut self, key: K, value: V) -> usize {
        let number = self.vacant.pop().unwrap_or_else(|| {
            self.rows.push(None);
            self.rows.len() - 1
        });
        self.numbers.insert(key.clone(), number);
        self.rows[number] = Some((key, value));
        number
    }

    pub(super) fn remove(&mut self, number: usize) {
        if let Some((key, _)) = self.rows[number].take() {
            self.numbers.remove(&key);
            self.vacant.push(number);
        }
    }

    pub(super) fn retain(&mut self, keep: impl Fn(usize, &V) -> bool) {
        for number in 0..self.rows.len() {
            if (self.rows[number].as_ref()).is_some_and(|(_, value)| !keep(number, value)) {
                self.remove(number);
            }
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (usize, &K, &V)> {
        let rows = self.rows.iter().enumerate();
        rows.filter_map(|(number, row)| row.as_ref().map(|(key, value)| (number, key, value)))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (&K, &mut V)> {
        let rows = self.rows.iter_mut().flatten();
        rows.map(|(key, value)| (&*key, value))
    }
}

impl<K, V> Index<usize> for Table<K, V> {
    type Output = V;

    #[inline]
    fn index(&self, number: usize) -> &V {
        &self.rows[number].as_ref().expect(IN_USE).1
    }
}

impl<K, V> IndexMut<usize> for Table<K, V> {
    fn index_mut(&mut self, number: usize) -> &mut V {
        &mut self.rows[number].as_mut().expect(IN_USE).1
    }
}
