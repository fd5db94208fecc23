//! A profiler runs inside the container. From outside it would lose the program to a setuid
//! runtime, could not preload its libraries, and would find no symbols.

use std::path::PathBuf;

use indexmap::IndexMap;

use super::inside::Inside;
use super::lent::HostFiles;
use super::survey::Question;
use super::{Contained, KNOWLEDGE};
use crate::diagnostic::text::quoted_list;
use crate::diagnostic::{Error, Result};
use crate::host::{Environment, Word, shell};
use crate::job::Profiling;
use crate::run::compose::Composer;
use crate::run::subject::Subject;

/// It starts the tool in each rank.
const SHELL: &str = "bash";

#[derive(Default)]
pub struct ProfilerInside {
    /// `None` without a profiler, or where the image was not examined.
    pub program: Option<String>,
    /// Those of the program and the shell that the image lacks.
    pub lent: IndexMap<String, HostFiles>,
}

impl Composer<'_> {
    /// The image's own profiler, or else one that the host can lend.
    pub(super) fn profiler_in(
        &self,
        subject: &Subject,
        inside: &mut Inside,
        host: &Environment,
    ) -> Result<ProfilerInside> {
        let names = subject.planned.profilers.names(self.order);
        let programs = Vec::from_iter(names.iter().map(|(it, name)| it.program(name)));
        let mut lent = IndexMap::new();
        let mut provide = |program: &str| -> Result<bool> {
            if inside.ask::<PathBuf>(Question::Program(program.into()))?.is_some() {
                return Ok(true);
            }
            let path =
                host.which(program).filter(|_| KNOWLEDGE.lent.iter().any(|it| it == program));
            let loan = path.and_then(|path| HostFiles::of(program, &path, host).ok());
            Ok(loan.map(|loan| lent.insert(program.to_owned(), loan)).is_some())
        };
        for program in &programs {
            if provide(program)? && provide(SHELL)? {
                return Ok(ProfilerInside { program: Some(program.clone()), lent });
            }
        }
        if programs.is_empty() {
            return Ok(ProfilerInside::default());
        }
        Err(Error::new(format!("the image has no profiler {}", quoted_list(&programs))).hint(
            "install it there, or bring the host's in with APPTAINER_BIND and APPTAINERENV_APPEND_PATH in `env`",
        ))
    }
}

impl Contained {
    /// The program of the profiler that the container has.
    pub fn profiler(&self) -> Option<&str> {
        self.profiler.program.as_deref()
    }

    /// Makes the profiler's words suit the container, and its steps call the tool there.
    pub fn take_in(&self, profiling: &mut Profiling) {
        let mut words = Vec::from_iter(profiling.words.iter().map(Word::to_string));
        for (program, lent) in &self.profiler.lent {
            let [own, lent] = [program, &shell::join(&lent.words)].map(|it| format!("exec {it} "));
            words.iter_mut().for_each(|word| *word = word.replace(&own, &lent));
        }
        if let Some(shell) = self.profiler.lent.get(SHELL) {
            words.splice(..1, shell.words.clone());
        }
        profiling.words = words.iter().map(Word::literal).collect();

        let enter = shell::join(&self.words);
        let tool = self.profiler().map(|name| {
            let words =
                self.profiler.lent.get(name).map_or(name.into(), |it| shell::join(&it.words));
            (name, format!("{name}() {{ command_not_found_handle {words} \"$@\"; }}\n"))
        });
        let (name, function) = tool.unwrap_or_default();
        // The first line of `before` makes the folder.
        for steps in [&mut profiling.before, &mut profiling.after] {
            if steps.lines().count() > 1 {
                *steps = format!(
                    "# All but the system's own programs run in the image.\n\
                     sortie_path=$PATH PATH=/usr/bin:/bin\n\
                     # shellcheck disable=SC2317,SC2329 # bash calls it\n\
                     command_not_found_handle() {{ PATH=$sortie_path {enter} \"$@\"; }}\n\
                     {function}{steps}\
                     PATH=$sortie_path\nunset -f command_not_found_handle {name}\n"
                );
            }
        }
    }
}
