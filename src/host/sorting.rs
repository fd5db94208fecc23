//! Stable sorts that share one copy of the algorithm.
//!
//! The standard library's sorts are compiled anew for each closure, at about 6 kB each.

use std::cmp::Ordering;

/// What `sort_by`, `sort_by_key` and `sort_by_cached_key` do, in far less code.
pub trait Sorting<T> {
    fn order_by(&mut self, compare: impl FnMut(&T, &T) -> Ordering);

    fn order_by_key<K: Ord>(&mut self, mut key: impl FnMut(&T) -> K) {
        self.order_by(|a, b| key(a).cmp(&key(b)));
    }

    /// Computes each key only once.
    fn order_by_cached_key<K: Ord>(&mut self, key: impl FnMut(&T) -> K);
}

impl<T> Sorting<T> for [T] {
    fn order_by(&mut self, mut compare: impl FnMut(&T, &T) -> Ordering) {
        for (a, b) in swaps(self.len(), &mut |a, b| compare(&self[a], &self[b])) {
            self.swap(a, b);
        }
    }

    fn order_by_cached_key<K: Ord>(&mut self, key: impl FnMut(&T) -> K) {
        if self.len() < 2 {
            return;
        }
        let keys = Vec::from_iter(self.iter().map(key));
        for (a, b) in swaps(keys.len(), &mut |a, b| keys[a].cmp(&keys[b])) {
            self.swap(a, b);
        }
    }
}

/// The swaps that sort `count` items, which `compare` knows by their places before any swap.
#[inline(never)]
fn swaps(count: usize, compare: &mut dyn FnMut(usize, usize) -> Ordering) -> Vec<(usize, usize)> {
    let mut sources = Vec::from_iter(0..count);
    sources.sort_by(|a, b| compare(*a, *b));
    let mut swaps = Vec::new();
    for start in 0..count {
        let mut place = start;
        loop {
            let source = std::mem::replace(&mut sources[place], place);
            if source == start {
                break;
            }
            swaps.push((place, source));
            place = source;
        }
    }
    swaps
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn the_order_is_that_of_a_stable_sort(keys in proptest::collection::vec(0..9u8, 0..70)) {
            let items = Vec::from_iter(keys.into_iter().enumerate());
            let [mut expected, mut plain, mut cached] = [items.clone(), items.clone(), items];
            expected.sort_by_key(|(_, key)| *key);
            plain.order_by_key(|(_, key)| *key);
            cached.order_by_cached_key(|(_, key)| *key);
            assert_eq!([&plain, &cached], [&expected; 2]);
        }
    }
}
