use super::{bash, environments, home, project, recipe};
use crate::support::{Cluster, Sandbox, wait_until};

const LOCAL: &str = "--no-index\n--find-links ../home/wheels\n";

fn with_wheels(sandbox: Sandbox, tools: &[&str]) -> Option<Sandbox> {
    let sandbox = project(sandbox, tools)?;
    bash(&sandbox, "wheel alpha 1.0 beta; wheel beta 1.0; wheel beta 2.0; wheel gamma 1.0");
    sandbox.write("requirements.txt", format!("{LOCAL}alpha\n-c more/limits.txt\n"));
    sandbox.write("more/limits.txt", "beta<2\n");
    recipe(&sandbox, "requirements.txt", "alpha beta gamma");
    Some(sandbox)
}

#[test]
fn one_environment_serves_every_run_and_checkout_without_an_index() {
    let Some(sandbox) = with_wheels(Sandbox::on(Cluster::shared()), &["uv"]) else { return };
    for command in ["run --dry-run", "build --dry-run", "check", "script"] {
        sandbox.sortie(command.split(' ')).success().says("Would build the Python environment");
    }
    assert!(environments(&sandbox).is_empty() && !sandbox.path().join("sortie.lock").exists());
    sandbox.sortie(["fetch"]).success().says("environment of requirements.txt");
    assert!(sandbox.read("sortie.lock").contains("beta==1.0 --hash=sha256:"));
    let caches = "find ~ \"$SORTIE_HOME\" -name beta.py | wc -l";
    assert_eq!(bash(&sandbox, caches).stdout, "1\n", "no cache keeps a second copy");

    bash(&sandbox, "rm -r ~/wheels ../bin/uv; echo '# edited' | tee -a show.py requirements.txt");
    bash(
        &sandbox,
        "site=$(python3 -m site --user-site); mkdir -p $site; echo VERSION=9 >$site/gamma.py",
    );
    bash(&sandbox, "PYTHONHOME=/nowhere sortie run").says("alpha 1.0\nbeta 1.0\ngamma absent");
    bash(&sandbox, "cp -r . ../other; cd ../other; rm -r sortie.lock; sortie run").says("beta 1.0");
    bash(&sandbox, "eval \"$(sortie env)\"; python show.py beta").says("beta 1.0");
    bash(&sandbox, "sortie script >../job.sh; shellcheck ../job.sh; grep -q VIRTUAL_ENV ../job.sh");
    assert_eq!(sandbox.sortie(["build", "--json"]).json()["packages"][0]["built"], false);
    assert_eq!(environments(&sandbox).len(), 1);
}

#[test]
fn pins_hold_in_an_empty_store_until_they_are_updated() {
    let Some(sandbox) = with_wheels(Sandbox::new(), &["uv"]) else { return };
    let empty_store = "rm -rf \"$SORTIE_HOME\"/store/*/{python-env*,sources/python-*}";
    sandbox.sortie(["build"]).success();
    bash(&sandbox, "wheel alpha 1.1 beta");
    environments(&sandbox).iter().for_each(|it| std::fs::remove_dir_all(it).unwrap());
    bash(&sandbox, empty_store);
    sandbox.sortie(["run"]).success().says("Building").says("alpha 1.0");
    // An edit moves no version that can stay, and an included file counts.
    sandbox.write("more/limits.txt", "beta>=2\n");
    sandbox.sortie(["run"]).success().says("alpha 1.0\nbeta 2.0");
    sandbox.sortie(["fetch", "--update"]).success();
    sandbox.sortie(["run"]).success().says("alpha 1.1");
    sandbox.sortie(["clean"]).success();
    assert_eq!(environments(&sandbox).len(), 1);

    bash(&sandbox, "EXTRA=changed=1 wheel alpha 1.1 beta");
    sandbox.sortie(["build", "--fresh"]).status(2).says("ash mismatch").says("fetch --update");
    assert_eq!(environments(&sandbox).len(), 1);
}

#[test]
fn a_failed_run_holds_its_environment_and_a_purge_is_noticed() {
    let Some(sandbox) = with_wheels(Sandbox::new(), &["uv"]) else { return };
    sandbox.write(
        "show.py",
        "import alpha, os\nprint('got', alpha.VERSION)\nos.stat(os.environ['HOME'] + '/go')\n",
    );
    bash(&sandbox, "chmod 600 more/limits.txt");
    sandbox.sortie(["run"]).status(1);
    sandbox.sortie(["clean", "--builds"]).success();
    let prefix = environments(&sandbox).remove(0);
    assert_eq!(bash(&sandbox, &format!("stat -c %a {}", prefix.display())).stdout, "700\n");
    bash(&sandbox, &format!("touch ~/go; rm {}/lib/*/site-packages/beta.py", prefix.display()));
    sandbox.sortie(["resume"]).says("is no longer whole");
    sandbox.sortie(["build"]).success().says("not whole");
    sandbox.sortie(["resume"]).success().says("got 1.0");
}

#[test]
fn a_killed_build_is_not_used_and_two_calls_build_once() {
    let Some(sandbox) = with_wheels(Sandbox::new(), &["uv"]) else { return };
    // The real uv, held up at the point where it has half filled the environment.
    let stalling =
        "case \"$*\" in 'pip install'*) touch ~/stalled; exec sleep 600; esac; exec ~/uv \"$@\"";
    bash(&sandbox, "mv ../bin/uv ~/uv");
    sandbox.stand_in("uv", stalling);
    let build = sandbox.spawn(["build"]);
    wait_until("the installation", || home(&sandbox).join("stalled").exists());
    build.signal_group(rustix::process::Signal::KILL);
    build.wait();
    assert_eq!(environments(&sandbox).len(), 1);
    bash(&sandbox, "mv ~/uv ../bin/uv");
    let both = [sandbox.spawn(["run"]), sandbox.spawn(["run"])];
    let both = both.map(|call| call.wait().success().says("alpha 1.0"));
    assert_eq!(both.iter().filter(|it| it.stderr.contains("Building")).count(), 1);
}

#[test]
fn without_uv_pip_builds_it() {
    let Some(sandbox) = with_wheels(Sandbox::new(), &[]) else { return };
    sandbox.sortie(["run"]).success().says("alpha 1.0\nbeta 1.0");
    assert!(sandbox.read("sortie.lock").contains("beta==1.0 --hash=sha256:"));
}

#[test]
fn pip_s_configuration_counts_and_no_password_is_stored() {
    let Some(sandbox) = with_wheels(Sandbox::new(), &["uv"]) else { return };
    let script = r#"
        serve; at=http://me:hunter2@127.0.0.1:$port
        for name in alpha beta; do mkdir -p ~/simple/$name; cp ~/wheels/$name-1* ~/simple/$name; done
        mkdir -p ~/.config/pip; printf '[global]\nindex-url = %s/simple\n' $at >~/.config/pip/pip.conf
        printf 'alpha\ngamma @ %s/wheels/gamma-1.0-py3-none-any.whl\n' $at >requirements.txt
        sortie build; sortie build --fresh; eval "$(sortie env)"; python show.py beta gamma
        echo unknown >>requirements.txt; sortie build && exit 1
        ! grep -r hunter2 sortie.lock "$SORTIE_HOME""#;
    let outcome =
        bash(&sandbox, script).says("beta 1.0\ngamma 1.0").says("cannot build the Python");
    assert!(!outcome.stderr.contains("hunter2"));
}

#[test]
fn files_as_people_save_them() {
    let Some(sandbox) = with_wheels(Sandbox::new(), &["uv"]) else { return };
    let prefix = |bytes: Vec<u8>| {
        sandbox.write("requirements.txt", bytes);
        sandbox.sortie(["build", "--dry-run", "--json"]).success().json()["packages"].clone()
    };
    let plain = prefix(b"alpha >= 1\nbeta\n".into());
    let wide = "\u{feff}alpha >= 1\r\nbeta\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    assert_eq!(prefix(wide.collect()), plain);
    assert_eq!(prefix(b"\xef\xbb\xbfalpha \\\r\n  >= 1 # caf\xe9\r\n\r\nbeta".into()), plain);
    assert_ne!(prefix(b"alpha >= 1\n".into()), plain);
    for (text, said) in [
        ("alpha\n-r requirements.txt\n", "includes itself"),
        ("alpha\n-r gone.txt\n", "requirements.txt:2"),
        ("-e ./gone\n", "there is no Python package at"),
        ("[project]\n", "sortie builds no environment from"),
        ("a\0b", "not a text file"),
    ] {
        sandbox.write("requirements.txt", text);
        sandbox.sortie(["build"]).status(2).says(said);
    }
    for (python, said) in [
        ("gone.txt", "does not exist"),
        ("more", "neither a venv nor"),
        ("$UNSET/venv", "is not set"),
        ("/usr/bin/python3", "is a program"),
    ] {
        recipe(&sandbox, python, "");
        sandbox.sortie(["run"]).status(2).says(said).says("sortie.toml:2");
    }
}
