//! The nodes on which Slurm could place a request, if they were free.

use indexmap::IndexSet;

use super::{Client, Gres, hostlist};
use crate::diagnostic::Result;
use crate::shape::Request;

impl Client {
    /// The names of the nodes of `partition` that suit `request`. In doubt, a node counts.
    pub fn nodes_for(&self, partition: &str, request: &Request) -> Result<IndexSet<String>> {
        let listing =
            self.ask("sinfo", &["-h", "-N", "-p", partition, "-o", "%N %X %Y %m %f %G"])?;
        Ok(suitable(&listing, request))
    }
}

fn suitable(listing: &str, request: &Request) -> IndexSet<String> {
    let hosts = |option| {
        Some(IndexSet::<String>::from_iter(hostlist::expand(request.option(option)?).ok()?))
    };
    let excluded = hosts("exclude").unwrap_or_default();
    let named = hosts("nodelist").filter(|named| named.len() >= request.nodes as usize);
    let gpus = format!("gpu:{}", request.option("gpus-per-node").unwrap_or("0"));
    let gpus = Gres::gpus(&gpus).next();
    let suits = |line: &str| {
        let [name, sockets, cores, memory, features, gres] =
            Vec::from_iter(line.splitn(6, ' '))[..]
        else {
            return None;
        };
        let number = |text: &str| text.parse::<u64>().unwrap_or(u32::MAX.into());
        let has_gpus = |wanted: Gres| {
            let alike =
                Gres::gpus(gres).filter(|own| wanted.kind.is_none() || own.kind == wanted.kind);
            alike.map(|own| own.count).sum::<u64>() >= wanted.count
        };
        let is_able = number(sockets).saturating_mul(number(cores))
            >= request.cores_per_node().into()
            && request.memory.is_none_or(|asked| number(memory) >= asked.mebibytes())
            && gpus.is_none_or(has_gpus)
            && request.option("constraint").is_none_or(|wanted| may_meet(wanted, features))
            && !excluded.contains(name)
            && named.as_ref().is_none_or(|named| named.contains(name));
        is_able.then(|| name.to_owned())
    };
    listing.lines().filter_map(suits).collect()
}

/// Reads the constraints that sortie writes: `a`, `a|b` and `a&(b|c)`. Any other may be met.
fn may_meet(constraint: &str, features: &str) -> bool {
    let meets = |part: &str| {
        let choices = part.strip_prefix('(').and_then(|it| it.strip_suffix(')'));
        let choices = choices.or((part == constraint || !part.contains('|')).then_some(part));
        let choices = choices.filter(|it| !it.contains(['(', ')', '[', ']', '*', ',', '!']))?;
        Some(choices.split('|').any(|wanted| features.split(',').any(|own| own == wanted)))
    };
    constraint
        .split('&')
        .map(meets)
        .collect::<Option<Vec<_>>>()
        .is_none_or(|all| !all.contains(&false))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_must_have_all_that_the_request_names() {
        let listing = "a 2 20 1000 x,p100 gpu:p100:4\nb 2 28 1000 x,a40 gpu:a40:8(S:0-1)\nc 2 28 9000 (null) (null)";
        let names = |cores_per_rank, option: &str| {
            let request = Request {
                nodes: 1,
                ranks_per_node: 1,
                cores_per_rank,
                options: vec![option.into()],
                ..Request::default()
            };
            String::from_iter(suitable(listing, &request))
        };
        assert_eq!(names(41, "--nodes=1"), "bc");
        assert_eq!(
            [names(1, "--gpus-per-node=4"), names(1, "--gpus-per-node=p100:1")],
            ["ab", "a"]
        );
        assert_eq!(
            [names(1, "--constraint=x&(a40|l40)"), names(1, "--constraint=x&y|z")],
            ["b", "abc"]
        );
        assert_eq!([names(1, "--nodelist=c"), names(1, "--exclude=a,b")], ["c", "c"]);
    }
}
