//! Which profilers suit a job.

use std::rc::Rc;

use super::Profiler;
use crate::diagnostic::text::quoted_list;
use crate::diagnostic::{Error, Result};
use crate::host::{Environment, Sorting};
use crate::node::{Backend, GpuModel};

const AUTO: &str = "auto";

/// The profilers that `--profiler` may mean, the best first. A job without the flag has none.
#[derive(Default, Clone)]
pub struct Candidates {
    wanted: String,
    pub suitable: Vec<Rc<Profiler>>,
    /// The names of all profilers, which `profiler_args` may use as keys.
    pub(super) known_names: Rc<Vec<String>>,
}

impl Candidates {
    /// Starts from `all` profilers, and refuses a name `wanted` that none of them has.
    pub fn among(all: Vec<Profiler>, wanted: &str) -> Result<Self> {
        let mut suitable = Vec::from_iter(all.into_iter().map(Rc::new));
        suitable.order_by_key(|profiler| std::cmp::Reverse(profiler.preference));
        let known_names = Rc::new(Vec::from_iter(suitable.iter().flat_map(|it| it.names.clone())));
        if !wanted.eq_ignore_ascii_case(AUTO) && !suitable.iter().any(|it| it.is_named(wanted)) {
            let names = known_names.iter().map(String::as_str).chain([AUTO]);
            return Err(Error::unknown("profiler", wanted, names));
        }
        Ok(Self { wanted: wanted.to_owned(), suitable, known_names })
    }

    /// The candidates that can measure the job called `job`. It is an error if there are none.
    pub fn for_job(&self, job: &str, backend: Backend, gpus: &[&GpuModel]) -> Result<Self> {
        let (wanted, mut suitable) = (&self.wanted, self.suitable.clone());
        suitable.retain(|it| match wanted.eq_ignore_ascii_case(AUTO) {
            true => it.auto.contains(&backend),
            false => {
                it.is_named(wanted) && (it.backends.is_empty() || it.backends.contains(&backend))
            }
        });
        let unsuited = format!("profiler `{wanted}` does not suit job `{job}`");
        if suitable.is_empty() {
            return Err(error!("{unsuited}, whose backend is {backend}")
                .hint("`--profiler auto` picks one that does"));
        }
        for gpu @ GpuModel { title, arch, .. } in gpus {
            suitable.retain(|profiler| profiler.measures(gpu));
            if suitable.is_empty() {
                let message = format!("{unsuited}: it cannot measure the {title} ({arch})");
                let hint = "choose another model with `--gpu`, or another profiler";
                return Err(Error::new(message).hint(hint));
            }
        }
        Ok(Self { suitable, ..self.clone() })
    }

    /// Each candidate under each of its names, with the name that was asked for first.
    pub fn names(&self) -> Vec<(&Profiler, &str)> {
        let mut names: Vec<(&Profiler, &str)> = (self.suitable.iter())
            .flat_map(|it| it.names.iter().map(move |name| (&**it, name.as_str())))
            .collect();
        names.order_by_key(|(_, name)| *name != self.wanted);
        names
    }

    /// The program of each of `names`.
    pub fn programs(&self) -> Vec<String> {
        self.names().iter().map(|(profiler, name)| profiler.program(name)).collect()
    }

    pub fn installed(&self, environment: &Environment) -> Option<(&Profiler, &str)> {
        self.names().into_iter().find(|(it, name)| environment.which(&it.program(name)).is_some())
    }

    /// The error for a job that has none of the candidates.
    pub fn missing(&self) -> Error {
        let (programs, name) = (quoted_list(self.programs()), self.names()[0].1);
        error!("the job's PATH has no profiler {programs}").hint(format!(
            "add its module to the job's `modules`, or a `[package.{name}]` to the recipe"
        ))
    }
}
