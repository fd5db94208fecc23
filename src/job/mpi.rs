//! Which MPI an environment has: its kind, its compiler wrappers, its launcher and its flags.

use std::path::Path;
use std::time::Duration;

use super::ProgramLinkage;
use crate::diagnostic::{OkOrLog, Result};
use crate::host::{Command, Environment, Word};
use crate::site::{MpiKind, MpiSettings, Toolchain};
use crate::slurm::SRUN;

const TIMEOUT: Duration = Duration::from_secs(60);

/// The MPI with which a package is built or a job is launched.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct MpiInUse {
    pub kind: MpiKind,
    /// The compiler wrappers for C, C++ and Fortran.
    pub wrappers: [String; 3],
    /// This is false where only the launcher is installed.
    pub can_compile: bool,
    pub launcher: String,
    pub cflags: Vec<Word>,
    pub libs: Vec<Word>,
    /// The value of `srun --mpi`, where the toolchain gives one.
    pub pmi: Option<String>,
}

impl MpiInUse {
    /// The toolchain's MPI as it is declared, for an environment that cannot be looked at.
    pub fn declared(toolchain: &Toolchain) -> Option<Self> {
        let declared = toolchain.mpi.as_ref().filter(|mpi| mpi.kind != MpiKind::None)?;
        Some(Self::around(declared.cc.as_deref(), declared))
    }

    /// The toolchain's MPI, or else the first on the path. `wanted` overrules the toolchain's kind.
    pub fn find(
        toolchain: &Toolchain,
        wanted: Option<MpiKind>,
        environment: &Environment,
    ) -> Result<Option<Self>> {
        let declared = toolchain.mpi.as_ref().filter(|mpi| suits(wanted, mpi.kind));
        let wanted = declared.map(|mpi| mpi.kind).or(wanted);
        let is_cray = environment.get("CRAY_MPICH_DIR").is_some()
            && wanted.is_none_or(|kind| kind == MpiKind::Mpich);
        match (wanted, declared) {
            (Some(MpiKind::None), _) => return Ok(None),
            (Some(MpiKind::CrayMpich), Some(_)) => return Ok(Self::declared(toolchain)),
            (_, None) if is_cray => {
                return Ok(Some(Self::around(None, &MpiKind::CrayMpich.into())));
            }
            _ => {}
        }
        let own = declared.and_then(|mpi| mpi.cc.as_deref());
        let compiler = toolchain.cc.as_deref().filter(|cc| file_name(cc).starts_with("mpi"));
        let named =
            own.into_iter().chain(compiler).map(|name| Word::parse(name).expand(environment));
        // Debian installs several MPIs side by side, each under its own ending.
        let usual = ["mpicc", "mpicc.openmpi", "mpicc.mpich"].map(String::from);
        let mut other_kind = None;
        for wrapper in named.chain(usual).filter(|name| environment.which(name).is_some()) {
            let Some((kind, flags)) = ask_wrapper(&wrapper, environment) else { continue };
            if !suits(wanted, kind) {
                other_kind.get_or_insert((wrapper, kind));
                continue;
            }
            let mut mpi = Self::around(Some(&wrapper), declared.unwrap_or(&kind.into()));
            mpi.launcher = launcher_beside(&wrapper, environment).unwrap_or(mpi.launcher);
            if mpi.cflags.is_empty() && mpi.libs.is_empty() {
                let links = |flag: &&String| {
                    ["-L", "-l", "-Wl,"].iter().any(|start| flag.starts_with(start))
                };
                mpi.cflags = flags.iter().filter(|flag| !links(flag)).map(Word::literal).collect();
                let libs = flags.iter().filter(|flag| links(flag) || *flag == "-pthread");
                mpi.libs = libs.map(Word::literal).collect();
            }
            return Ok(Some(mpi));
        }
        if let Some(kind) = ask_launcher("mpiexec", environment).filter(|it| suits(wanted, *it)) {
            let mpi = Self::around(None, declared.unwrap_or(&kind.into()));
            return Ok(Some(Self { can_compile: false, ..mpi }));
        }
        match (declared, other_kind) {
            (Some(declared), Some((wrapper, kind))) => Err(error!(
                "toolchain `{}` has {}, but `{wrapper}` belongs to {kind}",
                toolchain.name, declared.kind
            )
            .hint("list that MPI's module in the toolchain's `modules`, or change its `mpi`")),
            _ => Ok(None),
        }
    }

    /// The MPI that launches a program with `linkage`. That is `found`, the toolchain's or the one on
    /// the path, unless the program's library comes from another installation.
    pub fn for_program(
        found: Option<Self>,
        linkage: &ProgramLinkage,
        environment: &Environment,
    ) -> Option<Self> {
        let Some((launcher, kind)) = &linkage.own_launcher else {
            // With no launcher of its own, the program's MPI still decides the plugin of srun.
            let without_launcher = |kind: MpiKind| Self {
                launcher: SRUN.into(),
                can_compile: false,
                ..Self::around(None, &kind.into())
            };
            return found.or(linkage.pmi.and(linkage.mpi).map(without_launcher));
        };
        let on_path = environment.which("mpiexec").and_then(|path| path.canonicalize().ok());
        let launcher = match on_path.is_some() && on_path == launcher.canonicalize().ok() {
            true => "mpiexec".into(),
            false => Word::escape(&launcher.to_string_lossy()),
        };
        let mpi = found.filter(|found| found.kind == *kind);
        Some(Self { launcher, ..mpi.unwrap_or_else(|| Self::around(None, &(*kind).into())) })
    }

    /// Whether it has a launcher other than srun.
    pub(super) fn has_launcher(&self) -> bool {
        self.launcher != SRUN
    }

    fn around(c_wrapper: Option<&str>, declared: &MpiSettings) -> Self {
        let is_cray = declared.kind == MpiKind::CrayMpich;
        let usual = if is_cray { ["cc", "CC", "ftn"] } else { ["mpicc", "mpicxx", "mpif90"] };
        let c_wrapper = c_wrapper.unwrap_or(usual[0]);
        let beside = |given: &Option<String>, name: &str| {
            let sibling = sibling(c_wrapper, name).filter(|_| !is_cray);
            given.clone().or(sibling).unwrap_or(name.to_owned())
        };
        let words = |flags: &[String]| {
            flags.iter().flat_map(|flag| flag.split_whitespace()).map(Word::parse).collect()
        };
        let (cxx, fortran) = (beside(&declared.cxx, usual[1]), beside(&declared.fc, usual[2]));
        Self {
            kind: declared.kind,
            wrappers: [c_wrapper.to_owned(), cxx, fortran],
            can_compile: true,
            launcher: if is_cray { SRUN } else { "mpiexec" }.to_owned(),
            cflags: words(&declared.cflags),
            libs: words(&declared.libs),
            pmi: declared.pmi.clone(),
        }
    }
}

/// Whether `kind` has the binary interface of `wanted`. Any kind suits if none is wanted.
fn suits(wanted: Option<MpiKind>, kind: MpiKind) -> bool {
    wanted.is_none_or(|wanted| (wanted == MpiKind::OpenMpi) == (kind == MpiKind::OpenMpi))
}

pub(super) fn file_name(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or(program)
}

/// `/opt/mpicxx.mpich` for `/opt/mpicc.mpich` and `mpicxx`.
fn sibling(c_wrapper: &str, name: &str) -> Option<String> {
    let own = file_name(c_wrapper);
    let (folder, ending) = (c_wrapper.strip_suffix(own)?, own.strip_prefix("mpicc")?);
    Some(format!("{folder}{name}{ending}"))
}

/// The launcher beside `wrapper`. It is a bare name if the path finds it, so that the script stays plain.
fn launcher_beside(wrapper: &str, environment: &Environment) -> Option<String> {
    let wrapper = environment.which(wrapper)?;
    ["mpiexec", "mpirun"].into_iter().find_map(|name| {
        let path = sibling(wrapper.to_str()?, name).filter(|path| Path::new(path).is_file())?;
        let name = file_name(&path);
        let is_on_path = environment.which(name).is_some_and(|found| found == Path::new(&path));
        Some(if is_on_path { name.to_owned() } else { path })
    })
}

/// The kind of a compiler wrapper, and the flags that it adds.
fn ask_wrapper(wrapper: &str, environment: &Environment) -> Option<(MpiKind, Vec<String>)> {
    let ask = |it: &str| Command::new(wrapper, environment).arg(it).output(TIMEOUT).ok_or_log();
    let shown = ask("-show").filter(|shown| shown.succeeded())?.stdout;
    let is_open_mpi = ask("--showme:version")
        .is_some_and(|it| it.succeeded() && (it.stdout + &it.stderr).contains("Open MPI"));
    let has_intel_wrappers = || {
        let real = environment.which(wrapper).and_then(|path| path.canonicalize().ok());
        real.is_some_and(|it| {
            ["mpiicx", "mpiicc"].iter().any(|name| it.with_file_name(name).exists())
        })
    };
    let kind = match environment.get("I_MPI_ROOT") {
        _ if is_open_mpi => MpiKind::OpenMpi,
        Some(root) if shown.contains(root) => MpiKind::IntelMpi,
        _ if has_intel_wrappers() => MpiKind::IntelMpi,
        _ => MpiKind::Mpich,
    };
    let words = shlex::split(&shown.replace("-Xlinker ", "-Wl,"))?;
    Some((kind, words.into_iter().skip_while(|word| !word.starts_with('-')).collect()))
}

fn ask_launcher(program: &str, environment: &Environment) -> Option<MpiKind> {
    let output = Command::new(program, environment).arg("--version").output(TIMEOUT).ok_or_log()?;
    let version = output.stdout + &output.stderr;
    let signs = [
        ("Open MPI", MpiKind::OpenMpi),
        ("OpenRTE", MpiKind::OpenMpi),
        ("Intel", MpiKind::IntelMpi),
        ("HYDRA", MpiKind::Mpich),
    ];
    signs.into_iter().find(|(sign, _)| version.contains(sign)).map(|(_, kind)| kind)
}
