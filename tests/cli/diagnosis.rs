//! `sortie explain` weighs a job's script, request and use beside its log.

use serde_json::Value;

use crate::support::{Cluster, Sandbox, shared_folder, wait_until};

const NO_SUCH_GPU: &str = "echo 'RuntimeError: HIP error: invalid device ordinal' >&2; exit 1";

fn causes(sandbox: &Sandbox, subject: &str) -> Vec<Value> {
    let document = sandbox.sortie(["explain", subject, "--json"]).success().json();
    document["causes"].as_array().unwrap().clone()
}

#[track_caller]
fn assert_leads(causes: &[Value], name: &str, evidence: &str) {
    let first = causes.first().cloned().unwrap_or_default();
    assert_eq!(
        (&first["name"], &first["confidence"]),
        (&name.into(), &"likely".into()),
        "{causes:#?}"
    );
    assert!(first["evidence"].to_string().contains(evidence), "{first:#}");
}

fn sbatch(sandbox: &Sandbox, words: &str) -> String {
    sandbox.bash(&format!("sbatch --parsable -o ../%j.out {words}")).success().stdout.trim().into()
}

fn wait_for(sandbox: &Sandbox, id: &str, state: &str) {
    wait_until(state, || sandbox.one(&format!("status {id}"))["state"] == state);
}

#[test]
fn the_script_tells_the_causes_of_one_message_apart() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.script("fit", NO_SUCH_GPU);
    let lists = "export ROCR_VISIBLE_DEVICES=1\nexport CUDA_VISIBLE_DEVICES=1\n";
    sandbox.script(
        "lists.sh",
        &format!("#SBATCH -p small-g --gres=gpu:2 -o ../%j.out\n{lists}srun ./fit"),
    );
    sandbox.script("bound.sh", "#SBATCH -p small-g -n 2 --gpus-per-task=1\nsrun ./fit");
    sandbox.script(
        "plain.sh",
        &format!(
            "#SBATCH -p small-g --gres=gpu:1\n{}srun ./fit",
            lists.replace("export", "# export")
        ),
    );
    let [lists, bound, plain] = ["lists.sh", "bound.sh", "plain.sh"].map(|it| sbatch(&sandbox, it));
    [&lists, &bound, &plain].into_iter().for_each(|id| wait_for(&sandbox, id, "failed"));

    assert_leads(&causes(&sandbox, &lists), "gpu-lists-stacked", "ROCR_VISIBLE_DEVICES");
    assert_leads(&causes(&sandbox, &bound), "gpu-bound-per-task", "--gpus-per-task");
    for undecided in [plain, format!("../{lists}.out")] {
        let found = causes(&sandbox, &undecided);
        assert!(
            found.len() == 3 && found.iter().all(|it| it["confidence"] == "possible"),
            "{found:#?}"
        );
        sandbox
            .sortie(["explain", &undecided])
            .success()
            .says("Symptom: ")
            .says("To tell the causes apart");
    }
    sandbox
        .sortie(["run", "lists.sh", "--allow", "no-visible-gpu"])
        .status(1)
        .says("Two lists of visible GPUs");
    assert_leads(&causes(&sandbox, "last"), "gpu-lists-stacked", "the script has");
}

#[test]
fn a_silent_hang_is_explained_by_what_the_script_left_unlaunched() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write("fit.py", "import time\ntime.sleep(280)\n");
    sandbox.script("job.sh", "#SBATCH --nodes=2 --ntasks-per-node=1 --time=5\npython3 fit.py");
    let id = sbatch(&sandbox, "job.sh");
    wait_for(&sandbox, &id, "running");
    sandbox.bash(&format!("scontrol update JobId={id} EndTime=now+1")).success();
    wait_for(&sandbox, &id, "failed");
    let found = causes(&sandbox, &id);
    assert_leads(&found, "job-ran-one-process", "not-launched");
    assert!(found.iter().any(|cause| cause["name"] == "time-limit"), "{found:#?}");
}

#[test]
fn a_script_s_error_explains_a_silent_failure_and_nothing_of_the_script_is_run() {
    let mut sandbox = Sandbox::on(Cluster::shared());
    let lines =
        "exec 2>/dev/null\nmodule load private\napptainer exec image.sif --nv true || exit 3";
    sandbox.script("job.sh", lines);
    let id = sbatch(&sandbox, "job.sh");
    wait_for(&sandbox, &id, "failed");
    sandbox
        .write("modules/private.lua", format!("io.open('{}/ran', 'w')", sandbox.path().display()));
    let lmod = "/usr/share/lmod/lmod/libexec/lmod";
    sandbox.env("MODULEPATH", sandbox.path().join("modules")).env("LMOD_CMD", lmod);
    let found = causes(&sandbox, &id);
    assert!(
        matches!(&found[..], [it] if it["confidence"] == "possible" && it["line"] == 4),
        "{found:#?}"
    );
    assert!(!sandbox.path().join("ran").exists());
    sandbox.may_change("ran").sortie(["check", "job.sh"]);
    assert!(sandbox.path().join("ran").exists());
}

#[test]
fn a_slip_on_one_stream_does_not_hide_the_failure_on_the_other() {
    let sandbox = Sandbox::on(Cluster::shared());
    let lines = "tput-colours\necho 'ERROR: Lost atoms: original 256 current 0'\nexit 1";
    sandbox.script("job.sh", &format!("#SBATCH -o ../%j.out -e ../%j.err\n{lines}"));
    let id = sbatch(&sandbox, "job.sh");
    wait_for(&sandbox, &id, "failed");
    let found = causes(&sandbox, &id);
    assert_eq!([&found[0]["name"], &found[2]["name"]], ["lammps-unstable", "command-missing"]);
    sandbox.sortie(["run", "job.sh"]).status(1).says("[lammps-unstable]");
}

#[test]
fn a_report_does_not_quote_a_secret_that_the_job_was_given() {
    let sandbox = Sandbox::new();
    sandbox.script("fit", "echo \"RuntimeError: bad key $API_TOKEN\"; exit 1");
    let job = "[job.fit]\ncommand = './fit'\nenv = { API_TOKEN = 'Zq81vv03KpLm44' }";
    sandbox.write("sortie.toml", format!("name = 'fit'\n{job}"));
    sandbox.sortie(["run", "fit"]).status(1);
    for file in ["../report.html", "../report.xml"] {
        sandbox.sortie(["report", "--output", file]);
        let report = sandbox.read(file);
        assert!(report.contains("bad key ***") && !report.contains("Zq81vv03KpLm44"), "{file}");
    }
}

#[test]
fn each_collected_report_has_its_cause_among_at_most_three() {
    let Some(shared) = shared_folder() else { return };
    let expected = [
        ("stale-module-function", "module-program-missing"),
        ("mpich-singinit", "mpich-without-pmi"),
        ("controller-disk-full", "controller-disk-full"),
        ("ucx-no-ib-build", "ucx-device-unavailable"),
        ("nvls-fabric-manager", "nccl-nvls-broken"),
        ("triton-cache-stale", "shared-cache-race"),
        ("lightning-no-srun", "lightning-ranks-awaited"),
        ("gpu-unavailable-bad-node", "bad-node"),
        ("hip-two-visible-vars", "gpu-lists-stacked"),
        ("miopen-db", "miopen-cache-shared"),
        ("user-site-in-container", "user-packages-leak"),
        ("dso-missing", "system-library-not-linked"),
        ("romio-lock", "mpi-io-locks"),
        ("no-locks", "locks-unsupported"),
        ("nv-after-image", "option-after-image"),
        ("no-internet", "hub-unreachable"),
    ];
    let reports: Value =
        serde_json::from_slice(&std::fs::read(shared.join("cases/reports.json")).unwrap()).unwrap();
    let sandbox = Sandbox::new();
    for (name, entry) in expected {
        let report =
            reports["logs"].as_array().unwrap().iter().find(|it| it["name"] == name).unwrap();
        sandbox.write("log", report["input"].as_str().unwrap());
        let found = causes(&sandbox, "log");
        assert!(
            found.len() <= 3 && found.iter().any(|it| it["name"] == entry),
            "{name}: {found:#?}"
        );
        assert!(
            found.iter().all(|it| it["confidence"] != "certain" || it["name"] == entry),
            "{name}"
        );
    }
}
