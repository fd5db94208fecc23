//! The environment of a build or a job: modules, then Python's environment, search paths and variables.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::rc::Rc;

use indexmap::IndexMap;

use super::{PythonEnvironment, names};
use crate::host::{Environment, Word};
use crate::modules::{ModuleGuard, ModuleList, RESTORE_VERSIONS};

/// The modules, search paths and variables of a build or a job.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Setup {
    pub modules: ModuleList,
    /// Whether the modules could not be loaded here, and so are as the user wrote them.
    pub has_untried_modules: bool,
    pub module_guard: ModuleGuard,
    /// The venv or conda environment, which is entered once the modules are loaded.
    pub python: Option<PythonEnvironment>,
    /// The folders that go in front of each search path.
    paths: IndexMap<&'static str, Vec<PathBuf>>,
    /// The folders that go in front of `PYTHONPATH`, once the variables are set.
    pub python_path: Vec<PathBuf>,
    /// The order matters, since a value may use an earlier one, its own included.
    variables: Vec<(String, Word)>,
    /// Variables that a module sets, and that the job is better without.
    pub unset: Vec<&'static str>,
}

/// A `Setup` that changes no more. The runs of a sweep mostly share one, whose bash is then written once.
#[derive(Default)]
pub struct SharedSetup {
    setup: Setup,
    for_script: OnceCell<String>,
    for_run: OnceCell<String>,
}

impl SharedSetup {
    pub fn new(setup: Setup) -> Rc<Self> {
        Rc::new(Self { setup, ..Self::default() })
    }

    pub fn for_script(&self) -> &str {
        self.for_script.get_or_init(|| self.setup.for_script())
    }

    pub fn for_run(&self) -> &str {
        self.for_run.get_or_init(|| self.setup.for_run(names::EVENTS))
    }
}

impl std::ops::Deref for SharedSetup {
    type Target = Setup;

    fn deref(&self) -> &Setup {
        &self.setup
    }
}

impl Setup {
    pub fn put_first(&mut self, path: &'static str, folder: PathBuf) {
        let folders = self.paths.entry(path).or_default();
        folders.retain(|other| *other != folder);
        folders.insert(0, folder);
    }

    pub fn set(&mut self, name: &str, value: Word) {
        let setting = (name.to_owned(), value);
        if self.variables.iter().rfind(|(other, _)| other == name) != Some(&setting) {
            self.variables.push(setting);
        }
    }

    pub fn sets(&self, name: &str) -> bool {
        self.variables.iter().any(|(other, _)| other == name)
    }

    pub fn paths(&self) -> &IndexMap<&'static str, Vec<PathBuf>> {
        &self.paths
    }

    /// Each search path, and the folders that go in front of it.
    pub fn search_paths(&self) -> impl Iterator<Item = (&str, &[PathBuf])> {
        let paths = self.paths.iter().map(|(name, folders)| (*name, &folders[..]));
        let programs = self.python.iter().map(|it| ("PATH", std::slice::from_ref(it.programs())));
        let paths = programs.chain(paths);
        paths.chain([("PYTHONPATH", &self.python_path[..])]).filter(|(_, it)| !it.is_empty())
    }

    /// The variables and their values, in the order in which they are set.
    pub fn assignments(&self) -> &[(String, Word)] {
        &self.variables
    }

    /// The last value of each variable, unexpanded, so that no secret reaches a record.
    pub fn variables(&self) -> IndexMap<String, String> {
        self.variables.iter().map(|(name, value)| (name.clone(), value.to_string())).collect()
    }

    /// Bash for a script under `set -e`, which stops unless the modules really load.
    pub fn for_script(&self) -> String {
        let confirmation = self.modules.confirmation(self.has_untried_modules);
        self.modules.loading() + &confirmation + &self.exports()
    }

    /// As `for_script`, for a run's job, which gets the modules of its submission and notes them in `events`.
    pub fn for_run(&self, events: &str) -> String {
        let ModuleGuard { before, after } = &self.module_guard;
        let mut lines = format!("{before}{}{after}", self.modules.loading());
        if self.modules.may_fall_back() {
            lines += &format!(
                "# A later attempt gets the versions that the first one of its build got.\n\
                 IFS=: read -ra sortie_modules <<<\"$(awk '$7 == \"rebuilt\" {{ m = \"\" }} $5 == \"modules\" && m == \"\" {{ m = $6 }} END {{ print m }}' {events})\"\n\
                 {RESTORE_VERSIONS}"
            );
        }
        lines += &self.modules.confirmation(self.has_untried_modules);
        if self.modules.wanted().next().is_some() {
            lines += "sortie_note modules \"$LOADEDMODULES\"\n";
        }
        lines + &self.exports()
    }

    /// Bash for `eval` in a person's own shell, which must never exit.
    pub fn for_shell(&self) -> String {
        let mut loading = self.modules.loading();
        if self.modules.reset.is_some() {
            loading = format!(
                "sortie_was=$(command -v sortie || true) # it may come from a module too\n{loading}\
                 command -v sortie >/dev/null || PATH+=${{sortie_was:+:${{sortie_was%/*}}}}\n"
            );
        }
        loading + &self.exports()
    }

    /// The modules and variables alone, for a person to read.
    pub fn summary(&self) -> String {
        let modules = Some(&self.modules.names).filter(|names| !names.is_empty());
        let variables = Self { variables: self.variables.clone(), ..Self::default() };
        let load = modules.map(|it| format!("module load {}\n", crate::host::shell::join(it)));
        load.unwrap_or_default() + &variables.exports()
    }

    fn exports(&self) -> String {
        let put_first = |(name, folders): (&&str, &Vec<PathBuf>)| {
            let folders: Vec<Word> = folders.iter().map(|folder| Word::path(folder)).collect();
            let folders = Word::join(&folders, ":").inside_double_quotes();
            format!("export {name}=\"{folders}${{{name}:+:${name}}}\"\n")
        };
        let export = |(name, value): &(String, Word)| format!("export {name}={}\n", value.quoted());
        let python_path = Some((&"PYTHONPATH", &self.python_path)).filter(|(_, it)| !it.is_empty());
        let (paths, variables) =
            (self.paths.iter().map(put_first), self.variables.iter().map(export));
        let unset = self.unset.iter().map(|name| format!("unset {name}\n"));
        let entering = self.python.iter().map(PythonEnvironment::lines);
        entering
            .chain(paths)
            .chain(unset)
            .chain(variables)
            .chain(python_path.map(put_first))
            .collect()
    }

    /// What the exports make of `with_modules`, in which the modules are already loaded.
    pub fn applied_to(&self, with_modules: &Environment) -> Environment {
        let entered = self.python.as_ref().map(|python| python.applied_to(with_modules));
        let mut environment = entered.unwrap_or_else(|| with_modules.clone());
        for (name, folders) in &self.paths {
            let folders = folders.iter().map(|folder| folder.to_string_lossy());
            let entries: Vec<_> = folders.chain(environment.get(name).map(Into::into)).collect();
            environment.set(name, entries.join(":"));
        }
        for (name, value) in &self.variables {
            environment.set(name, value.expand(&environment));
        }
        environment
    }
}
