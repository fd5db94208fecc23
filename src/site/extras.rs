//! The options that a person adds with `--sbatch`.

use std::fmt;

use super::Site;
use crate::diagnostic::{Error, Result};
use crate::shape::Shape;
use crate::slurm::options::{self, OptionMeaning, Tool};

/// Options that are refused, because sortie could not follow and judge a run that has them.
const UNSUPPORTED: [&str; 6] = ["array", "chdir", "output", "test-only", "wait", "wrap"];

/// Each option that sortie derives from a shape, with those that Slurm refuses or ignores beside it.
const CONFLICTS: [(&str, &[&str]); 5] = [
    ("mem", &["mem-per-cpu", "mem-per-gpu"]),
    ("cpus-per-task", &["cpus-per-gpu"]),
    ("gpus-per-node", &["gpus", "gpus-per-task", "gpus-per-socket"]),
    ("ntasks-per-node", &["ntasks-per-gpu"]),
    ("threads-per-core", &["hint"]),
];

/// An option of `sbatch` or `srun`, under its long name.
#[derive(Debug, Clone, PartialEq)]
pub struct LongOption {
    pub name: String,
    pub value: Option<String>,
}

impl LongOption {
    pub fn of(name: &str, value: Option<impl ToString>) -> Option<Self> {
        Some(Self { name: name.to_owned(), value: Some(value?.to_string()) })
    }

    /// Reads `texts` as sbatch would.
    fn read_all(texts: &[String]) -> Result<Vec<Self>> {
        let pieces = texts.iter().flat_map(|text| split_options(text));
        let words: Vec<&str> = pieces.flat_map(split_value).collect();
        let unreadable = |fault: String| {
            Error::new(fault).hint("write it as `--NAME=VALUE`, such as `--sbatch=--mail-type=END`")
        };
        let (mut options, mut next) = (Vec::<Self>::new(), 0);
        while next < words.len() {
            let word = words[next];
            for argument in Tool::Sbatch.read(&words, next) {
                next = argument.words.end;
                match argument.meaning {
                    OptionMeaning::Option { name, value } => {
                        let is_given = !value.is_empty() || word.ends_with('=');
                        options.push(Self { name: name.into(), value: is_given.then_some(value) });
                    }
                    // A site's plugin may add options, so Slurm is left to judge this one.
                    OptionMeaning::Unknown(name) => {
                        let value = word.split_once('=').map(|(_, value)| value.to_owned());
                        options.push(Self { name, value });
                    }
                    OptionMeaning::Refused(reason) => return Err(unreadable(reason)),
                    OptionMeaning::Plain => match options.last_mut() {
                        Some(last) if last.value.is_none() => last.value = Some(word.to_owned()),
                        _ => {
                            return Err(unreadable(format!("`{word}` is not an option of sbatch"))
                                .about(word.to_string()));
                        }
                    },
                }
            }
        }
        Ok(options)
    }

    /// Whether this option replaces the derived option `name`.
    fn replaces(&self, name: &str) -> bool {
        let names_gpus =
            self.name == "gres" && self.value.as_ref().is_some_and(|v| v.contains("gpu"));
        self.name == name
            || (names_gpus && name == "gpus-per-node")
            || CONFLICTS
                .iter()
                .any(|(own, others)| *own == name && others.contains(&self.name.as_str()))
    }

    /// Sets the key of `shape` that means the same, if there is one and it can take the value.
    fn fold_into(&self, shape: &mut Shape, site: &Site) -> Option<()> {
        let Some(value) = self.value.clone() else {
            return (self.name == "exclusive").then(|| shape.exclusive = Some(true));
        };
        match self.name.as_str() {
            "account" => shape.account = Some(value),
            "partition" => shape.partition = Some(value),
            "qos" => shape.qos = Some(value),
            "reservation" => shape.reservation = Some(value),
            "nodes" => shape.nodes = Some(value.parse().ok()?),
            "ntasks" => shape.ranks = Some(value.parse().ok()?),
            "ntasks-per-node" => shape.ranks_per_node = Some(value.parse().ok()?),
            "gpus-per-node" => shape.gpus_per_node = Some(value.parse().ok()?),
            "threads-per-core" => shape.threads_per_core = Some(value.parse().ok()?),
            "cpus-per-task" if shape.threads_per_core.is_none_or(|threads| threads.get() == 1) => {
                shape.cores_per_rank = Some(value.parse().ok()?);
            }
            "mem" => shape.memory = Some(value.parse().ok()?),
            "time" => shape.time = Some(options::time(&value).filter(|t| t.seconds() > 0)?),
            "constraint" => {
                let mut all = site.partitions().iter();
                shape.partition = Some(all.find(|p| p.constraint == self.value)?.name.clone());
            }
            _ => return None,
        }
        Some(())
    }
}

impl fmt::Display for LongOption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--{}", self.name)?;
        self.value.iter().try_for_each(|value| write!(f, "={value}"))
    }
}

/// The options of `--sbatch` that no key of a shape stands for.
pub struct ExtraOptions(Vec<LongOption>);

impl ExtraOptions {
    /// Moves each option that means the same as a key into the shape, so that the limits, the launch and
    /// the cost follow it. Returns that shape and the other options.
    pub fn separate(shape: &Shape, site: &Site) -> Result<(Shape, Self)> {
        let mut folded = Shape { threads_per_core: shape.threads_per_core, ..Shape::default() };
        let mut extras: Vec<LongOption> = Vec::new();
        for option in LongOption::read_all(&shape.sbatch)? {
            if UNSUPPORTED.contains(&option.name.as_str()) {
                let message = format!("sortie cannot follow a job with `--{}`", option.name);
                return Err(Error::new(message)
                    .about(format!("--{}", option.name))
                    .hint("leave it out: each run is one job, with its output in its own folder"));
            }
            extras.retain(|earlier| earlier.name != option.name);
            if option.fold_into(&mut folded, site).is_none() {
                extras.push(option);
            }
        }
        Ok((shape.under(&folded), Self(extras)))
    }

    /// Adds these options to `job`. A derived option that they replace is also removed from `step`,
    /// which then inherits the job's.
    pub fn apply(&self, job: &mut Vec<LongOption>, step: &mut Vec<LongOption>) {
        let stays = |derived: &LongOption| !self.0.iter().any(|own| own.replaces(&derived.name));
        job.retain(stays);
        step.retain(stays);
        job.extend(self.0.iter().cloned());
        // srun inherits the job's `--export`, which would keep the script's own variables from the ranks.
        if job.iter().any(|option| option.name == "export") {
            step.extend(LongOption::of("export", Some("ALL")));
        }
    }

    /// Whether the job may hold more than its request says.
    pub fn changes_resources(&self) -> bool {
        let billed = ["nodes", "time", "exclusive", "mem", "cpus-per-task", "gpus-per-node"];
        self.0.iter().any(|option| billed.iter().any(|name| option.replaces(name)))
    }
}

/// Splits a text that holds several long options, as people often write it.
fn split_options(text: &str) -> impl Iterator<Item = &str> {
    let mut rest = text.trim_start();
    std::iter::from_fn(move || {
        let (first, others) = rest.split_at(rest.find(" --").unwrap_or(rest.len()));
        rest = others.trim_start();
        (!first.is_empty()).then_some(if others.is_empty() { first } else { first.trim_end() })
    })
}

/// Splits `--name value` or `-n value` into two words.
fn split_value(text: &str) -> Vec<&str> {
    match text.split_once(' ') {
        Some((option, value)) if option.starts_with('-') && !option.contains('=') => {
            vec![option, value.trim_start()]
        }
        _ => vec![text],
    }
}
