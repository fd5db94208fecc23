use super::*;
use crate::support::Cluster;

const RECIPE: &str = "name = 'heat'\n[build]\nsystem = 'make'\nneeds = ['mpi']\n\
                      [job.smoke]\ncommand = 'heat --steps 10'\ntime = '10m'\nmetric.ranks.pattern = 'ranks = (.*)'\n";

fn project(sandbox: Sandbox) -> Sandbox {
    sandbox.copy_example("heat");
    sandbox.recipe(RECIPE);
    sandbox
}

#[test]
fn every_site_s_script_is_as_reviewed_and_passes_shellcheck() {
    let sandbox = project(Sandbox::new());
    let mut settings = sandbox.snapshot_settings();
    settings.add_filter(r"\b[0-9a-f]{8,16}\b", "[hash]");
    settings.add_filter(r"sortie-\d+\.\d+\.\d+", "sortie-[version]");
    let _bound = settings.bind_to_scope();
    for site in ["lumi", "adastra", "delta", "klone", "tillicum", "snellius", "frontier"] {
        let script = sandbox
            .call(&format!("run --dry-run --site {site} --nodes 2 --account demo"))
            .success()
            .says("at most")
            .stdout;
        insta::assert_snapshot!(site, script);
        sandbox.run("shellcheck", [sandbox.write("../job.sh", &script)]).success();
    }
}

#[test]
fn a_missing_account_names_the_way_to_set_it() {
    let sandbox = project(Sandbox::new());
    sandbox.call("run --site lumi").status(2).says("sortie config --site lumi account");
    sandbox.call("run --site lumi --dry-run").success().says("needs an account");
    assert!(!sandbox.sortie_home().exists());
}

#[test]
fn the_lumi_and_klone_scripts_run_under_lmod() {
    let cluster = Cluster::private("");
    let sandbox = project(Sandbox::on(&cluster));
    for (site, module) in [("lumi", "craype-accel-amd-gfx90a"), ("klone", "ompi/")] {
        let run = sandbox.one(&format!(
            "run --site {site} --account demo --nodes 2 --ranks 4 --cores-per-rank 1"
        ));
        assert_passed(&run);
        assert_eq!(run["metrics"]["ranks"], 4);
        assert!(sandbox.read(file_of(&run, "run.json")).contains(module));
    }
}
