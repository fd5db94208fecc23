//! Job scripts, Slurm's options, lists and topologies.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use super::{SCRATCH, accepted, as_file};
use crate::check::{self, CheckContext};
use crate::host::Environment;
use crate::node::{CpuSet, hwloc};
use crate::place::{Demand, Grant, RankPlacement, Survey, judge, plan};
use crate::profiler::RankRange;
use crate::recipe::{Bind, StopSignal};
use crate::report::{NodePicture, survey_text};
use crate::shape::{Memory, Shape, TimeLimit};
use crate::site::{Config, Site, SiteCatalogue};
use crate::slurm::directives::Directives;
use crate::slurm::options::{self, OptionMeaning, Tool};
use crate::slurm::{Version, directives, hostlist};

thread_local! {
    static SITES: [Site; 4] = {
        let catalogue = SiteCatalogue::open(&Config::default(), &Environment::default(), "/".as_ref(), &[]);
        ["lumi", "klone", "delta", "adastra"].map(|name| catalogue.load(name).unwrap())
    };
}

/// Through all the rules, on the first site that it names. With no `PATH`, no process starts.
pub fn script(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let checked = SITES.with(|sites| {
        let setting = CheckContext {
            site: sites.iter().find(|site| text.contains(&site.name)).unwrap_or(&sites[0]),
            environment: &Environment::default(),
            folders: vec![SCRATCH.with(|folder| folder.path().into())],
            sbatch: &[],
            is_here: false,
            run_folder: None,
            tries_submission: false,
        };
        check::script("job.sh", &text, &setting)
    });
    for finding in &checked.findings {
        assert!(finding.line <= Some(text.split(['\n', '\r']).count()), "{finding:?}");
        assert!(!finding.render().is_empty());
    }
    checked.reading.launches.iter().any(|launch| launch.launcher.is_some())
}

pub fn options(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let option = format!("--comment={}", text.lines().next().unwrap_or_default());
    let written = Directives::read(&directives(std::slice::from_ref(&option)));
    assert_eq!(Vec::from_iter(written.groups.concat().iter().map(|it| &it.text)), [&option]);

    let directives = Directives::read(&text);
    assert!(directives.refused.iter().all(|(span, _)| text.get(span.clone()).is_some()));
    let mut understood = false;
    for (words, tool) in
        directives.groups.iter().flat_map(|it| [(it, Tool::Sbatch), (it, Tool::Srun)])
    {
        assert!(words.iter().all(|word| text[word.span.clone()].len() >= word.text.len()));
        for argument in (0..words.len()).flat_map(|start| tool.read(words, start)) {
            assert!(!words[argument.words].is_empty());
            if let OptionMeaning::Option { name, value } = argument.meaning {
                understood |= options::wanted_instead(name, &value).is_none();
                options::gpus_in_gres(&value).and_then(options::gpus);
            }
        }
    }
    understood
}

/// Each line is tried as every kind of value, and what is read must read the same once written.
pub fn lists(input: &[u8]) -> bool {
    fn read<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(text: &str) -> Option<T> {
        let value: T = text.parse().ok()?;
        assert_eq!(value.to_string().parse::<T>().unwrap(), value);
        Some(value)
    }
    let understands = |text: &str| {
        let cpus = [read::<CpuSet>(text), CpuSet::from_mask(text).ok()];
        for cpus in cpus.iter().flatten() {
            assert_eq!(CpuSet::from_mask(&cpus.to_mask()).unwrap(), *cpus);
        }
        let time = read::<TimeLimit>(text).inspect(|time| {
            assert_eq!(TimeLimit::from_slurm(&time.to_slurm()).unwrap().minutes(), time.minutes());
        });
        let kinds = [
            cpus[0].is_some(),
            time.is_some(),
            read::<Memory>(text).is_some(),
            read::<Version>(text).is_some(),
            read::<Bind>(text).is_some(),
            read::<StopSignal>(text).is_some(),
            text.parse::<RankRange>().is_ok(),
            hosts(text).is_some(),
        ];
        kinds.contains(&true)
    };
    String::from_utf8_lossy(input).lines().take(4).filter(|line| understands(line)).count() > 0
}

fn hosts(list: &str) -> Option<()> {
    let sorted = |mut hosts: Vec<String>| {
        hosts.sort_unstable();
        hosts.dedup();
        hosts
    };
    let hosts = Vec::from_iter(hostlist::expand(list).ok()?.take(200));
    let again = hostlist::expand(&hostlist::fold(&hosts)).unwrap().collect();
    assert_eq!(sorted(again), sorted(hosts));
    list.contains('[').then_some(())
}

/// hwloc's XML, through the planner to the picture; or the lines of `where --raw`, to the verdict.
pub fn topology(input: &[u8]) -> bool {
    if !input.starts_with(b"<") {
        return accepted(Survey::read(input)).is_some_and(|it| !survey_text(&it, true).is_empty());
    }
    let Some(node) = accepted(hwloc::read(&as_file("node.xml", input))) else { return false };
    let grant = Grant::whole(&node);
    let demand = Demand::filling(&Shape::default(), &node, &grant);
    let Some(ranks) = accepted(plan(&node, &grant, demand)) else { return false };
    assert!(ranks.iter().all(|rank| !rank.cpus.is_empty() && rank.cpus.is_subset(&grant.cpus)));
    let findings = judge(&node, &grant, &RankPlacement::of_plan(&ranks));
    assert!(findings.iter().all(|finding| finding.rule != "shared-core"), "{findings:?}");
    let picture = NodePicture::new(&node, &grant.cpus, &ranks);
    !picture.text().is_empty() && !picture.svg("node").is_empty()
}
