//! Slurm's lists of hosts, such as `nid[001-003,007],login1`.

use indexmap::IndexMap;

use crate::diagnostic::Result;
use crate::node::number_range;

/// Several times the nodes of the largest machine.
const MOST_HOSTS: usize = 1 << 20;
/// The most digits in a number, with its padding. A whole host name has no more characters.
const LONGEST_NUMBER: usize = 255;

/// Every host of the list, in its order. A name is made only when it is asked for.
pub fn expand(list: &str) -> Result<impl Iterator<Item = String>> {
    let mut inside = false;
    let ends_a_name = |c: char| {
        inside = (inside || c == '[') && c != ']';
        !inside && (c == ',' || c.is_whitespace())
    };
    let mut patterns = Vec::new();
    let mut room = MOST_HOSTS;
    for text in list.split(ends_a_name).filter(|text| !text.is_empty()) {
        let pattern = Pattern::read(text, room).ok_or_else(|| {
            let shown = &text[..text.floor_char_boundary(80)];
            error!("`{shown}` is not a list of at most {MOST_HOSTS} hosts")
                .hint("write it as Slurm does, such as nid[001-003,007]")
        })?;
        room -= pattern.hosts;
        patterns.push(pattern);
    }
    Ok(patterns.into_iter().flat_map(|it| (0..it.hosts).map(move |index| it.host(index))))
}

/// Such as `r[1-2]n[01-04]-ib`.
struct Pattern<'a> {
    /// The text before each bracket, and the numbers in it with their widths.
    brackets: Vec<(&'a str, Vec<(u64, usize)>)>,
    end: &'a str,
    hosts: usize,
}

impl<'a> Pattern<'a> {
    fn read(text: &'a str, room: usize) -> Option<Self> {
        let mut pattern = Self { brackets: Vec::new(), end: text, hosts: 1 };
        while let Some((before, rest)) = pattern.end.split_once('[') {
            let (inside, rest) = rest.split_once(']').filter(|_| !before.contains(']'))?;
            let mut numbers = Vec::new();
            for item in inside.split(',') {
                let width = item.find('-').unwrap_or(item.len());
                let range = number_range::<u64>(item).filter(|_| width <= LONGEST_NUMBER)?;
                let left = room / pattern.hosts - numbers.len();
                (range.end() - range.start() < left as u64).then_some(())?;
                numbers.extend(range.map(|number| (number, width)));
            }
            (pattern.hosts, pattern.end) = (pattern.hosts * numbers.len(), rest);
            pattern.brackets.push((before, numbers));
        }
        (room > 0 && !pattern.end.contains(']')).then_some(pattern)
    }

    fn host(&self, index: usize) -> String {
        let mut stride = self.hosts;
        let part = |(before, numbers): &(&str, Vec<(u64, usize)>)| {
            stride /= numbers.len();
            let (number, width) = numbers[index / stride % numbers.len()];
            format!("{before}{number:0width$}")
        };
        self.brackets.iter().map(part).collect::<String>() + self.end
    }
}

/// The hosts as one list, those with the same stem together and in rising order.
pub fn fold<S: AsRef<str>>(hosts: impl IntoIterator<Item = S>) -> String {
    // The flag tells a stem from a whole name that ends in no number.
    let mut stems: IndexMap<(String, bool), Vec<(usize, u64)>> = IndexMap::new();
    for host in hosts {
        let host = host.as_ref();
        let stem = host.trim_end_matches(|c: char| c.is_ascii_digit());
        match host[stem.len()..].parse() {
            Ok(number) if host.len() - stem.len() <= LONGEST_NUMBER => {
                let width = host.len() - stem.len();
                stems.entry((stem.to_owned(), true)).or_default().push((width, number));
            }
            _ => drop(stems.entry((host.to_owned(), false)).or_default()),
        }
    }
    let folded = stems.into_iter().map(|((stem, _), mut numbers)| {
        numbers.sort_unstable();
        numbers.dedup();
        let written = |&(width, number): &(usize, u64)| format!("{number:0width$}");
        let follows = |&(width, number): &(usize, u64), next: &(usize, u64)| {
            written(&(width, number.saturating_add(1))) == written(next)
        };
        let runs = numbers.chunk_by(follows).map(|run| match run {
            [first, .., last] => format!("{}-{}", written(first), written(last)),
            _ => written(&run[0]),
        });
        let runs = runs.collect::<Vec<_>>().join(",");
        if numbers.len() > 1 { format!("{stem}[{runs}]") } else { stem + &runs }
    });
    folded.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::host::{Command, Environment};

    #[test]
    fn agrees_with_scontrol() {
        let folder = tempfile::tempdir().unwrap();
        let configuration = folder.path().join("slurm.conf");
        std::fs::write(&configuration, "ClusterName=none\nSlurmctldHost=localhost\n").unwrap();
        let by_scontrol = |list: &str| {
            let printed = Command::new("scontrol", &Environment::of_this_process())
                .env("SLURM_CONF", &configuration)
                .args(["show", "hostnames", list])
                .read(Duration::from_secs(60));
            printed.unwrap().lines().map(str::to_owned).collect::<Vec<_>>()
        };
        for list in
            ["nid[005001-005003,007977],login", "n[8-11],g[098-101]", "r[1-2]n[01-02]", "a1"]
        {
            let hosts = Vec::from_iter(expand(list).unwrap());
            assert_eq!(hosts, by_scontrol(list));
            assert_eq!(by_scontrol(&fold(&hosts)), hosts);
        }
    }

    #[test]
    fn folds_in_order() {
        assert_eq!(fold(["n10", "n9", "gpu", "n2", "n9", "n011"]), "n[2,9-10,011],gpu");
    }

    #[test]
    fn refuses_what_is_malformed_or_vast() {
        assert_eq!(expand("a[1-1024]b[1-1024]").unwrap().nth(1025).unwrap(), "a2b2");
        let vast = ["n[0-99999999999]", "a[0-9999]b[0-9999]", "a[1-1024]b[1-1024],c"];
        for list in ["n[1-", "n[3-1]", "n[a]", "n1]", "n]1[1]"].into_iter().chain(vast) {
            assert!(expand(list).is_err(), "{list}");
        }
    }
}
