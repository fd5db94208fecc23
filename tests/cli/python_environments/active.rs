use super::{bash, project, recipe};
use crate::support::{Cluster, Sandbox};

/// A venv in the home folder whose module `alpha` has the version `mine`.
const VENV: &str = r#"
python3 -m venv --without-pip ~/"my env"
echo "VERSION = 'mine'" >"$(echo ~/"my env"/lib/*/site-packages)/alpha.py"
"#;
/// Makes that venv look like a conda environment.
const AS_CONDA: &str = r#"
cd ~/"my env"; mkdir -p conda-meta etc/conda/{activate.d,env_vars.d}
echo '{"env_vars": {"MY_TOKEN": "hunter2", "GONE": "***unset***"}}' >conda-meta/state
echo '{"MY_TOKEN": "old", "OTHER": "a b"}' >etc/conda/env_vars.d/tool.json
echo 'false; export SEEN="$OTHER c"' >etc/conda/activate.d/tool.sh
"#;

#[test]
fn the_active_venv_is_entered_after_the_modules() {
    let Some(mut sandbox) = project(Sandbox::on(Cluster::shared()), &[]) else { return };
    let site = sandbox.path().with_file_name("site");
    sandbox.env("SITE", &site);
    let module = r#"
        mkdir -p $SITE/{bin,modules/python}; printf '#!/bin/sh\necho of the site\n' >$SITE/bin/python
        chmod +x $SITE/bin/python
        echo "prepend_path('PATH', '$SITE/bin') setenv('PYTHONHOME', '$SITE')" >$SITE/modules/python/1.lua"#;
    bash(&sandbox, &format!("{VENV}{module}"));
    let jobs = "[defaults]\nmodules = ['python/1']\ncommand = 'python show.py alpha'\n[job.plain]\n\
                [job.own]\nbefore = 'true ./other/bin/activate'\n[job.other]\ncommand = 'printenv PYTHONHOME'\n";
    sandbox.write("sortie.toml", jobs);
    let run = |job| {
        let entering = "export MODULEPATH=$SITE/modules:$MODULEPATH; . ~/'my env'/bin/activate";
        bash(&sandbox, &format!("{entering}; sortie run {job}"))
    };
    run("plain").says("alpha mine");
    run("own").says("of the site");
    run("other").says(&site.to_string_lossy());
}

#[test]
fn a_conda_environment_brings_its_variables_and_base_does_not_count() {
    let Some(sandbox) = project(Sandbox::new(), &[]) else { return };
    bash(&sandbox, &format!("{VENV}{AS_CONDA}"));
    let run = "sortie run -- python3 show.py alpha SEEN GONE";
    let named = |name| format!("CONDA_PREFIX=~/'my env' CONDA_DEFAULT_ENV={name} {run}");
    bash(&sandbox, &named("mine")).says("alpha mine\nSEEN a b c\nGONE None");
    bash(&sandbox, &named("base")).says("alpha absent");
    recipe(&sandbox, "~/my env", "MY_TOKEN");
    sandbox.sortie(["run"]).success().says("MY_TOKEN hunter2");
    bash(&sandbox, "! grep -r --include=job.sh --include=run.json hunter2 \"$SORTIE_HOME\" .");
}

#[test]
fn a_named_folder_comes_before_the_active_one() {
    let Some(sandbox) = project(Sandbox::new(), &[]) else { return };
    bash(&sandbox, &format!("{VENV}python3 -m venv --without-pip ~/other"));
    for written in ["../home/my env", "$HOME/my env"] {
        recipe(&sandbox, written, "alpha");
        bash(&sandbox, ". ~/other/bin/activate; sortie run").says("alpha mine");
    }
}
