//! Debian's LAMMPS, which reads a restart file and writes it again under the same name.

use super::*;
use crate::support::require;

const MAKE: &str = "units lj\natom_style atomic\nlattice fcc 0.8442\nregion box block 0 37 0 37 0 37\n\
                    create_box 1 box\ncreate_atoms 1 box\nmass 1 1.0\nvelocity all create 1.44 87287\n\
                    pair_style lj/cut 1.5\npair_coeff 1 1 1.0 1.0\nwrite_restart melt.restart\n";
const GO_ON: &str = "read_restart melt.restart\nprint \"from step $(step)\"\nfix 1 all nve\nrun 2\n\
                     print \"energy $(pe)\"\nwrite_restart melt.restart\n";

#[test]
fn two_runs_rewrite_a_large_restart_file_from_the_same_start() {
    if !require("lmp") {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write("in.make", MAKE);
    sandbox.write("in.melt", GO_ON);
    let original = sandbox
        .bash("lmp -log none -screen none -in in.make; sha256sum <melt.restart")
        .success()
        .stdout;
    assert!(sandbox.path().join("melt.restart").metadata().unwrap().len() > 16 << 20);
    sandbox.recipe(
        "[job.melt]\ninputs = ['in.melt', 'melt.restart']\ncommand = 'lmp -in in.melt'\n\
         metric.start = { pattern = '^from step (\\d+)', expect = 0 }\nmetric.energy.pattern = '^energy (\\S+)'",
    );
    let runs = [sandbox.one("run"), sandbox.one("run")];
    let digest =
        |file: PathBuf| sandbox.bash(&format!("sha256sum <{}", file.display())).success().stdout;
    for run in &runs {
        assert_passed(run);
        assert_ne!(digest(file_of(run, "melt.restart")), original);
    }
    assert_eq!(runs[0]["metrics"], runs[1]["metrics"]);
    assert_eq!(digest(sandbox.path().join("melt.restart")), original);
}
