use super::{bash, environments, project, recipe};
use crate::support::Sandbox;

const FILE: &str = "name: unused
channels: [../home/channel, nodefaults]
dependencies:
  - python
  - beta <3  # a comment
  - pip:
      - --no-index
      - --find-links ../home/wheels
      - alpha
variables:
  MODE: it's on
";

fn with_channel() -> Option<Sandbox> {
    let sandbox = project(Sandbox::new(), &["uv", "micromamba"])?;
    bash(
        &sandbox,
        "package python 3.0; package pip 1; package beta 1.5; wheel alpha 1.0 beta; wheel beta 7.0",
    );
    Some(sandbox)
}

#[test]
fn an_environment_file_is_built_pinned_and_entered_without_conda() {
    let Some(sandbox) = with_channel() else { return };
    sandbox.write("environment.yml", FILE);
    recipe(&sandbox, "environment.yml", "alpha beta MODE BETA_HOME");
    sandbox.sortie(["fetch"]).success();
    let lock = sandbox.read("sortie.lock");
    assert!(lock.contains("beta=1.5=0 sha256:") && lock.contains("alpha==1.0 --hash"), "{lock}");

    bash(&sandbox, "package beta 2.0; wheel alpha 1.1 beta");
    sandbox.sortie(["clean", "--builds"]).success();
    assert!(environments(&sandbox).is_empty());
    sandbox.sortie(["fetch"]).success();
    bash(&sandbox, "mv ~/channel ~/wheels ../bin/{micromamba,uv} \"$(mktemp -d -p ~)\"");
    let prefix = environments(&sandbox).remove(0);
    let expected = format!("alpha 1.0\nbeta 1.5\nMODE it's on\nBETA_HOME {}", prefix.display());
    sandbox.sortie(["run"]).success().says(&expected);
    bash(&sandbox, "sortie script >../job.sh; shellcheck ../job.sh");
    sandbox.sortie(["build", "--fresh"]).status(2).says("needs micromamba, mamba or conda");
}

#[test]
fn a_package_that_changes_under_its_pin_is_refused() {
    let Some(sandbox) = with_channel() else { return };
    recipe(&sandbox, "environment.yml", "beta");
    let script = r#"
        serve
        printf 'channels:\n- %s\n- nodefaults\ndependencies: [python, beta]\n' \
            "http://me:hunter2@127.0.0.1:$port/channel" >environment.yml
        sortie build; grep -r hunter2 sortie.lock "$SORTIE_HOME" && exit 1
        EXTRA=changed=1 package beta 1.5; ! sortie build --fresh"#;
    bash(&sandbox, script).says("another package than sortie.lock pins").says("beta=1.5=0");
}

#[test]
fn an_explicit_list_and_mistakes_in_a_file() {
    let Some(sandbox) = with_channel() else { return };
    bash(&sandbox, "{ echo @EXPLICIT; printf 'file://%s\r\n' ~/channel/noarch/*.bz2; } >list.txt");
    recipe(&sandbox, "list.txt", "beta");
    sandbox.sortie(["run"]).success().says("beta 1.5");
    recipe(&sandbox, "environment.yml", "");
    for (text, said) in [
        ("name: a\ndependencies: [python\nchannels: }\n", "this is not YAML"),
        ("dependencies: python\n", "`dependencies` is not a list"),
        ("", "lists no conda package"),
        ("channels: [../home/channel, nodefaults]\ndependencies: [beta]\n", "lists no `python`"),
    ] {
        sandbox.write("environment.yml", text);
        sandbox.sortie(["build"]).status(2).says(said);
    }
}
