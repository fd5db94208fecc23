//! The programs that stand between the launcher and the command. Each does its part in every rank,
//! and then runs the rest of the line.
//!
//! To add one, give it a variant, say in `Wrapper::all` when it is used, and give its `words`.
//! One that comes after `Container` runs inside the image, which must then have its program.

use std::path::Path;

use super::{ContainerStart, JobPlan, LauncherKind};
use crate::host::Word;
use crate::host::shell::{quote, quote_path};
use crate::profiler::Profiling;

/// A program in front of the command.
pub enum Wrapper<'a> {
    /// Gives the rank its cores and GPUs.
    Bind(&'a [Word]),
    /// Gives a rank of `mpiexec` its own streams to the monitor.
    Monitor,
    /// Enters the folder in which the command was written.
    Folder(&'a Path),
    Container(&'a ContainerStart),
    Profiler(&'a Profiling),
}

impl<'a> Wrapper<'a> {
    /// The wrappers that `plan` needs, the outermost first.
    fn all(plan: &'a JobPlan) -> Vec<Self> {
        let launch = &plan.launch;
        let mixes_lines = launch.ranks > 1
            && matches!(launch.binding.launcher.kind, LauncherKind::Mpiexec | LauncherKind::Own);
        let wrappers = [
            Some(Self::Bind(&launch.binding.binder)),
            (mixes_lines && plan.supervision.is_some()).then_some(Self::Monitor),
            launch.subfolder.file_name().map(|_| Self::Folder(&launch.subfolder)),
            launch.container.as_ref().map(Self::Container),
            launch.profiling.as_ref().map(Self::Profiler),
        ];
        wrappers.into_iter().flatten().collect()
    }

    fn words(&self) -> Vec<Word> {
        match self {
            Self::Bind(words) => words.to_vec(),
            Self::Monitor => ["$sortie_program", "supervise", "attach", "$sortie_dir", "--"]
                .map(Word::parse)
                .into(),
            Self::Folder(path) => vec![Word::literal("env"), Word::path(path).prefixed("--chdir=")],
            Self::Container(container) => [&container.carrier[..], &container.words].concat(),
            Self::Profiler(profiling) => profiling.words.clone(),
        }
    }
}

impl JobPlan {
    /// The bash that runs `command` in each rank.
    pub(super) fn command_line(&self, command: &[Word]) -> String {
        let (mut lines, mut in_rank) = (vec![self.launch.binding.launcher.words()], Vec::new());
        for wrapper in Wrapper::all(self) {
            match wrapper {
                Wrapper::Bind(_) => lines[0].extend(wrapper.words()),
                Wrapper::Monitor => lines.push(wrapper.words()),
                // Each rank expands the variables in the words of the other wrappers.
                _ => in_rank.extend(wrapper.words()),
            }
        }
        in_rank.extend_from_slice(command);
        // Each rank opens the file itself, since launchers pass it to one rank only, or stall on a large one.
        let stdin = self.launch.stdin.iter().map(|file| format!(" <{}", quote_path(file)));
        let mut last = Word::command_line(&in_rank) + &String::from_iter(stdin);
        if lines[0].is_empty() {
            // `exec` finds a program even when bash has a builtin of the same name, such as `test`.
            return format!("(exec {last})");
        }
        if self.launch.stdin.is_some() || needs_shell(&in_rank) {
            last = format!("bash -c {}", quote(&format!("exec {last}")));
        }
        let line =
            Vec::from_iter(lines.iter().map(Word::command_line).chain([last])).join(" \\\n    ");
        match self.launch.guards.join(" ") {
            guards if guards.is_empty() => line,
            guards => format!(
                "# With an MPI that the launcher does not suit, MPI_Init fails, and no rank runs alone.\n\
                 {guards} \\\n{line}"
            ),
        }
    }

    /// The words of the launch of `command` that the checks look at. Other wrappers would only hide
    /// the program from them.
    pub fn words_to_check(&self, command: &[Word]) -> Vec<Word> {
        let start = self.launch.binding.words();
        let container = self.launch.container.iter().flat_map(|container| &container.words);
        let in_rank = Vec::from_iter(container.chain(command).cloned());
        if start.is_empty() || !needs_shell(&in_rank) {
            return [start, in_rank].concat();
        }
        let script = format!("exec {}", Word::command_line(&in_rank));
        [start, ["bash", "-c", &script].map(Word::literal).into()].concat()
    }
}

/// Whether each rank needs a shell, to expand a variable or to hide a lone colon, which mpiexec
/// would take for the start of a second program.
fn needs_shell(words: &[Word]) -> bool {
    words.iter().any(|word| word.as_literal().is_none_or(|text| text == ":"))
}
