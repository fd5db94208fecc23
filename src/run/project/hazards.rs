//! What a Python job's own scripts and settings would undo: its copy of the project, or its one world.

use std::path::Path;

use super::Layout;
use crate::diagnostic::text::count;
use crate::diagnostic::{Error, OkOrLog, Result};
use crate::host::{Word, files};
use crate::python::KNOWN;
use crate::record::{Record, WatchKind};
use crate::run::PlannedPoint;
use crate::run::compose::Composer;
use crate::run::python::program::PythonProgram;

/// So many files of settings are searched, of at most this size.
const MOST_SETTINGS: usize = 2000;
const LARGEST_SETTINGS: u64 = 1 << 20;

impl Composer<'_> {
    /// `has_import_path` says that the job relies on `PYTHONPATH` to lead Python away from the checkout.
    pub(in crate::run) fn guard_project(
        &mut self,
        point: &PlannedPoint,
        layout: &Layout,
        (command, has_import_path): (&[Word], bool),
        record: &mut Record,
    ) -> Result<()> {
        let Some(program) = &point.python else { return Ok(()) };
        let (job, address) = super::key_of(point);
        // The points of a sweep mostly differ in their arguments, which seldom matter here.
        let (signs, typed) = (&KNOWN.scripts, typed_line(command));
        let telling =
            [&signs.installs_project, &signs.ignores_path, &signs.sets_path, &signs.goes_to];
        let is_telling = KNOWN.node_count.setting.is_match(&typed)
            || telling.iter().any(|it| it.is_match(&typed));
        let own = (&point.job.case, is_telling.then_some(typed));
        let key = (job, address, point.target.request.nodes, format!("{own:?}"));
        let known = self.cache.projects.borrow().uses_checkout.get(&key).copied();
        let uses_checkout = match known {
            Some(known) => known,
            None => {
                self.find_hazards(point, program, layout, (command, has_import_path), record)?
            }
        };
        self.cache.projects.borrow_mut().uses_checkout.insert(key, uses_checkout);
        for file in program.code.files.iter().filter(|_| uses_checkout) {
            record.watched.push(self.watch(file, WatchKind::Data, None));
        }
        Ok(())
    }

    /// Returns whether a line leads the job to the checkout.
    fn find_hazards(
        &mut self,
        point: &PlannedPoint,
        program: &PythonProgram,
        layout: &Layout,
        (command, has_import_path): (&[Word], bool),
        record: &Record,
    ) -> Result<bool> {
        let place = point.job.document.locate(&["command"]).filter(|_| !self.options.is_ad_hoc());
        let typed = typed_line(command);
        let before = point.job.document.strings().into_iter().filter(|(key, _)| *key == "before");
        let texts = before.map(|(_, text)| text).chain([&*program.scripts, &typed]);
        let lines = texts.flat_map(str::lines).map(str::trim).filter(|it| !it.starts_with('#'));
        let (lines, signs) = (Vec::from_iter(lines), &KNOWN.scripts);
        let has_own_environment = lines.iter().any(|line| signs.makes_environment.is_match(line));
        if let Some(line) =
            lines.iter().find(|it| signs.installs_project.is_match(it) && !has_own_environment)
        {
            return Err(error!("`{line}` would make your environment import from this run's copy of the project")
                .at(place)
                .hint("take that line out, and run it once yourself; the job gets the submitted code all the same"));
        }
        let drops_path = |line: &str| {
            has_import_path
                && (signs.ignores_path.is_match(line)
                    || (signs.sets_path.is_match(line) && !signs.keeps_path.is_match(line)))
        };
        let into_checkout =
            |line: &str| signs.goes_to.is_match(line) && self.names_checkout(line, layout);
        let of_code = || program.code.lines_with(&signs.goes_to).find(|line| into_checkout(line));
        let found = lines.iter().copied().find(|line| drops_path(line) || into_checkout(line));
        let found = found.or_else(of_code);
        if let Some(line) = found {
            let hint = match drops_path(line) {
                true => "let Python keep the `$PYTHONPATH` that the job has set",
                false => "use a relative path, which leads into the run's copy",
            };
            let problem = format!(
                "`{}` leads the job to your checkout, so it fails if you edit the code before it ends",
                line.trim()
            );
            self.warnings.warn_once(&Error::new(problem).at(place.clone()).hint(hint));
        }
        if let Some(line) =
            program.code.lines_with(&KNOWN.signs.leaves_folder).find(|it| !it.contains("__file__"))
            && layout.start.as_os_str().is_empty()
        {
            let problem = format!(
                "`{}` leads out of the project, and from the run's folder to another place",
                line.trim()
            );
            self.warnings
                .warn_once(&Error::new(problem).at(place.clone()).hint("write that path in full"));
        }
        self.require_node_count(point, program, &format!("{}\n{typed}", lines.join("\n")), record)
            .map_err(|error| error.at(place))?;
        Ok(found.is_some())
    }

    /// Whether `line` has the path of the project, or of a folder of its code.
    fn names_checkout(&self, line: &str, layout: &Layout) -> bool {
        let home = self.workspace.environment.get("HOME").unwrap_or("~");
        let line =
            line.replace("${HOME}", home).replace("$HOME", home).replace("~/", &format!("{home}/"));
        let words = line.split(|c: char| c.is_whitespace() || "\"'=:;(),".contains(c));
        let mut paths = words.filter(|it| it.starts_with('/')).map(Path::new);
        paths.any(|path| {
            let is_installed = path.ancestors().any(super::contents::is_environment)
                || self.builder.own_folders().iter().any(|own| path.starts_with(own));
            let is_code = path.is_dir() || path.extension().is_some_and(|it| it == "py");
            is_code
                && !is_installed
                && path.canonicalize().is_ok_and(|it| it.starts_with(&layout.frozen))
        })
    }

    /// Lightning takes one node unless it is told otherwise, and may then train alone on each.
    fn require_node_count(
        &mut self,
        point: &PlannedPoint,
        program: &PythonProgram,
        scripts: &str,
        record: &Record,
    ) -> Result<()> {
        let (known, nodes) = (&KNOWN.node_count, point.target.request.nodes);
        let Some(package) = program.imports.iter().find(|it| known.packages.has(it)) else {
            return Ok(());
        };
        let is_installed = record.python.as_ref().is_some_and(|it| {
            it.inventory.packages.keys().any(|name| name.replace('-', "_") == *package)
        });
        let has_it = |text: &str| known.setting.is_match(text);
        let of_job = || {
            point
                .job
                .env
                .0
                .keys()
                .map(String::as_str)
                .chain(self.workspace.environment.names())
                .any(has_it)
        };
        if nodes == 1
            || !is_installed
            || !program.code.shows(&known.calls)
            || has_it(scripts)
            || of_job()
            || has_it(&program.code.text())
        {
            return Ok(());
        }
        let listed = self.builder.frozen().flat_map(|frozen| {
            let snapshot = &frozen.source.snapshot;
            snapshot.listing.entries.keys().map(|name| snapshot.root.join(name))
        });
        let named = record.inputs.iter().map(|input| input.from.clone());
        let is_settings = |file: &std::path::PathBuf| {
            file.extension().is_some_and(|it| known.files.has(&it.to_string_lossy()))
        };
        let read = |file: std::path::PathBuf| files::read_text(&file, LARGEST_SETTINGS).ok_or_log();
        if named
            .chain(listed)
            .filter(is_settings)
            .take(MOST_SETTINGS)
            .filter_map(read)
            .any(|it| has_it(&it))
        {
            return Ok(());
        }
        Err(error!(
            "`{package}` uses one node unless it is told otherwise, and the job has {}",
            count(nodes, "node")
        )
        .hint(known.fix.replace("{nodes}", &nodes.to_string())))
    }
}

fn typed_line(command: &[Word]) -> String {
    Vec::from_iter(command.iter().map(Word::to_string)).join(" ")
}
