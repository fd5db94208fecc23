//! The options of `sbatch` and `srun`, read as their `getopt_long` reads them.

use std::ops::Range;

use crate::shape::{Memory, TimeLimit};

// From Slurm 20.11 to 26.05. `=` needs a value, `?` may have one, and `/X` gives the short form.
const COMMON: &str = "account=/A acctg-freq= bb= bbf= begin=/b chdir=/D cluster-constraint= \
    clusters=/M comment= constraint=/C container= container-id= context= contiguous core-spec=/S \
    cores-per-socket= cpu-freq= cpus-per-gpu= cpus-per-task=/c deadline= delay-boot= \
    dependency=/d distribution=/m error=/e exclude=/x exclusive? export= extra= \
    extra-node-info=/B gid= gpu-bind= gpu-freq= gpus=/G gpus-per-node= gpus-per-socket= \
    gpus-per-task= gres= gres-flags= help/h hint= hold/H input=/i job-name=/J licenses=/L \
    mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu= mincpus= network= \
    nice? no-kill?/k nodefile=/F nodelist=/w nodes=/N ntasks=/n ntasks-per-core= ntasks-per-gpu= \
    ntasks-per-node= ntasks-per-socket= ntasks-per-tres= oom-kill-step? open-mode= output=/o \
    overcommit/O oversubscribe/s partition=/p power= prefer= priority= profile= propagate? qos=/q \
    quiet/Q reboot reservation= resv-ports? segment= signal= sockets-per-node= spread-job stepmgr \
    switches= test-only thread-spec= threads-per-core= time=/t time-min= tmp= tres-bind= \
    tres-per-task= uid= usage use-min-nodes verbose/v version/V wckey= cluster= tasks-per-node= \
    consolidate-segments container-type= mem-update= resources= spread-segments";
const SBATCH: &str = "array=/a batch= export-file= get-user-env? ignore-pbs kill-on-invalid-dep= \
    no-requeue parsable requeue? wait/W wait-all-nodes= wrap=";
const SRUN: &str = "accel-bind= bcast? bcast-exclude= compress? cpu-bind= disable-status/X epilog= \
    exact external-launcher? het-group= immediate?/I interactive jobid= kill-on-bad-exit?/K label/l \
    mpi= msg-timeout= multi-prog no-allocate/Z overlap? preserve-env/E prolog= pty? \
    quit-on-interrupt relative=/r send-libs? slurmd-debug= task-epilog= task-prolog= threads=/T \
    unbuffered/u wait=/W wait-for-children whole x11? cpu_bind= pack-group= async ignore-signals= \
    parsable treewidth=";
const OLD_NAMES: [(&str, &str); 4] = [
    ("cluster", "clusters"),
    ("tasks-per-node", "ntasks-per-node"),
    ("cpu_bind", "cpu-bind"),
    ("pack-group", "het-group"),
];

/// The variables that beat a script's directives, of those that shape a job.
pub const OPTION_VARIABLES: [(&str, &str); 17] = [
    ("SBATCH_ACCOUNT", "account"),
    ("SBATCH_ARRAY_INX", "array"),
    ("SBATCH_CLUSTERS", "clusters"),
    ("SBATCH_CONSTRAINT", "constraint"),
    ("SBATCH_CPUS_PER_GPU", "cpus-per-gpu"),
    ("SBATCH_EXCLUSIVE", "exclusive"),
    ("SBATCH_GPUS", "gpus"),
    ("SBATCH_GPUS_PER_NODE", "gpus-per-node"),
    ("SBATCH_GPUS_PER_TASK", "gpus-per-task"),
    ("SBATCH_GRES", "gres"),
    ("SBATCH_JOB_NAME", "job-name"),
    ("SBATCH_MEM_PER_CPU", "mem-per-cpu"),
    ("SBATCH_MEM_PER_GPU", "mem-per-gpu"),
    ("SBATCH_MEM_PER_NODE", "mem"),
    ("SBATCH_PARTITION", "partition"),
    ("SBATCH_QOS", "qos"),
    ("SBATCH_TIMELIMIT", "time"),
];

/// The command whose options are read.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Tool {
    Sbatch,
    Srun,
}

#[derive(Clone, Copy)]
struct KnownOption {
    name: &'static str,
    short: Option<char>,
    /// `=`, `?` or neither.
    value: Option<char>,
}

/// What some words of a command line turned out to be.
#[derive(Debug, Clone, PartialEq)]
pub struct Argument {
    pub words: Range<usize>,
    pub meaning: OptionMeaning,
}

/// What Slurm makes of one option.
#[derive(Debug, Clone, PartialEq)]
pub enum OptionMeaning {
    /// An option, under its present long name. The value is empty where none is given.
    Option { name: &'static str, value: String },
    /// A long option that only a site's plugin could know.
    Unknown(String),
    /// What Slurm refuses whatever its plugins, with the reason.
    Refused(String),
    /// The word is no option. For `srun` it starts the command.
    Plain,
}

impl Tool {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sbatch => "sbatch",
            Self::Srun => "srun",
        }
    }

    fn known(self) -> impl Iterator<Item = KnownOption> {
        let own = if self == Self::Sbatch { SBATCH } else { SRUN };
        COMMON.split(' ').chain(own.split(' ')).map(|entry| {
            let (long, short) = entry.split_once('/').unwrap_or((entry, ""));
            let name = long.trim_end_matches(['=', '?']);
            let value = long[name.len()..].chars().next();
            KnownOption { name, short: short.chars().next(), value }
        })
    }

    pub fn long_names(self) -> impl Iterator<Item = &'static str> {
        self.known().map(|known| known.name)
    }

    /// Reads the option at `words[start]`. A cluster of short options gives several.
    pub fn read(self, words: &[impl AsRef<str>], start: usize) -> Vec<Argument> {
        let word = words[start].as_ref();
        let alone = |meaning| Argument { words: start..start + 1, meaning };
        let refused = |why: String| alone(OptionMeaning::Refused(why));
        let with_value = |known: KnownOption, attached: Option<&str>| {
            let name = present_name(known.name);
            let option = |value: &str| OptionMeaning::Option { name, value: value.to_owned() };
            match (known.value, attached, words.get(start + 1)) {
                (None, Some(_), _) => refused(format!("`--{name}` takes no value")),
                (Some('='), None, None) => refused(format!("`--{name}` needs a value")),
                (Some('='), None, Some(next)) => {
                    Argument { words: start..start + 2, meaning: option(next.as_ref()) }
                }
                _ => alone(option(attached.unwrap_or(""))),
            }
        };
        if let Some(long) = word.strip_prefix("--").filter(|long| !long.is_empty()) {
            let (written, attached) =
                long.split_once('=').map_or((long, None), |(a, b)| (a, Some(b)));
            return vec![
                self.find(written).map_or_else(alone, |known| with_value(known, attached)),
            ];
        }
        let Some(letters) = word.strip_prefix('-').filter(|it| !["", "-"].contains(it)) else {
            return vec![alone(OptionMeaning::Plain)];
        };
        let mut arguments = Vec::new();
        for (offset, letter) in letters.char_indices() {
            let Some(known) = self.known().find(|known| known.short == Some(letter)) else {
                return vec![refused(format!("there is no option `-{letter}`"))];
            };
            let rest =
                Some(&letters[offset + 1..]).filter(|it| !it.is_empty() && known.value.is_some());
            arguments.push(with_value(known, rest));
            if known.value.is_some() {
                break;
            }
        }
        arguments
    }

    fn find(self, written: &str) -> Result<KnownOption, OptionMeaning> {
        if let Some(exact) = self.known().find(|known| known.name == written) {
            return Ok(exact);
        }
        let fitting = Vec::from_iter(self.known().filter(|it| it.name.starts_with(written)));
        match fitting[..] {
            [] => Err(OptionMeaning::Unknown(written.to_owned())),
            [only] => Ok(only),
            _ => {
                let names = Vec::from_iter(fitting.iter().map(|it| format!("`--{}`", it.name)));
                let why = format!("`--{written}` could be {}", names.join(" or "));
                Err(OptionMeaning::Refused(why))
            }
        }
    }
}

fn present_name(name: &'static str) -> &'static str {
    OLD_NAMES.iter().find(|(old, _)| *old == name).map_or(name, |(_, present)| present)
}

/// A whole number, as in `--ntasks`.
pub fn count(value: &str) -> Option<u32> {
    value.parse().ok()
}

/// The fewest and the most nodes of `--nodes`.
pub fn node_range(value: &str) -> Option<(u32, u32)> {
    let number = |text: &str| match (text.strip_suffix(['k', 'K']), text.strip_suffix(['m', 'M'])) {
        (Some(thousands), _) => count(thousands)?.checked_mul(1 << 10),
        (_, Some(millions)) => count(millions)?.checked_mul(1 << 20),
        _ => count(text),
    };
    // From 23.02 it may also be a list of sizes, or a range with a step.
    let value = match value.split_once(':') {
        Some((range, step)) => count(step).and(Some(range)).filter(|it| it.contains('-'))?,
        None => value,
    };
    let value = value.strip_prefix('-').map_or(value.to_owned(), |most| format!("1-{most}"));
    let sizes = value.split(['-', ',']).map(number);
    let sizes: Vec<u32> = sizes.collect::<Option<_>>()?;
    if value.contains(',') {
        return Some((*sizes.iter().min()?, *sizes.iter().max()?));
    }
    Some((*sizes.first()?, *sizes.last()?)).filter(|(fewest, most)| fewest <= most)
}

/// A time limit. Slurm lets the days before the `-` be left out, or the hours after it.
pub fn time(value: &str) -> Option<TimeLimit> {
    match value.split_once('-') {
        Some(("", "" | "1")) => None,
        Some(("", _)) => TimeLimit::from_slurm(&format!("0{value}")),
        Some((_, "")) => TimeLimit::from_slurm(&format!("{value}0")),
        _ => TimeLimit::from_slurm(value),
    }
}

/// Slurm takes whole numbers only, and fewer units than sortie's own flags.
pub fn memory(value: &str) -> Option<Memory> {
    let value = value.strip_prefix('+').unwrap_or(value);
    let unit = value.trim_start_matches(|c: char| c.is_ascii_digit()).to_ascii_lowercase();
    let units = ["", "k", "m", "g", "t", "kb", "mb", "gb", "tb"];
    units.contains(&unit.as_str()).then(|| value.parse().ok())?
}

/// The type and the number in a GPU option, such as `4`, `a100:4`, `a100=4` or `a40:1,l40:1`.
pub fn gpus(value: &str) -> Option<(Option<&str>, u32)> {
    let mut found = (None, 0u32);
    for part in value.split(',') {
        let (kind, number) = match part.rsplit_once([':', '=']) {
            Some((kind, number)) => (Some(kind), count(number)?),
            None if part.contains(char::is_alphabetic) => (Some(part), 1),
            None => (None, count(part)?),
        };
        found = (found.0.or(kind), found.1.saturating_add(number));
    }
    Some(found)
}

/// The GPUs among the resources of `--gres`, as `gpus` takes them.
pub fn gpus_in_gres(value: &str) -> Option<&str> {
    value.split(',').find_map(|resource| {
        match resource.trim_start_matches("gres/").trim_start_matches("gres:") {
            "gpu" => Some("1"),
            other => other.strip_prefix("gpu")?.strip_prefix([':', '=']),
        }
    })
}

/// The CPUs among the resources of `--tres-per-task`.
pub fn cpus_in_tres(value: &str) -> Option<&str> {
    value.split(',').find_map(|resource| resource.strip_prefix("cpu")?.strip_prefix([':', '=']))
}

/// What Slurm wants instead, if it refuses this value.
pub fn wanted_instead(name: &str, value: &str) -> Option<&'static str> {
    let is_one_of = |words: &[&str]| words.iter().any(|word| value.eq_ignore_ascii_case(word));
    let (valid, wanted) = match name {
        "nodes" => (node_range(value).is_some(), "a number, or a range such as `2-4`"),
        "ntasks" | "cpus-per-task" | "ntasks-per-node" | "cpus-per-gpu" | "ntasks-per-gpu"
        | "threads-per-core" => (count(value).is_some_and(|n| n > 0), "a whole number above 0"),
        "mem" | "mem-per-cpu" | "mem-per-gpu" => {
            (memory(value).is_some(), "a whole number with K, M, G or T, such as `1500M`")
        }
        "time" | "time-min" => (
            time(value).is_some() || is_one_of(&["-1", "infinite", "unlimited"]),
            "minutes, `HH:MM:SS` or `D-HH:MM:SS`",
        ),
        "gpus" | "gpus-per-node" | "gpus-per-task" => {
            (gpus(value).is_some(), "a number, or `TYPE:NUMBER`")
        }
        "gres" => (
            !value.split(',').any(|it| it.starts_with("gpus:")),
            "`gpu:NUMBER` or `gpu:TYPE:NUMBER`",
        ),
        "exclusive" => (
            is_one_of(&["", "user", "mcs", "topo", "exclusive", "oversubscribe"]),
            "no value, or `user`, `mcs` or `topo`",
        ),
        _ => return None,
    };
    (!valid).then_some(wanted)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first(tool: Tool, line: &str) -> Vec<OptionMeaning> {
        let words: Vec<&str> = line.split(' ').collect();
        tool.read(&words, 0).into_iter().map(|argument| argument.meaning).collect()
    }

    fn option(name: &'static str, value: &str) -> OptionMeaning {
        OptionMeaning::Option { name, value: value.into() }
    }

    #[test]
    fn every_spelling_gives_the_long_name() {
        for line in ["-N4", "-N 4", "--nodes 4", "--nodes=4"] {
            assert_eq!(first(Tool::Sbatch, line), [option("nodes", "4")]);
        }
        assert_eq!(first(Tool::Sbatch, "--tasks=2"), [option("ntasks-per-node", "2")]);
        assert_eq!(first(Tool::Sbatch, "--gpus-per-n 8"), [option("gpus-per-node", "8")]);
        assert_eq!(first(Tool::Srun, "--exclusive app"), [option("exclusive", "")]);
        let cluster = [option("label", ""), option("unbuffered", ""), option("ntasks", "2")];
        assert_eq!(first(Tool::Srun, "-lun 2"), cluster);
    }

    #[test]
    fn tells_refused_options_from_those_of_plugins() {
        assert_eq!(first(Tool::Sbatch, "--uenv=x"), [OptionMeaning::Unknown("uenv".into())]);
        for line in ["--node=1", "--hold=1", "--time", "-Y"] {
            assert!(matches!(first(Tool::Sbatch, line)[..], [OptionMeaning::Refused(_)]), "{line}");
        }
    }

    #[test]
    fn reads_gpu_counts() {
        assert_eq!(gpus_in_gres("nvme:10,gpu:2080ti:2").and_then(gpus), Some((Some("2080ti"), 2)));
        assert_eq!(gpus_in_gres("gpu").and_then(gpus), Some((None, 1)));
        assert_eq!(gpus_in_gres("gres/gpu:a40=2").and_then(gpus), Some((Some("a40"), 2)));
        assert_eq!(gpus_in_gres("gpumem:16g"), None);
    }
}
