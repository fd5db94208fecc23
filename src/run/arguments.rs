//! Adapts a command that was written for the user's folder, so that it works in the run's folder.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::compose::Composer;
use super::indirect_mpi::{Behind, HiddenLauncher};
use super::inputs::{Input, InputKind, is_downward, without_dots};
use super::project::output_in;
use super::subject::Subject;
use super::{PlannedPoint, Workspace};
use crate::check::COMMANDS;
use crate::diagnostic::{Error, Result, console};
use crate::host::{Word, files, glob, look};
use crate::job::{Launcher, LauncherKind, names};

/// A larger file that is named by its absolute path, and lies outside the project, is `data`.
const LARGEST_ELSEWHERE: u64 = 1 << 30;

impl Composer<'_> {
    /// Makes `command` mean in the run's folder what its author meant, or says why it will not.
    pub fn adapt_command(
        &mut self,
        subject: &Subject,
        launcher: &Launcher,
        command: &mut Vec<Word>,
        inputs: &mut Vec<Input>,
    ) -> Result<()> {
        if self.workspace.recipe.builtin_job.is_some() {
            return Ok(());
        }
        let Subject { planned, dir, arguments, .. } = subject;
        // A standalone script with no inputs runs among the user's files, and needs no copies.
        if dir != self.workspace.folder {
            let first_typed = command.len().saturating_sub(arguments.len()).max(1);
            self.bring_all(planned, command, first_typed, inputs);
            let written = &command[..first_typed];
            if self.layout(planned).is_none() {
                written[1..].iter().for_each(|word| self.warn_if_left(planned, word, inputs));
            }
        }
        let program = command[0].as_literal().unwrap_or_default();
        let program = program.rsplit('/').next().unwrap_or_default().to_owned();
        if let Some(option) = COMMANDS.test_drivers.get(&program) {
            let name = option.split('=').next().unwrap_or(option);
            if !command.iter().any(|word| word.to_string().starts_with(name)) {
                command.insert(1, Word::literal(option));
            }
        }
        if launcher.kind != LauncherKind::None {
            self.object_to_second_launcher(subject.planned, &program)?;
        }
        Ok(())
    }

    /// Makes inputs of what `command` names from its word `first_typed` on. A place that a Python program
    /// is to write to is no input, and must lie in the run's folder.
    pub(super) fn bring_all(
        &self,
        planned: &PlannedPoint,
        command: &mut [Word],
        first_typed: usize,
        inputs: &mut Vec<Input>,
    ) {
        let layout = self.layout(planned);
        for at in 1..command.len() {
            let output = layout.as_ref().and_then(|it| Some((it, output_in(command, at)?)));
            match output
                .map(|(layout, (before, path))| (before, path, layout.for_output(Path::new(path))))
            {
                Some((before, path, Some(inner))) => {
                    let inner = inner.display();
                    console::note_once(format!(
                        "`{path}` is `{inner}` in the run's folder, so that each run has its own"
                    ));
                    command[at] = Word::literal(format!("{before}{inner}"));
                }
                // A file that exists may be one that the program reads after all.
                Some((_, path, None)) if !self.workspace.folder.join(path).is_file() => {}
                _ if at >= first_typed => self.bring_along(planned, &mut command[at], inputs),
                _ => {}
            }
        }
    }

    /// Makes what `word` names one of `inputs`. In a copy of the project, a file keeps its place, so that
    /// a script finds the modules beside it.
    fn bring_along(&self, planned: &PlannedPoint, word: &mut Word, inputs: &mut Vec<Input>) {
        let (workspace, folder) = (self.workspace, self.workspace.folder);
        let Some(mention) = Mention::of(word, folder, planned, inputs)
            .or_else(|| Mention::absolute(word, workspace))
        else {
            return;
        };
        let Some(layout) = self.layout(planned) else {
            return bring(workspace, mention, word, inputs);
        };
        let from = folder.join(&mention.path);
        let inner = layout.inner(&from).filter(|it| it.file_name().is_some() && !names::is_own(it));
        if let Some(inner) = inner.filter(|_| !is_downward(&mention.path)) {
            let up = PathBuf::from_iter(layout.start.iter().map(|_| ".."));
            let end = if word.to_string().ends_with('/') { "/" } else { "" };
            let start = if inner.to_string_lossy().starts_with('-') { "./" } else { "" };
            *word = Word::literal(format!(
                "{}{start}{}{end}",
                mention.before,
                up.join(&inner).display()
            ));
            let is_new = inputs.iter().all(|it| !inner.starts_with(&it.to));
            return inputs.extend(is_new.then(|| Input::new(from, inner, InputKind::Copy)));
        }
        let (listed, typed) = (inputs.len(), word.clone());
        bring(workspace, mention, word, inputs);
        if *word != typed {
            console::note_once(format!(
                "the job gets `{typed}` as `{word}` in its own folder; inside `bash -c '...'` a path stays as it is"
            ));
        }
        inputs[listed..].iter_mut().for_each(|it| it.to = layout.start.join(&it.to));
    }

    /// Only warns, since a word of the recipe may name an output, whose stale copy could pass for the result.
    fn warn_if_left(&mut self, planned: &PlannedPoint, word: &Word, inputs: &[Input]) {
        let (job, root) = (&planned.job, &self.workspace.recipe.root);
        // `before` may bring the file, unless all that it does is to set the shell up.
        let may_come = job.before.as_ref().is_some_and(|before| !before.only_sets_up());
        if may_come || !self.may_name_file_of_project(word) {
            return;
        }
        if let Some(Mention { path, .. }) = Mention::of(word, root, planned, inputs) {
            let path = path.display();
            self.warnings.warn_once(
                &error!("`{path}` is in the project, but not in the run's folder")
                    .at(job.document.locate(&["command"]))
                    .hint("if the program reads it, add it to the job's `inputs`")
                    .hint(format!("if the program writes it, name it as `{{run}}/{path}`")),
            );
        }
    }

    /// For a large sweep, one listing of the project's folder spares a look for each word of each run.
    fn may_name_file_of_project(&self, word: &Word) -> bool {
        const MANY_POINTS: usize = 50;
        let Some(text) = word.as_literal().filter(|_| self.job_software.len() >= MANY_POINTS)
        else {
            return true;
        };
        let list = || HashSet::from_iter(glob::names_in(&self.workspace.recipe.root));
        let listed = self.cache.names_in_project.get_or_init(list);
        let mut names = [text].into_iter().chain(text.split_once('=').map(|(_, value)| value));
        names.any(|name| name.contains('/') || listed.contains(name))
    }

    /// As `object_to_second_launcher`, for one in a script, which would start a world for each rank.
    pub(super) fn object_to_hidden_launcher(
        &mut self,
        subject: &Subject,
        behind: &Behind,
    ) -> Result<()> {
        let Some(HiddenLauncher { name, is_sure }) = &behind.launcher else { return Ok(()) };
        let place = subject.planned.job.document.locate(&["command"]);
        let error = error!("sortie starts the ranks itself, so each of them would run the `{name}` in the command's script")
            .at(place.filter(|_| !self.options.is_ad_hoc()))
            .hint(format!("take `{name}` and its options out, or run the script once with `launch = false` in the job"))
            .hint("if each rank is meant to start a world of its own, add `--allow wrong-launcher`");
        if *is_sure {
            return Err(error);
        }
        self.warnings.warn_once(&error);
        Ok(())
    }

    fn object_to_second_launcher(&mut self, planned: &PlannedPoint, program: &str) -> Result<()> {
        if !COMMANDS.is_launcher(program) && !COMMANDS.test_drivers.contains_key(program) {
            return Ok(());
        }
        let place = planned.job.document.locate(&["command"]).filter(|_| !self.options.is_ad_hoc());
        let message =
            format!("sortie starts the ranks itself, so each of them would run `{program}`");
        let error = Error::new(message).at(place);
        let once = "`launch = false` in the job runs its command once, with no launcher";
        match (COMMANDS.is_launcher(program), planned.target.request.ranks > 1) {
            (true, is_multiplied) => {
                let alone = format!("leave `{program}` and its options out, and give `--ranks`");
                let error = error.hint(alone).hint(once);
                if is_multiplied {
                    return Err(error);
                }
                self.warnings.warn_once(&error);
            }
            (false, true) => self.warnings.warn_once(&error.hint(once)),
            (false, false) => {}
        }
        Ok(())
    }
}

/// What is typed after `--` was completed by a shell, in the user's folder.
fn bring(
    workspace: &Workspace,
    Mention { before, path }: Mention,
    word: &mut Word,
    inputs: &mut Vec<Input>,
) {
    let folder = workspace.folder;
    let from = folder.join(&path);
    if is_downward(&path) && !names::is_own(&path) {
        return inputs.push(Input::new(from, path, InputKind::Copy));
    }
    // The file has no place of its own in the run's folder, so it arrives under its name alone.
    let real = from.canonicalize().ok();
    let holder = inputs.iter().filter(|it| !matches!(it.kind, InputKind::Link)).find_map(|input| {
        let rest = real.as_ref()?.strip_prefix(input.from.canonicalize().ok()?).ok()?;
        Some(PathBuf::from_iter(input.to.join(rest).components()))
    });
    let to = holder.unwrap_or_else(|| {
        let name = PathBuf::from(from.file_name().unwrap_or_default());
        let is_free = |to: &PathBuf| {
            !names::is_own(to)
                && !folder.join(to).exists()
                && inputs.iter().all(|it| !it.to.starts_with(to))
        };
        let numbered = (1..).map(|number| Path::new(&format!("input-{number}")).join(&name));
        let to = [name.clone()].into_iter().chain(numbered).find(is_free).unwrap_or_default();
        // Without a recipe there is no other way to say that a dataset elsewhere is only read.
        let is_dataset = path.is_absolute()
            && !from.starts_with(&workspace.recipe.root)
            && from.metadata().is_ok_and(|it| it.len() > LARGEST_ELSEWHERE);
        inputs.push(Input::new(
            from,
            to.clone(),
            if is_dataset { InputKind::Data } else { InputKind::Copy },
        ));
        to
    });
    // A name that starts with a dash would read as an option.
    let start = if to.to_string_lossy().starts_with('-') { "./" } else { "" };
    let end = if word.to_string().ends_with('/') { "/" } else { "" };
    *word = Word::literal(format!("{before}{start}{}{end}", to.display()));
}

/// A word that names something in a folder of the user's, which the run's folder will lack.
struct Mention {
    /// The text in front of the path, such as `--input=`.
    before: String,
    path: PathBuf,
}

impl Mention {
    /// A file by its absolute path, or such a folder of the project. Programs stay where they are,
    /// since they may find their libraries by their own place.
    fn absolute(word: &Word, workspace: &Workspace) -> Option<Self> {
        let (text, root) = (word.as_literal()?, &workspace.recipe.root);
        let at = text.find("=/").map_or(0, |sign| sign + 1);
        let (before, name) = text.split_at(if text.starts_with('/') { 0 } else { at });
        let path = Path::new(name);
        let real = path.canonicalize().ok().filter(|_| path.is_absolute())?;
        let Workspace { config, site, .. } = workspace;
        let is_in_store =
            config.store_dir(&site.name).canonicalize().is_ok_and(|it| real.starts_with(it));
        let is_in_project = real.starts_with(root) && real != *root && root.parent().is_some();
        let is_input = match real.is_file() {
            _ if is_in_store || look::is_of_the_system(&real) => false,
            true if is_in_project => !crate::binary::is_elf(&real),
            true => !files::is_executable(&real),
            false => real.is_dir() && is_in_project,
        };
        is_input.then(|| Self { before: before.to_owned(), path: path.components().collect() })
    }

    fn of(word: &Word, folder: &Path, planned: &PlannedPoint, inputs: &[Input]) -> Option<Self> {
        let text = word.as_literal()?;
        // Without a slash, a folder's name is as likely to be a subcommand or a Python module.
        let exists = |name: &str| {
            let path = folder.join(name);
            Path::new(name).is_relative()
                && (path.is_file() || (name.contains('/') && path.is_dir()))
        };
        let starts = [0].into_iter().chain(text.find('=').map(|sign| sign + 1));
        let (before, name) = starts.map(|at| text.split_at(at)).find(|(_, name)| exists(name))?;
        let path = without_dots(name);
        let job = &planned.job;
        let results = job.metric.values().filter_map(|metric| metric.file.as_ref());
        let mut taken = (results.chain(&job.checkpoint).map(Path::new))
            .map(|result| result.strip_prefix(".").unwrap_or(result))
            .chain(inputs.iter().map(|input| input.to.as_path()));
        let is_free = !taken.any(|other| other.starts_with(&path) || path.starts_with(other));
        (is_free && path.file_name().is_some()).then(|| Self { before: before.to_owned(), path })
    }
}
