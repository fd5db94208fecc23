//! Slurm's lists of hosts, such as `nid[001-003,007],login1`.

use indexmap::IndexMap;

use crate::diagnostic::{Error, Result};

/// Several times the nodes of the largest machine.
const MOST_HOSTS: usize = 1 << 20;

/// Every host of the list, in its order.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut hosts = Vec::new();
    let mut inside = false;
    let ends_a_name = |c: char| {
        inside = (inside || c == '[') && c != ']';
        !inside && (c == ',' || c.is_whitespace())
    };
    for pattern in list.split(ends_a_name).filter(|pattern| !pattern.is_empty()) {
        let names = expand_pattern(pattern, MOST_HOSTS.saturating_sub(hosts.len()));
        hosts.extend(names.ok_or_else(|| {
            let shown = &pattern[..pattern.floor_char_boundary(80)];
            Error::new(format!("`{shown}` is not a list of at most {MOST_HOSTS} hosts"))
                .hint("write it as Slurm does, such as nid[001-003,007]")
        })?);
    }
    Ok(hosts)
}

fn expand_pattern(pattern: &str, room: usize) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while let Some((prefix, tail)) = rest.split_once('[') {
        let (inside, tail) = tail.split_once(']')?;
        let mut numbers = Vec::new();
        for range in inside.split(',') {
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            let width = low.len();
            let (low, high) = (low.parse::<usize>().ok()?, high.parse::<usize>().ok()?);
            let count = high.checked_sub(low)?.checked_add(numbers.len() + 1)?;
            if count.checked_mul(names.len())? > room || names[0].len() + prefix.len() + width > 255
            {
                return None;
            }
            numbers.extend((low..=high).map(|number| format!("{prefix}{number:0width$}")));
        }
        names = names
            .iter()
            .flat_map(|name| numbers.iter().map(move |number| format!("{name}{number}")))
            .collect();
        rest = tail;
    }
    let is_name = !rest.contains(']') && rest.len() <= 255;
    is_name.then(|| names.into_iter().map(|name| name + rest).collect())
}

/// The hosts as one list, those with the same stem together and in rising order.
pub fn fold<S: AsRef<str>>(hosts: impl IntoIterator<Item = S>) -> String {
    // The flag tells a stem from a whole name that ends in no number.
    let mut stems: IndexMap<(String, bool), Vec<(usize, u64)>> = IndexMap::new();
    for host in hosts {
        let host = host.as_ref();
        let stem = host.trim_end_matches(|c: char| c.is_ascii_digit());
        match host[stem.len()..].parse() {
            Ok(number) => {
                let width = host.len() - stem.len();
                stems.entry((stem.to_owned(), true)).or_default().push((width, number));
            }
            Err(_) => drop(stems.entry((host.to_owned(), false)).or_default()),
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
            let hosts = expand(list).unwrap();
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
        for list in ["n[1-", "n[3-1]", "n[a]", "n1]", "n[0-99999999999]", "a[0-9999]b[0-9999]"] {
            assert!(expand(list).is_err(), "{list}");
        }
    }
}
