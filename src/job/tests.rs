//! Plans, and the scripts that are rendered from them.

use std::path::Path;
use std::rc::Rc;

use super::*;
use crate::host::{Environment, Word};
use crate::profiler::{Profiler, ProfilerCall};
use crate::recipe::Bind;
use crate::shape::{JobHost, Shape};
use crate::site::{Config, Site, SiteCatalogue};

const SORTIE: &str = "/store/sortie";

/// A shipped site as it is on a laptop, whatever machine the tests run on.
pub fn site(name: &str) -> Site {
    let catalogue =
        SiteCatalogue::open(&Config::default(), &Environment::default(), Path::new("/"), &[]);
    catalogue.site_without_asking(Some(name)).unwrap()
}

fn words(line: &str) -> Vec<Word> {
    line.split(' ').map(Word::parse).collect()
}

/// The plan of `command` on `site`. `shape` is TOML with `;` between its keys. With `is_standalone`, it
/// does without sortie.
pub fn plan(site: &Site, shape: &str, bind: &str, command: &str, is_standalone: bool) -> JobPlan {
    let shape: Shape = toml::from_str(&shape.replace(';', "\n")).unwrap();
    let request = site.resolve(&shape, &Config::default()).unwrap();
    let toolchain = site.toolchain(None, &request, &Default::default()).unwrap();
    let mpi = MpiInUse::declared(&toolchain);
    let choice = LauncherChoice {
        request: &request,
        under_slurm: true,
        configured: None,
        mpi: mpi.as_ref(),
        needs_mpi: true,
        links_pmix: false,
        plugins: None,
        as_root: false,
    };
    let bind: Bind = serde_json::from_str(bind).unwrap();
    let choice = BindingChoice {
        bind: &bind,
        request: &request,
        policies: &site.binding,
        node: site.node_types(&request)[0].topology(),
        launcher: &choice.launcher().unwrap(),
        can_share_gpus: false,
        framework: None,
    };
    let binding = match is_standalone {
        true => choice.fixed().unwrap().0,
        false => choice.through(Path::new(SORTIE), Vec::new()),
    };
    JobPlan {
        title: "A test.".into(),
        host: JobHost::Batch,
        options: request.options.clone(),
        dir: "/runs/heat/solve-1".into(),
        launch: LaunchPlan {
            binding: Rc::new(binding),
            ranks: request.ranks,
            command: words(command),
            ..LaunchPlan::default()
        },
        supervision: (!is_standalone)
            .then(|| Supervision { sortie: SORTIE.into(), ..Supervision::default() }),
        ..JobPlan::default()
    }
}

#[test]
fn a_whole_job() {
    let mut plan =
        plan(&site("lumi"), "nodes = 2; gpus_per_rank = 1", "\"auto\"", "heat in.toml", false);
    let mut setup = super::Setup::default();
    setup.set("OMP_NUM_THREADS", Word::literal("7"));
    plan.setup = super::SharedSetup::new(setup);
    (plan.before, plan.after) = (Some("mesh >grid\n".into()), Some("plot\n".into()));
    (plan.inputs.checkpoint, plan.launch.restart) =
        (Some("*.chk".into()), Some(words("heat --restart")));
    insta::assert_snapshot!(plan.render());
}

#[test]
fn a_job_without_sortie() {
    let plan = plan(&site("lumi"), "nodes = 1; gpus_per_rank = 1", "\"auto\"", "heat", true);
    insta::assert_snapshot!(plan.render());
}

#[test]
fn the_wrappers_stand_in_their_order() {
    let mut plan =
        plan(&site("lumi"), "ranks = 2; gpus_per_rank = 0", "\"auto\"", "heat $CASE", false);
    let perf = Profiler::all(&[]).unwrap().into_iter().find(|it| it.is_named("perf")).unwrap();
    let call = ProfilerCall::new(&perf, "perf", crate::node::Backend::Cpu);
    plan.launch.profiling =
        Some(call.profiling(&[], &plan.launch.binding.launcher.rank_variables(), None));
    let (carrier, words) = (words("carry"), words("apptainer exec image.sif"));
    plan.launch.container = Some(ContainerStart { carrier, words, stamp: None });
    plan.launch.stdin = Some("in.melt".into());
    let checked = Word::command_line(&plan.words_to_check(&plan.launch.command));
    insta::assert_snapshot!(format!("{}\n\n{checked}", plan.command_line(&plan.launch.command)));
}

#[test]
fn the_launcher_suits_the_mpi_and_the_scheduler() {
    let site = site("lumi");
    let shape: Shape = toml::from_str("nodes = 2\nranks = 4\ngpus_per_rank = 0").unwrap();
    let request = site.resolve(&shape, &Config::default()).unwrap();
    let mut toolchain = site.toolchain(None, &request, &Default::default()).unwrap();
    let mut lines = Vec::new();
    for (kind, under_slurm, plugins, configured) in [
        ("cray-mpich", true, "pmi2", ""),
        ("openmpi", true, "pmix pmi2", ""),
        ("openmpi", true, "pmi2", ""),
        ("openmpi", false, "", ""),
        ("mpich", true, "pmix pmi2", ""),
        ("mpich", true, "pmi2", "mpirun -v"),
        ("mpich", false, "", "srun --exact"),
        ("mpich", true, "pmi2", "jsrun"),
    ] {
        toolchain.mpi = Some(kind.parse::<crate::site::MpiKind>().unwrap().into());
        let split = |text: &str| Vec::from_iter(text.split_whitespace().map(String::from));
        let choice = LauncherChoice {
            request: &request,
            under_slurm,
            configured: Some(&split(configured)),
            mpi: Some(&MpiInUse::declared(&toolchain).unwrap()),
            needs_mpi: true,
            links_pmix: false,
            plugins: Some(&split(plugins)),
            as_root: false,
        };
        let launcher = choice.launcher().unwrap();
        let words = Word::command_line(&launcher.words());
        lines.push(format!(
            "{kind}, Slurm {under_slurm} [{plugins}] [{configured}]: {:?} {words}",
            launcher.kind
        ));
    }
    insta::assert_snapshot!(lines.join("\n"));
}
