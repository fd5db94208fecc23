//! Finds the Python that a job will start, notes it in the record, and checks its frameworks.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use crate::check::{COMMANDS, LARGEST_WRAPPER, framework_finding};
use crate::diagnostic::Finding;
use crate::host::{Environment, Word, files};
use crate::job::Setup;
use crate::modules::loaded_in;
use crate::node::GpuModel;
use crate::python::{
    Activation, Installation, InstallationKind, KeptVariables, PythonUsed, UnsuitedBuild,
    has_active_environment, installs_packages,
};
use crate::record::Record;
use crate::run::compose::Composer;
use crate::run::subject::Subject;

/// What has been found of the jobs' interpreters, for all the runs of a call.
#[derive(Default)]
pub(in crate::run) struct PythonLookups {
    shell: Option<Arc<KeptVariables>>,
    /// What the bash around a command does, by that bash. The flag says that it installs packages.
    bash: HashMap<Vec<String>, (Activation, bool)>,
    /// Each key spells out all that the value depends on.
    found: HashMap<String, Option<Rc<JobPython>>>,
    builds: HashMap<(String, Vec<String>), Option<UnsuitedBuild>>,
}

struct JobPython {
    installation: Installation,
    environment: Environment,
    /// A dry run has none.
    used: Option<Arc<PythonUsed>>,
}

/// The parts of a run that decide which Python it starts.
pub(in crate::run) struct PythonChoice<'a> {
    pub command: &'a [Word],
    pub before: Option<&'a str>,
    pub setup: &'a Setup,
}

impl Composer<'_> {
    /// Returns what is wrong with the job's PyTorch or JAX.
    pub(in crate::run) fn note_python(
        &mut self,
        subject: &Subject,
        choice: &PythonChoice,
        record: &mut Record,
    ) -> Option<Finding> {
        let (planned, shell) = (subject.planned, self.workspace.environment);
        let is_wanted = planned.python.is_some() || has_active_environment(shell);
        if self.workspace.recipe.builtin_job.is_some() || !is_wanted {
            return None;
        }
        let keep = || Arc::new(KeptVariables::of(shell, loaded_in(shell)));
        let kept = self.cache.pythons.shell.get_or_insert_with(keep);
        let kept = record.kept_variables.insert(Arc::clone(kept));
        let program = planned.python.as_ref().filter(|_| planned.job.image().is_none())?;
        let (activation, installs) = self.bash_around(choice, program.is_in_script);
        let (key, python) = self.job_python(subject, choice, &activation, installs)?;
        let JobPython { installation, environment, used } = &*python;
        if activation.is_doubtful && installation.kind == InstallationKind::System {
            return None;
        }
        record.python.clone_from(used);
        // pyenv would choose anew in the run's folder.
        if let Some(version) = &installation.pyenv_version {
            Arc::make_mut(kept).values.insert("PYENV_VERSION".into(), version.clone());
        }
        let request = &planned.target.request;
        if request.gpus_per_node == 0 || activation.is_doubtful || installs {
            return None;
        }
        let judge = || {
            let gpus = Vec::from_iter(request.gpu_models.iter().map(|name| GpuModel::find(name)));
            installation.unsuited_build(&program.imports, &gpus, environment)
        };
        let known = self.cache.pythons.builds.entry((key, request.gpu_models.clone()));
        let mut unsuited = known.or_insert_with(judge).clone()?;
        // For another cluster, only a path says which Python is meant there.
        if subject.environment.is_none() || !self.workspace.site.is_here() {
            let is_named = program.starter.contains('/') || activation.prefix.is_some();
            let is_own =
                [InstallationKind::Venv, InstallationKind::Conda].contains(&installation.kind);
            unsuited.is_fatal &= is_own.then_some(is_named)?;
        }
        Some(framework_finding(unsuited))
    }

    /// What `before`, the command and the script that it names do before Python starts.
    fn bash_around(&mut self, choice: &PythonChoice, is_in_script: bool) -> (Activation, bool) {
        let words = choice.command.iter().map(Word::to_string);
        let wrappers = words.take_while(|word| is_in_script || !COMMANDS.is_python(word));
        let key = Vec::from_iter(choice.before.map(String::from).into_iter().chain(wrappers));
        let (base, shell) = (self.base_of_command().to_owned(), self.workspace.environment);
        let read = |key: &Vec<String>| {
            let words = &key[usize::from(choice.before.is_some())..];
            let scripts = words.iter().filter(|_| is_in_script).map(|word| base.join(word));
            let scripts = scripts
                .filter(|path| path.is_file() && path.extension().is_none_or(|it| it != "py"));
            let mut texts = vec![choice.before.unwrap_or_default().to_owned(), words.join(" ")];
            texts.extend(scripts.filter_map(|path| files::read_text(&path, LARGEST_WRAPPER).ok()));
            let bash = texts.join("\n");
            let environment = choice.setup.applied_to(shell);
            (Activation::in_bash(&bash, &environment, &base), installs_packages(&bash))
        };
        self.cache.pythons.bash.entry(key).or_insert_with_key(read).clone()
    }

    /// The job's Python with its key in the cache, if it is known.
    fn job_python(
        &mut self,
        subject: &Subject,
        choice: &PythonChoice,
        activation: &Activation,
        installs: bool,
    ) -> Option<(String, Rc<JobPython>)> {
        let (program, software) = (subject.planned.python.as_ref()?, subject.software);
        let loaded =
            software.loaded.as_ref().map_or(self.workspace.environment, |it| &it.environment);
        let environment = activation.applied_to(choice.setup.applied_to(loaded));
        // A placeholder in the word has been filled in by now.
        let name = Path::new(&program.starter).file_name()?;
        let filled = choice.command.iter().map(|word| word.expand(&environment));
        let starter = match program.starter.contains('{') {
            true => filled.into_iter().find(|word| Path::new(word).ends_with(name))?,
            false => program.starter.clone(),
        };
        let chosen = environment.iter().filter(|(name, _)| {
            name.to_str()
                .is_some_and(|it| it == "PATH" || it.starts_with("PY") || it.starts_with("HSA_"))
        });
        let key = format!(
            "{:?}",
            (&starter, Vec::from_iter(chosen), &program.imports, activation, installs)
        );
        let key = key.replace(&*subject.dir.to_string_lossy(), "");
        if let Some(known) = self.cache.pythons.found.get(&key) {
            return Some((key, Rc::clone(known.as_ref()?)));
        }
        let (base, store) = (self.base_of_command(), &self.builder.store().root);
        let is_dry_run = self.builder.is_dry_run();
        let find = || {
            let mut searched = std::env::split_paths(environment.get("PATH")?);
            let is_unbuilt = software.packages.iter().any(|package| package.built)
                || searched.any(|folder| folder.starts_with(store) && !folder.exists());
            let is_searched = !starter.contains('/');
            if (is_dry_run && is_unbuilt) || (activation.is_lost && is_searched) {
                return None;
            }
            let path = if is_searched { environment.which(&starter)? } else { base.join(&starter) };
            let installation = Installation::behind(&path, &environment, base)?;
            if activation.is_lost && installation.interpreter != path {
                return None;
            }
            // The job gets a frozen copy of the project's own code.
            let left_out = [&self.workspace.recipe.root, store, subject.dir.parent()?];
            let used = (!is_dry_run).then(|| {
                let imports = Vec::from_iter(program.imports.iter().cloned());
                let is_first_on_path = is_searched && activation.prefix.is_none();
                Arc::new(PythonUsed {
                    found_as: is_first_on_path.then_some((starter.clone(), path)),
                    is_changed_by_job: installs,
                    ..PythonUsed::of(&installation, imports, &left_out)
                })
            });
            Some(Rc::new(JobPython { installation, environment: environment.clone(), used }))
        };
        let found = find();
        self.cache.pythons.found.insert(key.clone(), found.clone());
        Some((key, found?))
    }
}
