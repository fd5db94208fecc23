//! Which of a job's GPU models a package is compiled for, and how its compilers are told.

use std::time::Duration;

use super::{BuildTarget, Installed, PackageNode};
use crate::binary::{self, CodeKind};
use crate::diagnostic::console::note_once;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Command, Environment, Sorting, Word};
use crate::node::{Backend, GpuModel, Vendor};
use crate::recipe::{GpuTargets, Placeholders};
use crate::shape::Request;

/// Today's libraries need this compute capability, so a job gets older GPUs only if it asks.
const OLDEST_UNASKED: u32 = 70;
const TIMEOUT: Duration = Duration::from_secs(120);

/// A list of GPU models.
pub type Gpus = Vec<&'static GpuModel>;

impl BuildTarget {
    /// A model for each architecture that the job may land on, the oldest first.
    pub fn gpus(&self) -> Gpus {
        let mut gpus = models(&self.request);
        gpus.order_by_key(|gpu| (gpu.arch.len(), &gpu.arch));
        gpus.dedup_by_key(|gpu| &gpu.arch);
        gpus
    }

    /// The compilers' names for the job's GPUs, such as `sm_75`.
    pub fn architectures(&self) -> Vec<&'static str> {
        architectures(&self.gpus())
    }

    /// The variables that any of the job's GPU models needs.
    pub fn gpu_variables(&self) -> impl Iterator<Item = (&String, &String)> {
        let models =
            if self.request.gpus_per_node > 0 { models(&self.request) } else { Vec::new() };
        models.into_iter().flat_map(|gpu| &gpu.env)
    }

    pub fn uses_gpus(&self) -> bool {
        self.toolchain.backend != Backend::Cpu
    }

    /// Lets `--gpu` choose the backend on a machine that has the compiler and no GPU, as a laptop may.
    pub fn take_backend_of_gpus(&mut self, environment: &Environment) {
        let has_compiler =
            |gpu: &&GpuModel| compiler(gpu).is_some_and(|name| environment.which(name).is_some());
        if let Some(gpu) = self.gpus().first().copied().filter(has_compiler)
            && self.toolchain.backend == Backend::Cpu
        {
            self.toolchain.backend = gpu.backend();
        }
    }

    pub(super) fn gpus_for(&self, node: &PackageNode, built_on: &[Installed]) -> Result<Gpus> {
        let all = self.gpus();
        let inherits = built_on.iter().any(|package| package.node.passes_on_one_gpu());
        let only_one = match node.package.gpu_targets.or(inherits.then_some(GpuTargets::One)) {
            Some(GpuTargets::None) => return Ok(Vec::new()),
            Some(GpuTargets::All) => return Ok(all),
            _ if all.len() < 2 => return Ok(all),
            Some(GpuTargets::One) => true,
            // A placeholder in a flag has room for one value, and a list is the last resort.
            None if node.names_one_gpu() => false,
            None => return Ok(all),
        };
        let oldest = binary::GpuTarget::new(&all[0].arch, CodeKind::Ptx);
        let cards = names(&models(&self.request)).join(", ");
        if all
            .iter()
            .all(|gpu| oldest.runs_on(&binary::GpuTarget::new(&gpu.arch, CodeKind::Native)))
        {
            note_once(format!(
                "what takes one GPU target is built for {}, which runs on all of {cards}; the newer \
                 cards compile it when the program starts, which `--gpu` with one model avoids",
                oldest.arch
            ));
            return Ok(vec![all[0]]);
        }
        match only_one {
            false => Ok(all),
            true => Err(error!(
                "{} is built for one GPU target, and none runs on all of {cards}",
                node.name
            )
            .hint(format!("choose one, as in `--gpu {}`", all[0].name))),
        }
    }
}

fn models(request: &Request) -> Gpus {
    request.gpu_models.iter().filter_map(|name| GpuModel::find(name)).collect()
}

fn names(gpus: &[&GpuModel]) -> Vec<String> {
    gpus.iter().map(|gpu| gpu.name.clone()).collect()
}

pub(super) fn architectures(gpus: &[&'static GpuModel]) -> Vec<&'static str> {
    gpus.iter().map(|gpu| gpu.arch.as_str()).collect()
}

fn compiler(gpu: &GpuModel) -> Option<&'static str> {
    match gpu.vendor {
        Vendor::Nvidia => Some("nvcc"),
        Vendor::Amd => Some("hipcc"),
        Vendor::Intel => None,
    }
}

fn capability(gpu: &GpuModel) -> Option<u32> {
    gpu.arch.strip_prefix("sm_")?.parse().ok()
}

/// The models of `request` without the dated ones, if it has both dated and newer models.
pub fn without_dated_gpus(request: &Request) -> Option<Vec<String>> {
    let is_dated = |gpu: &&GpuModel| capability(gpu).is_some_and(|own| own < OLDEST_UNASKED);
    let (dated, kept): (Gpus, Gpus) = models(request).into_iter().partition(is_dated);
    (!dated.is_empty() && !kept.is_empty()).then(|| {
        note_once(format!(
            "the job is kept off the {} nodes, whose GPUs are too old for much of today's code; \
             `--gpu` can ask for them",
            names(&dated).join(" and ")
        ));
        names(&kept)
    })
}

pub(super) fn describe(gpus: &[&GpuModel], placeholders: &mut Placeholders) {
    let mut set = |name, values: Vec<String>, why| match values.is_empty() {
        true => placeholders.set_absent(name, why),
        false => placeholders.set_words(name, values.iter().map(Word::literal).collect()),
    };
    let why = "the job has no known GPU; name one with `--gpu`, or move this under `[on.cuda]` or `[on.hip]`";
    set("gpu_arch", gpus.iter().map(|gpu| gpu.arch.clone()).collect(), why);
    set("gpu_family", gpus.iter().map(|gpu| gpu.kokkos.clone()).collect(), why);
    set(
        "gpu_cc",
        gpus.iter().filter_map(|gpu| capability(gpu)).map(|cc| cc.to_string()).collect(),
        "the job has no known NVIDIA GPU; name one with `--gpu`, or move this under `[on.cuda]`",
    );
}

/// What tells a vendor's toolkit its targets, so that it never looks at this machine's GPU.
#[derive(Default)]
pub(super) struct Targeting {
    /// CMake's name for the toolkit's language.
    pub language: Option<&'static str>,
    pub cmake_settings: Vec<(&'static str, String)>,
    pub variables: Vec<(&'static str, String)>,
    /// Flags for builds without CMake, and the variable that they are added to.
    pub flags: Option<(&'static str, String)>,
}

impl Targeting {
    pub fn of(gpus: &[&'static GpuModel]) -> Self {
        let each = |write: &dyn Fn(&str) -> String, separator| {
            let targets = gpus.iter().map(|gpu| write(gpu.arch.trim_start_matches("sm_")));
            targets.collect::<Vec<_>>().join(separator)
        };
        let list = each(&str::to_owned, ";");
        match gpus.first().map(|gpu| gpu.vendor) {
            Some(Vendor::Nvidia) => Self {
                language: Some("CUDA"),
                cmake_settings: vec![("CMAKE_CUDA_ARCHITECTURES", list.clone())],
                variables: vec![("CUDAARCHS", list)],
                flags: Some((
                    "NVCC_APPEND_FLAGS",
                    each(
                        &|cc| format!("-gencode=arch=compute_{cc},code=[sm_{cc},compute_{cc}]"),
                        " ",
                    ),
                )),
            },
            Some(Vendor::Amd) => Self {
                language: Some("HIP"),
                cmake_settings: ["CMAKE_HIP_ARCHITECTURES", "GPU_TARGETS", "AMDGPU_TARGETS"]
                    .map(|name| (name, list.clone()))
                    .into(),
                variables: vec![
                    // hipcc reads it when its command line names no target.
                    ("HCC_AMDGPU_TARGET", each(&str::to_owned, ",")),
                    // Without this, hipcc calls nvcc where it finds one.
                    ("HIP_PLATFORM", "amd".into()),
                ],
                flags: Some(("HIPFLAGS", each(&|arch| format!("--offload-arch={arch}"), " "))),
            },
            Some(Vendor::Intel) | None => Self::default(),
        }
    }
}

/// Refuses a GPU that the toolkit on the path cannot compile for.
pub(super) fn check_toolkit(
    gpus: &Gpus,
    request: &Request,
    environment: &Environment,
) -> Result<()> {
    let refusals: Vec<_> =
        gpus.iter().filter_map(|gpu| Some((gpu, refusal(gpu, environment)?))).collect();
    let Some((gpu, (compiler, printed))) = refusals.first() else { return Ok(()) };
    let is_refused = |model: &&GpuModel| refusals.iter().any(|(gpu, _)| gpu.arch == model.arch);
    let others: Gpus = models(request).into_iter().filter(|model| !is_refused(model)).collect();
    let error = error!("{compiler} cannot compile for {} ({})", gpu.arch, gpu.title)
        .quoting(printed)
        .hint("list another version of the toolkit in the toolchain's `modules`");
    Err(match others.is_empty() {
        true => error,
        false => error.hint(format!("or leave it out: `--gpu {}`", names(&others).join(","))),
    })
}

/// The compiler, and the line in which it refuses `gpu`. Other failures are left for the build.
fn refusal(gpu: &GpuModel, environment: &Environment) -> Option<(String, String)> {
    let path = environment.which(compiler(gpu)?)?;
    let arguments = match gpu.vendor {
        Vendor::Nvidia => format!("-arch={} --dryrun -x cu -c /dev/null", gpu.arch),
        _ => format!("--offload-arch={} -### -x hip -c /dev/null", gpu.arch),
    };
    let output =
        Command::new(&path, environment).args(arguments.split(' ')).output(TIMEOUT).ok_or_log()?;
    let number = gpu.arch.trim_start_matches("sm");
    let is_refusal = |line: &&str| {
        line.contains(number) && (line.contains("error:") || line.starts_with("nvcc fatal"))
    };
    Some((path.display().to_string(), output.stderr.lines().find(is_refusal)?.to_owned()))
}
