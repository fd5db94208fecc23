//! The bash that a profiler adds to a job: before the command, in front of each rank, and after.

use std::path::Path;
use std::str::FromStr;

use indexmap::IndexMap;

use super::tool::RUN_STEP;
use super::{Candidates, Profiler, ProfilerUsed};
use crate::diagnostic::{Error, Result};
use crate::host::{Word, files, shell};
use crate::node::{Backend, number_range};
use crate::recipe::{Filling, ProfilerArgs};

/// What the steps after the command print. In the job's output it could be taken for a metric.
pub const STEPS_LOG: &str = "profile/steps.log";
/// The start of the line of that log which names a step that failed.
const FAILED_STEP: &str = "This step failed: ";
const WATCH: &str = "profile/.watch.sh";

/// The parts of a job's script that belong to its profiler.
#[derive(Clone)]
pub struct Profiling {
    pub before: String,
    /// The wrapper in front of each rank's command.
    pub words: Vec<Word>,
    pub after: String,
    pub used: ProfilerUsed,
}

/// One rank, or a range such as `4-7`.
#[derive(Debug, Clone, Copy)]
pub struct RankRange {
    pub first: u32,
    last: u32,
}

impl FromStr for RankRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (first, last) = number_range(text).ok_or("write ranks as in `0,4-7`")?.into_inner();
        Ok(Self { first, last })
    }
}

impl std::fmt::Display for RankRange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

impl RankRange {
    pub fn contains(&self, rank: u32) -> bool {
        (self.first..=self.last).contains(&rank)
    }
}

impl ProfilerUsed {
    /// The first of the later steps that failed in the run's folder `dir`.
    pub fn failed_step(dir: &Path) -> Option<String> {
        let log = files::read_text(&dir.join(STEPS_LOG), 16 << 20).ok()?;
        Some(log.split_once(FAILED_STEP)?.1.lines().next()?.to_owned())
    }
}

/// How a profiler is started in a container. From outside it would lose the program to a setuid
/// runtime, could not preload its libraries, and would find no symbols.
#[derive(Default, Clone)]
pub struct InContainer {
    /// The words that enter the container.
    pub enter: Vec<String>,
    /// The profiler's program. This is `None` where the image was not examined.
    pub program: Option<String>,
    /// The words that start each program which the image lacks and the host provides, by its name.
    pub of_host: IndexMap<String, Vec<String>>,
}

impl InContainer {
    /// The shell that starts the profiler in each rank.
    pub const SHELL: &str = "bash";

    fn words_for(&self, program: &str) -> Vec<String> {
        self.of_host.get(program).cloned().unwrap_or(vec![program.to_owned()])
    }

    /// `steps`, changed so that they find their programs in the image.
    fn around(&self, steps: String) -> String {
        // A single line is the one that makes the folder, which needs no image.
        if steps.lines().count() <= 1 {
            return steps;
        }
        let (enter, name) = (shell::join(&self.enter), self.program.as_deref().unwrap_or_default());
        let function = self.program.iter().map(|name| {
            let words = shell::join(self.words_for(name));
            format!("{name}() {{ command_not_found_handle {words} \"$@\"; }}\n")
        });
        format!(
            "# All but the system's own programs run in the image.\n\
             sortie_path=$PATH PATH=/usr/bin:/bin\n\
             # shellcheck disable=SC2317,SC2329 # bash calls it\n\
             command_not_found_handle() {{ PATH=$sortie_path {enter} \"$@\"; }}\n\
             {}{steps}\
             PATH=$sortie_path\nunset -f command_not_found_handle {name}\n",
            String::from_iter(function)
        )
    }
}

/// One use of a profiler, with all that decides its bash.
pub struct ProfilerCall<'a> {
    profiler: &'a Profiler,
    /// The name under which the profiler is installed.
    tool: &'a str,
    /// The options of each step, as bash.
    args: IndexMap<String, String>,
}

impl<'a> ProfilerCall<'a> {
    pub fn new(profiler: &'a Profiler, tool: &'a str, backend: Backend) -> Self {
        let mut args = profiler.args.clone();
        args.extend(profiler.on.get(&backend).cloned().unwrap_or_default());
        Self { profiler, tool, args }
    }

    /// Puts the job's `profiler_args` in the place of the usual options.
    pub fn use_args(
        &mut self,
        own: &ProfilerArgs,
        filling: Filling,
        all: &Candidates,
    ) -> Result<()> {
        let mut pending = vec![(RUN_STEP, own)];
        while let Some((step, own)) = pending.pop() {
            let table = match own {
                ProfilerArgs::ByName(table) => table,
                ProfilerArgs::Options(options) => {
                    let words = Vec::from_iter(options.split(filling)?.iter().map(Word::quoted));
                    self.args.insert(step.into(), words.join(" "));
                    continue;
                }
            };
            // The last entry is pushed first, so that it is applied last and wins.
            for (key, own) in table.iter().rev() {
                if self.args.contains_key(key) {
                    pending.push((key, own));
                } else if self.profiler.is_named(key) {
                    pending.push((RUN_STEP, own));
                } else if !all.known_names.contains(key) {
                    let valid = self.args.keys().chain(all.known_names.iter());
                    return Err(Error::unknown("step or profiler", key, valid));
                }
            }
        }
        Ok(())
    }

    fn fill(&self, text: &str) -> String {
        let text = text.trim().replace("{tool}", self.tool);
        self.args.iter().fold(text, |text, (step, options)| match options.as_str() {
            "" => text.replace(&format!(" {{{step}}}"), ""),
            _ => text.replace(&format!("{{{step}}}"), options),
        })
    }

    /// Profiles `ranks`, or all ranks if that is empty. `rank_variables` are the launcher's.
    pub fn profiling(
        &self,
        ranks: &[RankRange],
        rank_variables: &[&str],
        container: Option<&InContainer>,
    ) -> Profiling {
        let Self { profiler, tool, .. } = *self;
        let words_for =
            |program: &str| container.map_or(vec![program.to_owned()], |it| it.words_for(program));
        let around =
            |steps: String| container.into_iter().fold(steps, |steps, it| it.around(steps));
        let (bash, program) = (words_for(InContainer::SHELL), profiler.program(tool));
        let mut run = self.fill(&profiler.run);
        if run.starts_with(&format!("{program} ")) && container.is_some() {
            run.replace_range(..program.len(), &shell::join(words_for(&program)));
        }
        let mut before = String::from("mkdir -p profile\n");
        let start = match profiler.hides_status {
            true => {
                before += &format!("cat >{WATCH} <<'END'\n{}END\n", include_str!("watch.sh"));
                let bash = shell::join(&bash);
                format!("SORTIE_COMMAND=$(printf \"%q \" \"$@\") exec {bash} {WATCH} {run}")
            }
            false => format!("exec {run} \"$@\""),
        };
        let chosen = ranks.iter().map(|it| format!("rank >= {} && rank <= {}", it.first, it.last));
        let others = match Vec::from_iter(chosen).join(" || ").as_str() {
            "" => String::new(),
            test => format!("(({test})) || exec \"$@\"; "),
        };
        // Each rank has a shell of its own, in which these variables hold that rank's number.
        let rank = rank_variables
            .iter()
            .rfold("0".into(), |other: String, it| format!("${{{it}:-{other}}}"));
        let script = ["-c".into(), format!("rank={rank}; {others}{start}"), tool.into()];
        let after = match self.fill(&profiler.after).as_str() {
            "" => String::new(),
            steps => format!(
                "set +e\n(\nshopt -s nullglob\ntrap 'echo \"{FAILED_STEP}${{BASH_COMMAND%% *}}\"' ERR\n\
                 {steps}\n) >{STEPS_LOG} 2>&1\nset -e\n"
            ),
        };
        let first = ranks.iter().map(|range| range.first).min().unwrap_or(0);
        Profiling {
            before: around((before + &self.fill(&profiler.before)).trim_end().to_owned() + "\n"),
            words: bash.into_iter().chain(script).map(Word::literal).collect(),
            after: around(after),
            used: ProfilerUsed {
                tool: tool.to_owned(),
                open: self.fill(&profiler.open).replace("{rank}", &first.to_string()),
                tables: profiler.table.clone(),
            },
        }
    }
}
