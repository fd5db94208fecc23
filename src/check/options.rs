//! The options of one job or one step, each with its place.

use super::bash::{Place, Text, UNKNOWN, is_known};
use crate::shape::{Memory, TimeLimit};
use crate::slurm::options::{self, OptionMeaning, Tool};

/// One option, by its long name.
#[derive(Debug, Clone)]
pub struct Given {
    pub name: &'static str,
    /// The value, whose place covers the whole option.
    pub value: Text,
}

/// The options of one job or one step.
#[derive(Debug, Clone, Default)]
pub struct Options {
    pub given: Vec<Given>,
    /// The words that are no valid option.
    pub faults: Vec<(Text, OptionMeaning)>,
    /// Whether there is text that could not be worked out, and so may hold more options.
    pub open: bool,
}

impl Options {
    /// Reads all of `words` for `sbatch`, and up to the command for `srun`. Also returns the rest.
    pub fn read(tool: Tool, words: &[Text]) -> (Self, &[Text]) {
        let mut options = Self::default();
        let mut at = 0;
        while let Some(word) = words.get(at) {
            let name = word.value.split('=').next().unwrap_or("");
            if name.starts_with("--") && !is_known(name) {
                (options.open, at) = (true, at + 1);
                continue;
            }
            for argument in tool.read(words, at) {
                at = argument.words.end;
                match argument.meaning {
                    OptionMeaning::Option { name, value } => {
                        let last = &words[at - 1];
                        let place = word.place.as_ref().zip(last.place.as_ref());
                        let place = place.map(|(first, last)| first.through(last));
                        let value = Text { place, ..last.with(value) };
                        options.add(name, value);
                    }
                    OptionMeaning::Plain if tool == Tool::Srun => {
                        options.open |= may_be_options(word);
                        return (options, &words[at - usize::from(word.value != "--")..]);
                    }
                    // A template's blank may stand for options, or for the rest of a value.
                    OptionMeaning::Plain if !is_known(&word.value) => options.open = true,
                    OptionMeaning::Plain if word.value == "--" => {}
                    fault => {
                        let takes_next =
                            matches!(fault, OptionMeaning::Unknown(_) | OptionMeaning::Refused(_))
                                && !word.value.contains('=')
                                && words.get(at).is_some_and(|next| !next.value.starts_with('-'));
                        options.open |= takes_next && tool == Tool::Srun;
                        at += usize::from(takes_next && tool == Tool::Sbatch);
                        options.faults.push((word.clone(), fault));
                    }
                }
            }
        }
        (options, &[])
    }

    pub fn add(&mut self, name: &'static str, value: Text) {
        if let Some(resources) = value.known().filter(|_| name == "tres-per-task") {
            for (name, amount) in [
                ("cpus-per-task", options::cpus_in_tres(resources)),
                ("gpus-per-task", options::gpus_in_gres(resources)),
            ] {
                self.given.extend(amount.map(|amount| Given { name, value: value.with(amount) }));
            }
        }
        self.given.push(Given { name, value });
    }

    /// The value of the option `name`. If it is given twice, the last one wins.
    pub fn get(&self, name: &str) -> Option<&Text> {
        self.given.iter().rfind(|given| given.name == name).map(|given| &given.value)
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    pub fn has_any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.has(name))
    }

    pub fn known(&self, name: &str) -> Option<&str> {
        self.get(name)?.known()
    }

    /// The place of the first of `names` that has one.
    pub fn place(&self, names: &[&str]) -> Option<&Place> {
        names.iter().find_map(|name| self.get(name)?.place.as_ref())
    }

    pub fn count(&self, name: &str) -> Option<u32> {
        self.known(name).and_then(options::count).filter(|count| *count > 0)
    }

    pub fn node_range(&self) -> Option<(u32, u32)> {
        self.known("nodes").and_then(options::node_range).filter(|(fewest, _)| *fewest > 0)
    }

    pub fn memory(&self, name: &str) -> Option<Memory> {
        self.known(name).and_then(options::memory)
    }

    pub fn time(&self) -> Option<TimeLimit> {
        self.known("time").and_then(options::time)
    }

    /// The type and number in a GPU option. `gpus-per-node` also stands for `--gres`.
    fn gpu_request(&self, name: &str) -> Option<(Option<&str>, u32)> {
        match (name, self.get(name)) {
            ("gres", _) | ("gpus-per-node", None) => {
                options::gpus(options::gpus_in_gres(self.known("gres")?)?)
            }
            (_, given) => options::gpus(given?.known()?),
        }
    }

    pub fn gpus(&self, name: &str) -> Option<u32> {
        self.gpu_request(name).map(|(_, count)| count).filter(|count| *count > 0)
    }

    pub fn gpu_type(&self) -> Option<&str> {
        GPU_OPTIONS.iter().find_map(|name| self.gpu_request(name)?.0)
    }

    /// Whether some option asks for GPUs, or might.
    pub fn may_want_gpus(&self) -> bool {
        let is_unknown = |name| self.get(name).is_some_and(|value| value.known().is_none());
        self.open
            || self.has_any(&["gpus-per-socket", "tres-per-task"])
            || GPU_OPTIONS.iter().any(|name| is_unknown(name) || self.gpus(name).is_some())
    }

    /// How many threads of each core count as CPUs, where an option says so.
    pub fn threads_per_core(&self) -> Option<u32> {
        let related = ["hint", "threads-per-core", "ntasks-per-core", "extra-node-info"];
        self.count("threads-per-core").or(match self.known("hint") {
            Some("nomultithread" | "compute_bound" | "memory_bound") => Some(1),
            None if !self.has_any(&related) => None,
            _ => Some(u32::MAX),
        })
    }
}

/// Whether `word` starts with unknown text, and is no path, so that it may hold options.
pub fn may_be_options(word: &Text) -> bool {
    word.value.starts_with(UNKNOWN) && !word.value.contains('/')
}

pub const GPU_OPTIONS: [&str; 4] = ["gpus-per-node", "gres", "gpus", "gpus-per-task"];
