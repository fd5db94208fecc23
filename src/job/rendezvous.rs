//! What a job's script does so that the processes of PyTorch or JAX find each other.

use std::path::Path;

use super::{JobPlan, LauncherKind, Supervision, names};
use crate::host::Word;
use crate::host::shell::quote_path;
use crate::shape::JobHost;

/// How the processes of a job under `torch` or `jax` meet.
#[derive(Clone, Default)]
pub struct Rendezvous {
    /// Whether a launcher starts them through the file `names::WORKER`.
    pub binds_workers: bool,
    /// For a launcher that reads the file `names::HOSTS`: the nodes, and the processes on each.
    pub hosts: Option<(u32, u32)>,
}

/// Another launch in the caller's shell may have left these behind.
const FORGET: &str = "unset MASTER_ADDR MASTER_PORT JAX_COORDINATOR_ADDRESS JAX_LOCAL_DEVICE_IDS\n";

impl JobPlan {
    /// The lines that come before the job's own variables.
    pub(super) fn forgetting(&self) -> &'static str {
        if self.launch.rendezvous.is_some() { FORGET } else { "" }
    }

    /// The lines that come just before the command.
    pub(super) fn meeting(&self) -> String {
        let Some(rendezvous) = &self.launch.rendezvous else { return String::new() };
        let mut lines = String::from_iter(self.supervision.iter().map(|it| self.port(it)));
        if let Some((nodes, each)) = rendezvous.hosts {
            let file = quote_path(&self.dir.join(names::HOSTS));
            lines += &format!("printf 'node%s slots={each}\\n' {{1..{nodes}}} >{file}\n");
        }
        let binder = self.supervision.as_ref().filter(|_| rendezvous.binds_workers);
        lines + &String::from_iter(binder.map(|it| worker(&it.sortie)))
    }

    fn port(&self, supervision: &Supervision) -> String {
        let launcher = &self.launch.binding.launcher;
        let mut ask = format!("{} supervise port", quote_path(&supervision.sortie));
        if self.host != JobHost::Batch {
            ask += " \"$sortie_dir\"";
        }
        // In an allocation, the script need not be on the node of the first rank.
        if self.host == JobHost::Allocation && launcher.kind == LauncherKind::Srun {
            ask = format!("{} {ask} | grep -o '[0-9]*$'", Word::command_line(&launcher.words()));
        }
        format!("MASTER_PORT=${{MASTER_PORT:-$({ask})}}\nexport MASTER_PORT\n")
    }
}

/// Bash that writes the program which a launcher runs in place of Python.
fn worker(sortie: &Path) -> String {
    let (file, cpus, sortie) = (names::WORKER, names::WORKER_CPUS, quote_path(sortie));
    format!(
        r#"cat >{file} <<'END'
#!/bin/bash
# Gives one of the launcher's processes the cores near its GPU, and keeps its lines whole.
(($#)) || exit 0
IFS= read -rd '' python <"/proc/$PPID/cmdline"
read -ra cpus <<<"${cpus}"
((${{#cpus[@]}} != LOCAL_WORLD_SIZE)) || taskset -pc "${{cpus[LOCAL_RANK]}}" $$ &>/dev/null
unset PYTHON_EXEC {cpus}
[[ $1 != --local_rank=* ]] || set -- "$2" "$1" "${{@:3}}" # deepspeed puts this before the script
[[ -f /dev/stdout || -f /dev/stderr ]] && exec "$python" "$@"
exec {sortie} supervise attach "${{0%/*}}" -- "$python" "$@"
END
chmod +x {file}
if [[ -z ${{PYTHON_EXEC:-}} ]] && ./{file} 2>/dev/null; then export PYTHON_EXEC=$sortie_dir/{file}; fi
"#
    )
}
