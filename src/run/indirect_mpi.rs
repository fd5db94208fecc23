//! Finds the programs and the MPI behind a command's first word: a wrapper, a script or Python.
//!
//! Scripts are only searched for the names of programs, so the answer is a guess. It chooses the
//! launcher, and `Launcher::guards` makes the run fail if it was wrong.

use std::collections::{HashMap, HashSet, VecDeque};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::compose::Composer;
use super::inputs::Input;
use super::program;
use super::subject::Subject;
use crate::binary::{self, Loader};
use crate::check::COMMANDS;
use crate::host::{Environment, Sorting, Word, files, look};
use crate::job::ProgramLinkage;

/// Each name costs a search of the path, so no more than these are tried for one command.
const MOST_NAMES: usize = 200;
/// The file that puts a virtual environment's Python first on the path.
const ACTIVATE: &str = "/bin/activate";
const MOST_OF_SCRIPT: u64 = 64 << 10;

/// The MPI that a command is expected to load.
#[derive(Clone)]
pub struct IndirectMpi {
    pub linkage: Rc<ProgramLinkage>,
    /// This is false for an mpi4py that is only installed.
    pub is_named: bool,
}

/// What a command is expected to start.
#[derive(Default)]
pub struct Behind {
    pub mpi: Option<IndirectMpi>,
    /// The binaries that it finds on the path or by an absolute one, and so uses in place.
    pub in_place: Vec<PathBuf>,
    pub launcher: Option<HiddenLauncher>,
}

/// A launcher that a command's script starts.
#[derive(Clone)]
pub struct HiddenLauncher {
    pub name: String,
    /// This is false where the call may lie under a condition.
    pub is_sure: bool,
}

/// What has been found, by the number of the job's software, the names in its command, and whether
/// it has several ranks.
pub type Findings = HashMap<(usize, Vec<String>, bool), Rc<Behind>>;

/// The programs that a command may start.
#[derive(Default)]
struct Programs {
    binaries: Vec<PathBuf>,
    pythons: Vec<PathBuf>,
    imports_mpi4py: bool,
    in_place: Vec<PathBuf>,
    launcher: Option<HiddenLauncher>,
}

impl Composer<'_> {
    /// `own` is the linkage of the command's first word.
    pub(super) fn behind(
        &mut self,
        subject: &Subject,
        command: &[Word],
        inputs: &[Input],
        own: &ProgramLinkage,
    ) -> Rc<Behind> {
        let planned = subject.planned;
        let is_parallel = planned.target.request.ranks > 1;
        let names_script = own.is_script || command.iter().any(|it| it.to_string().ends_with("sh"));
        let is_wanted = own.mpi.is_none()
            && (is_parallel || names_script)
            && planned.job.image().is_none()
            && self.workspace.recipe.builtin_job.is_none();
        let Some(environment) = subject.environment.filter(|_| is_wanted) else {
            return Rc::default();
        };
        let names = command.iter().flat_map(|word| match word.as_literal() {
            // A path may have spaces in it.
            Some(path) if path.contains('/') && path.contains(' ') => {
                [vec![path.to_owned()], names_in(path)].concat()
            }
            _ => names_in(&word.to_string()),
        });
        let before = planned.job.document.strings().into_iter().filter(|(key, _)| *key == "before");
        let activated =
            before.flat_map(|(_, bash)| names_in(bash)).filter(|it| it.ends_with(ACTIVATE));
        let key = (subject.software_number, Vec::from_iter(activated.chain(names)), is_parallel);
        if let Some(known) = self.cache.indirect_mpi.get(&key) {
            return known.clone();
        }
        let programs = self.programs_among(&key.1, subject, inputs, environment);
        let inline = command.windows(2).filter(|pair| pair[0].as_literal() == Some("-c"));
        let inline = inline.filter_map(|pair| launcher_in(&pair[1].to_string())).next();
        let found = Rc::new(Behind {
            in_place: programs.in_place.clone(),
            launcher: inline.or(programs.launcher.clone()),
            mpi: is_parallel.then(|| self.mpi_among(programs, subject, environment)).flatten(),
        });
        self.cache.indirect_mpi.insert(key, Rc::clone(&found));
        found
    }

    fn programs_among(
        &self,
        names: &[String],
        subject: &Subject,
        inputs: &[Input],
        environment: &Environment,
    ) -> Programs {
        let (mut programs, mut seen) = (Programs::default(), HashSet::new());
        let base = self.base_of_command();
        let mut waiting = VecDeque::from_iter(names.iter().map(|it| (it.clone(), base.to_owned())));
        while let Some((name, folder)) = waiting.pop_front() {
            programs.imports_mpi4py |= name.split('.').next() == Some("mpi4py");
            if seen.len() == MOST_NAMES || !seen.insert(name.clone()) {
                continue;
            }
            let locate = |name: &str, base: &Path| {
                let (path, _) = program::locate(name, inputs, subject.software, environment, base)?;
                path.is_file().then_some(path)
            };
            // In `$here/solver`, the variable most likely holds the script's own folder.
            let relative = format!("./{}", name.trim_start_matches("./").trim_start_matches('/'));
            let found = locate(&name, base)
                .or_else(|| {
                    Some(PathBuf::from(&name)).filter(|it| it.is_absolute() && it.is_file())
                })
                .or_else(|| locate(&relative, &folder))
                .or_else(|| locate(&relative, base));
            let Some(path) = found else { continue };
            if name.ends_with(ACTIVATE) {
                programs.pythons.insert(0, path.with_file_name("python"));
                continue;
            }
            if binary::is_elf(&path) {
                programs
                    .in_place
                    .extend(environment.which(&name).filter(|it| *it == path && it.is_absolute()));
                let is_python = COMMANDS.is_python(&name);
                if is_python { &mut programs.pythons } else { &mut programs.binaries }.push(path);
                continue;
            }
            let text = start_of(&path).unwrap_or_default();
            let first_line = text.lines().next().filter(|line| line.starts_with("#!"));
            let mut inner = names_in(first_line.unwrap_or_default());
            if name.ends_with(".py") || inner.iter().any(|it| COMMANDS.is_python(it)) {
                programs.imports_mpi4py |= binary::mentions_mpi4py(&path);
                let is_run_by_python = !programs.pythons.is_empty();
                inner.retain(|_| !is_run_by_python);
            } else if (first_line.is_some() || name.ends_with("sh"))
                && !look::is_of_the_system(&path)
            {
                let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
                inner = lines.flat_map(names_in).collect();
                // A launcher can be a script itself, which calls another.
                let is_users = !COMMANDS.is_launcher(name.rsplit('/').next().unwrap_or_default());
                programs.launcher = programs.launcher.or(launcher_in(&text).filter(|_| is_users));
            }
            let folder = path.parent().unwrap_or(base);
            waiting.extend(inner.into_iter().map(|name| (name, folder.to_owned())));
        }
        programs
    }

    fn mpi_among(
        &mut self,
        Programs { mut binaries, pythons, imports_mpi4py, .. }: Programs,
        subject: &Subject,
        environment: &Environment,
    ) -> Option<IndirectMpi> {
        let of_python = |is_named| {
            let loader = Loader::new(environment);
            let report = pythons.iter().find_map(|python| loader.inspect_mpi4py(python))?;
            Some(IndirectMpi { linkage: Rc::new(ProgramLinkage::of_report(report)), is_named })
        };
        // One of the system's tools may be linked to an MPI that has nothing to do with the job.
        binaries.order_by_key(|path| look::is_of_the_system(path));
        let mut linkages = binaries.into_iter().map(|path| self.linkage_of(path, environment));
        (imports_mpi4py.then(|| of_python(true)).flatten())
            .or_else(|| {
                let linkage = linkages.find(|linkage| linkage.mpi.is_some())?;
                Some(IndirectMpi { linkage, is_named: true })
            })
            // A library may import mpi4py, but what was built with the toolchain's MPI counts for more.
            .or_else(|| (!subject.software.needs_mpi).then(|| of_python(false)).flatten())
    }
}

/// The words of `text` that could name a program or a script. A variable's name is left out.
fn names_in(text: &str) -> Vec<String> {
    let pieces = text.split(|c: char| !c.is_alphanumeric() && !"/._+-$@".contains(c));
    let pieces = pieces.filter_map(|piece| match piece.contains('$') {
        true => piece.find('/').map(|at| &piece[at..]),
        false => Some(piece),
    });
    let is_name = |piece: &&str| {
        piece.starts_with(|c: char| c.is_alphabetic() || "/._".contains(c))
            && !COMMANDS.utilities.has(piece.rsplit('/').next().unwrap_or(piece))
    };
    pieces.filter(is_name).map(String::from).collect()
}

/// The first launcher that stands as a command in `script`.
fn launcher_in(script: &str) -> Option<HiddenLauncher> {
    script.lines().filter(|line| !line.trim_start().starts_with('#')).find_map(|line| {
        let mut programs = line.split([';', '&', '|']).filter_map(|command| {
            let is_prefix =
                |word: &&str| ["exec", "time", "then", "do"].contains(word) || word.contains('=');
            command.split_whitespace().find(|word| !is_prefix(word))?.rsplit('/').next()
        });
        let name = programs.find(|name| COMMANDS.is_launcher(name))?.to_owned();
        let has_condition = ["if ", "[ ", "||"].iter().any(|sign| line.contains(sign));
        Some(HiddenLauncher { name, is_sure: !has_condition && !line.starts_with([' ', '\t']) })
    })
}

fn start_of(file: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    files::open(file).ok()?.take(MOST_OF_SCRIPT).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_found_among_a_script_s_words() {
        let line =
            r#"exec nice -n 5 "$(dirname "$0")/app" ${BIN}/b $HERE/c/d --in=deck.in "$@" 2>log"#;
        assert_eq!(names_in(line), ["exec", "nice", "/app", "BIN", "/b", "/c/d", "deck.in", "log"]);
    }
}
