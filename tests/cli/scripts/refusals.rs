//! What is refused before the queue, and how a batch script is recognised.

use super::*;

#[test]
fn a_script_that_sbatch_would_refuse_is_refused_with_its_line() {
    let sandbox = on(Cluster::shared());
    for (script, line) in [
        ("#SBATCH -n 1\ntrue\n", 1),
        ("true\n", 1),
        ("\u{feff}#!/bin/bash\n#SBATCH -n 1\ntrue\n", 1),
        ("#!/bin/bash\r\n#SBATCH -n 1\r\ntrue\r\n", 1),
        ("#!/bin/bash\n#SBATCH -n 1\n#SBATCH --nodez=2\ntrue\n", 3),
        ("#!/bin/bash\n#SBATCH -n 1\n#SBATCH --time=soon\ntrue\n", 3),
        ("#!/bin/bash\n#SBATCH -n 1\n#SBATCH -p nowhere\ntrue\n", 3),
        ("#!/bin/bash\n#SBATCH -n 1\n#SBATCH --mem=1G --mem-per-cpu=1G\ntrue\n", 3),
        ("#!/bin/bash\n#SBATCH -n 1\n#SBATCH -J 'open\ntrue\n", 3),
        ("#!/bin/bash\n#SBATCH -n 1\n#SBATCH --array=5-1\ntrue\n", 3),
        ("#!/bin/bash\n#SBATCH -n 1\n#SBATCH --array=0-5000\ntrue\n", 3),
        ("#!/bin/bash\n#SBATCH -n 1\n#SBATCH --mail-type=SOMETIMES\ntrue\n", 3),
        ("#!/bin/bash\n#SBATCH -n 1\n#SBATCH --signal=NOISE@x\ntrue\n", 3),
        ("#!/bin/bash\n#SBATCH -n 1\n#SBATCH --begin=whenever\ntrue\n", 3),
        ("#!/bin/bash\n#SBATCH -n 1\n#SBATCH --dependency=whenever:7\ntrue\n", 3),
        ("#!/bin/bash\n#SBATCH -n 1\n#SBATCH --nodelist=nowhere\ntrue\n", 3),
        ("#!/bin/bash\n#SBATCH -n 1\n#SBATCH --gres=widget:1\ntrue\n", 3),
    ] {
        sandbox.write("job.sh", script);
        let plain = sandbox.run("sbatch", ["--hold", "job.sh"]);
        assert_ne!(plain.status, 0, "{script}");
        let refused = sandbox.call("run job.sh --detach");
        assert!(
            refused.status != 0 && refused.stderr.contains(&format!("job.sh:{line}:")),
            "{script}{}",
            refused.stderr
        );
    }
    assert_eq!(sandbox.runs("status"), [""; 0]);
}

#[test]
fn what_a_script_cannot_do_is_named() {
    let sandbox = on(Cluster::shared());
    for (lines, flags, message) in [
        ("# sortie: metric.e = { patern = 'x' }", "", "job.sh:2:"),
        ("# sortie: metrics.e = { pattern = 'x' }", "", "did you mean `metric`"),
        ("# sortie: metric.e = { pattern = '(' }", "", "job.sh:2:"),
        (
            "#SBATCH -a 0-20000 # sortie: allow site-rule, invalid-option",
            "",
            "above the limit of 10000 runs",
        ),
        ("#SBATCH --test-only", "", "Slurm makes no job"),
        ("", "--vary ranks=1,2", "`--vary` cannot be used"),
        ("#SBATCH -n 1", "job.sh", "both batch scripts"),
    ] {
        sandbox.write("job.sh", format!("#!/bin/bash\n{lines}\ntrue\n"));
        sandbox.call(&format!("run job.sh {flags}")).status(2).says(message);
    }
    sandbox.write("job.sh", "#!/bin/bash\n#SBATCH -o logs/%j.out\ntrue\n");
    let is_old = sandbox.run("sbatch", ["--version"]).stdout.contains(" 22.");
    let outcome = sandbox.call("run job.sh --dry-run");
    assert_eq!(outcome.stderr.contains("there is no folder `logs`"), is_old, "{}", outcome.stderr);
    sandbox.call("run absent.sh").status(2).says("there is no file `absent.sh`");
    sandbox.write("job.sh", "#!/bin/bash\n# sortie: this is only a remark\n#SBATCH -a 1-2\ntrue\n");
    assert_eq!(sandbox.runs("run job.sh --dry-run").len(), 2);
    assert!(sandbox.is_untouched());
}

#[test]
fn a_batch_script_after_two_dashes_keeps_its_directives() {
    let sandbox = on(Cluster::shared());
    sandbox.script("job.sh", "#SBATCH -n 3\necho \"$SLURM_NTASKS $1\"\n");
    for command in ["job.sh x", "./job.sh x", "bash job.sh x"] {
        let outcome =
            sandbox.call(&format!("run -- {command}")).success().says("is a batch script");
        assert_eq!(outcome.stdout, "3 x\n");
    }
    for command in [
        "sbatch -t 5 job.sh",
        "env A=1 ./job.sh",
        "bash -x job.sh",
        "srun job.sh",
        "bash -c ./job.sh",
    ] {
        sandbox.call(&format!("run -- {command}")).status(2).says("job.sh` does");
    }
    assert_eq!(
        sandbox.one("run --allow directive-ignored --dry-run -- ./job.sh")["request"]["ranks"],
        1
    );
    sandbox.recipe("[job.'job.sh']\ncommand = 'echo from the recipe'");
    sandbox.call("run job.sh").success().says("from the recipe");
}

#[test]
fn without_slurm_a_script_runs_only_if_it_needs_none() {
    let sandbox = Sandbox::new();
    sandbox.may_change("");
    for (lines, line) in
        [("echo\nsrun ./a", 3), ("rm -rf \"/scratch/$SLURM_JOB_ID\"", 2), ("#SBATCH -a 1-3", 2)]
    {
        sandbox.write("job.sh", format!("#!/bin/bash\n{lines}\n"));
        sandbox
            .call("run job.sh")
            .status(2)
            .says("this machine has no Slurm")
            .says(&format!("job.sh:{line}:"));
    }
    sandbox.write(
        "job.sh",
        "#!/bin/bash\n#SBATCH -N 2 -t 5\necho \"${SLURM_NTASKS:-1} $1\" >result\n",
    );
    sandbox.call("run job.sh -- given").success().says("these have no effect: --nodes");
    assert_eq!(sandbox.read("result"), "1 given\n");
    sandbox.call("run job.sh --site lumi --dry-run").says("sortie has added the lines");
}
