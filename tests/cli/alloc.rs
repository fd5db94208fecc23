//! `alloc`, on real Slurm and through a real terminal.

use crate::support::{Cluster, Sandbox, require, wait_until};

/// A tmux server of the sandbox's own, with `sortie ARGS` in its one window.
struct Terminal<'a>(&'a Sandbox);

impl<'a> Terminal<'a> {
    fn open(sandbox: &'a Sandbox, args: &str) -> Self {
        let terminal = Self(sandbox);
        let command = format!("sortie {args}; echo ended with $?; exec sleep 600");
        terminal.tmux(&["new-session", "-d", "-x", "150", "-y", "60", &command]);
        terminal
    }

    fn tmux(&self, args: &[&str]) -> String {
        self.0.run("tmux", [&["-S", "tmux.socket", "-f", "/dev/null"], args].concat()).stdout
    }

    fn types(&self, line: &str) {
        self.tmux(&["send-keys", line, "Enter"]);
    }

    #[track_caller]
    fn shows(&self, text: &str) {
        wait_until(text, || self.tmux(&["capture-pane", "-p", "-J"]).contains(text));
    }
}

impl Drop for Terminal<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.tmux(&["capture-pane", "-p"]));
        }
        self.tmux(&["kill-server"]);
    }
}

/// A project called `name`, which loads MPICH.
fn project(name: &str) -> Sandbox {
    let mut sandbox = Sandbox::on(Cluster::shared());
    sandbox.env("SHELL", "/bin/bash");
    sandbox.recipe(&format!("name = '{name}'\ntoolchain.default.modules = ['mpich']"));
    sandbox.write("../home/.bashrc", "PS1='ready on \\h> '\nmodule purge\n");
    sandbox
}

#[track_caller]
fn assert_released(sandbox: &Sandbox, name: &str) {
    let listing = format!("squeue -h -n {name}-alloc");
    wait_until("the allocation is gone", || sandbox.bash(&listing).success().stdout.is_empty());
}

#[test]
fn a_shell_has_the_node_its_gpus_and_the_toolchain() {
    if !require("tmux") {
        return;
    }
    let sandbox = project("shell");
    let terminal =
        Terminal::open(&sandbox, "alloc --partition ckpt --gpu rtx6k --ssh=gate.example.org");
    terminal.shows("ready on g3004> ");
    terminal.shows("HostName g3004");
    terminal.shows("@gate.example.org");
    terminal.types(
        "echo got $LOADEDMODULES $SLURM_GPUS_ON_NODE ${SLURM_MPI_TYPE:-unset} $(tty | cut -c1-8)",
    );
    terminal.shows("got mpich/4.0.2 1 unset /dev/pts");
    terminal.types("sh -c 'echo asleep $((1 + 1)); exec sleep 600'");
    terminal.shows("asleep 2");
    terminal.tmux(&["send-keys", "C-c"]);
    terminal.types("srun echo step $((6 * 7)); sortie run -- hostname");
    terminal.shows("step 42");
    terminal.shows("which you already hold");
    terminal.shows("Passed");
    terminal.types("exit 3");
    terminal.shows("ended with 3");
    assert_released(&sandbox, "shell");
}

#[test]
fn a_closed_terminal_or_ctrl_c_in_the_queue_leaves_nothing() {
    if !require("tmux") {
        return;
    }
    let sandbox = project("closed");
    Terminal::open(&sandbox, "alloc").shows("ready on n300");
    assert_released(&sandbox, "closed");

    let sandbox = project("queued");
    let terminal = Terminal::open(&sandbox, "alloc --sbatch=--begin=now+1hour");
    terminal.shows("queued and waiting");
    terminal.tmux(&["send-keys", "C-c"]);
    assert_released(&sandbox, "queued");
}

#[test]
fn a_command_runs_once_and_gives_its_status() {
    let sandbox = project("command");
    let script = "echo $HOSTNAME $LOADEDMODULES $SLURM_JOB_NUM_NODES \"$1\"; exit 7";
    let args = ["alloc", "--nodes=2", "--ranks=2", "--", "bash", "-c", script, "-", "it's $x"];
    assert_eq!(sandbox.sortie(args).status(7).stdout, "n3001 mpich/4.0.2 2 it's $x\n");
    assert_released(&sandbox, "command");
    sandbox.call("alloc --reservation nope -- true").status(2).says("reservation");
    sandbox.call("alloc --x11 -- true").status(2).says("ssh -X");
    sandbox
        .recipe("toolchain.default.modules = ['mpihc']")
        .call("alloc")
        .status(2)
        .says("`mpich`?");
    assert_eq!(Sandbox::new().call("alloc -- echo here").success().stdout, "here\n");
}

#[test]
fn the_centres_interactive_lines_need_no_slurm_flags() {
    let sandbox = Sandbox::new();
    let lines = [
        "adastra --nodes 1 --time 100m",
        "adastra --gpus-per-node 8 --ranks 1 --cores-per-rank 32 --reservation Hackathon",
        "klone --partition ckpt-all --gpu 2080ti,a40 --memory 24G --time 2h",
        "klone --gpus-per-rank 0 --cores-per-rank 20 --memory 24G -- ./build.sh",
        "delta --partition gpuMI100x8-interactive --cores-per-rank 4 --memory 16G --x11 -- xterm",
    ];
    let first_line = |line: &str| {
        let said = sandbox.call(&format!("alloc --dry-run --account a --site {line}")).success();
        said.stdout.split(" srun ").next().unwrap().to_owned()
    };
    insta::assert_snapshot!(lines.map(first_line).join("\n"));
    sandbox.call("alloc --site lumi --account a").status(2).says("--dry-run");
}
