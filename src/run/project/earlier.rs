//! What earlier trainings have left in a project. A run that took it for its own would go on from it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::Layout;
use super::contents::{SMALL, Size};
use crate::host::git::Git;
use crate::host::{Word, glob};
use crate::python::KNOWN;
use crate::run::compose::Composer;
use crate::run::python::program::PythonProgram;
use crate::snapshot;

/// The text in front of the path that `command[at]` gives as a place to write to, and that path.
pub(in crate::run) fn output_in(command: &[Word], at: usize) -> Option<(&str, &str)> {
    let (word, options) = (command[at].as_literal()?, &KNOWN.project.output_options);
    match word.split_once('=') {
        Some((option, _)) => options.is_match(option).then(|| word.split_at(option.len() + 1)),
        None => {
            let option = command[at.checked_sub(1)?].as_literal()?;
            (option.starts_with('-') && options.is_match(option)).then_some(("", word))
        }
    }
}

fn holds_code(folder: &Path) -> bool {
    !glob::matching_in(folder, Path::new("*.py")).is_empty()
}

impl Composer<'_> {
    /// Whether git tracks the file `path`, or something of substance in that folder.
    fn is_tracked(&self, path: &Path) -> bool {
        if let Some(rerun) = self.workspace.rerun.as_ref().filter(|it| it.top.is_some()) {
            return !rerun.was_old_result(path);
        }
        let git = path.parent().and_then(|it| Git::around(it, self.workspace.environment));
        let listed =
            git.and_then(|it| it.names(&["ls-files", "-z", "--", &path.to_string_lossy()]));
        // An empty folder is kept in git by a hidden file, and a link to a larger disk as itself.
        let is_content = |it: &String| match it.rsplit_once('/') {
            Some((_, own)) => !own.starts_with('.') && !own.ends_with(".md"),
            None => path.is_file(),
        };
        listed.is_some_and(|all| all.iter().any(is_content))
    }

    /// The folders of results in `folder`, which a run gets empty.
    pub(super) fn results_in(&self, folder: &Path, program: &PythonProgram) -> Vec<PathBuf> {
        let (known, saves) = (&KNOWN.project, program.code.shows(&KNOWN.signs.saves));
        let trains = saves && program.framework.picks_gpu();
        let is_result = |name: &String| {
            let (path, lower) = (folder.join(name), name.to_lowercase());
            let is_written = || trains && !program.code.only_loads(&format!("{name}/"));
            let is_known = known.logs.has(&lower)
                || (known.checkpoints.has(&lower)
                    && saves
                    && !program.code.only_loads(&format!("{name}/")))
                || (known.outputs.has(&lower)
                    && (is_written() || !Size::of(&path, SMALL).fits(SMALL)));
            is_known && path.is_dir() && !holds_code(&path) && !self.is_tracked(&path)
        };
        glob::names_in(folder).into_iter().filter(is_result).map(|name| folder.join(name)).collect()
    }

    /// The folders of the project that `command` tells its program to write to.
    pub(super) fn outputs_of(&self, command: &[Word], layout: &Layout) -> Vec<PathBuf> {
        let named = (1..command.len()).filter_map(|at| output_in(command, at));
        let inner = named.map(|(_, path)| crate::run::inputs::without_dots(path));
        let inner =
            inner.filter(|it| it.file_name().is_some() && crate::run::inputs::is_downward(it));
        let folders = inner.map(|it| layout.top.join(&layout.start).join(it));
        let known = &mut self.cache.projects.borrow_mut().outputs;
        let judge = |it: &PathBuf| it.is_dir() && !holds_code(it) && !self.is_tracked(it);
        folders.filter(|it| *known.entry(it.clone()).or_insert_with_key(judge)).collect()
    }

    /// The checkpoints among `paths`, which lie in the project at `root`.
    pub(super) fn checkpoints_among(
        &self,
        paths: impl Iterator<Item = PathBuf>,
        root: &Path,
        program: &PythonProgram,
    ) -> Vec<PathBuf> {
        let (known, code) = (&KNOWN.project, &program.code);
        let saving = Vec::from_iter(code.lines_with(&KNOWN.signs.saves));
        if saving.is_empty() {
            return Vec::new();
        }
        let (learns, text) = (code.shows(&KNOWN.signs.learns), code.text());
        let is_checkpoint = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let is_weights =
                path.extension().is_some_and(|it| known.weights.has(&it.to_string_lossy()));
            let is_saved = is_weights
                && saving.iter().any(|it| snapshot::has_sign(it.as_bytes(), &name))
                && !code.must_load(&name);
            let is_folder =
                known.checkpoint_folders.is_match(&name) && path.is_dir() && !holds_code(path);
            // A folder that holds weights which the code only loads is judged file by file.
            let holds_weights = || glob::names_in(path).iter().any(|it| code.only_loads(it));
            (is_saved
                || (known.checkpoint_files.is_match(&name) && (learns || text.contains(&*name)))
                || (is_folder && !holds_weights()))
                && !code.only_loads(&name)
        };
        let mut found = Vec::from_iter(paths.filter(is_checkpoint));
        found.sort();
        found.dedup_by(|inner, outer| inner.starts_with(outer));
        if let Some(rerun) = self.workspace.rerun.as_ref().filter(|it| it.top.is_some()) {
            found.retain(|path| rerun.was_old_result(path));
        }
        if found.is_empty() {
            return found;
        }
        let tracked = snapshot::tracked(root, self.workspace.environment);
        let is_content = |it: &&String| !it.ends_with(".md") && !it.contains("/.");
        let tracked = Vec::from_iter(tracked.iter().filter(is_content).map(|it| root.join(it)));
        let tracked: HashSet<&Path> = tracked.iter().flat_map(|it| it.ancestors()).collect();
        found.retain(|path| !tracked.contains(&**path));
        found
    }
}
