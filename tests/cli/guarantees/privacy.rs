//! A copy is no more readable than its original, and secrets stay out of records and reports.

use super::*;
use crate::support::wait_until;

impl Sandbox {
    /// The files of sortie's that hold `text` and that anyone can read.
    fn public_files_with(&self, text: &str) -> String {
        let public = "find \"$SORTIE_HOME\" -type d ! -perm -o+x -prune -o -type f -perm -o+r ! -name sortie -print0";
        self.bash(&format!("{public} | xargs -0 grep -l {text} || :")).success().stdout
    }
}

#[test]
fn a_copy_is_no_more_readable_than_its_original() {
    let sandbox = Sandbox::new();
    sandbox.recipe(
        "[build]\nscript = 'install -m 644 open {prefix}'\n[package.lib]\nurl = '../shut/lib.tar'\nsystem = 'none'\n\
         [job.a]\nneeds = 'lib'\ninputs = ['open', 'own', 'folder', 'shut/below']\ntemplates = 'form'\ncommand = 'ls {source}'",
    );
    let make = "umask 022; chmod 755 .. .; mkdir -m 700 shut ../shut; mkdir -p folder/shut ../lib; chmod 700 folder/shut; echo PUBLIC >open
        echo SECRET | tee own form .env shut/below folder/shut/file ../lib/file; chmod 600 own form .env; tar -C .. -cf ../shut/lib.tar lib";
    sandbox.bash(make).success();
    sandbox.commit();
    sandbox.bash("umask 022; echo SECRET >>own; sortie run").success();
    assert_eq!(sandbox.public_files_with("SECRET"), "");
    assert_eq!(sandbox.public_files_with("PUBLIC").lines().count(), 2);

    sandbox.bash("umask 022; sortie clean --all; chmod 700 ..; sortie run").success();
    assert_eq!(sandbox.public_files_with("PUBLIC"), "");
}

#[test]
fn the_difference_covers_only_the_project() {
    let sandbox = Sandbox::new();
    sandbox.write(".profile", "");
    sandbox.write("inner/deck", "");
    sandbox.write("inner/sortie.toml", "[job.a]\ncommand = 'true'");
    sandbox.commit();
    sandbox.write(".profile", "SECRET\n");
    sandbox.write("inner/deck", "edited\n");
    let run = sandbox.one("-C inner run");
    assert_eq!(record_of(&run)["source"]["changed"], serde_json::json!(["deck"]));
    let patch = sandbox.read(file_of(&run, "job.diff"));
    assert!(patch.contains("+edited") && !patch.contains("SECRET"), "{patch}");
}

/// Serves `../www` to whoever gives the password, and prints its port.
const SERVER: &str = r#"import base64, http.server, os
os.chdir("../www")
class Guarded(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == "Basic " + base64.b64encode(b"oauth2:SECRET=1").decode():
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", "Basic")
        self.end_headers()
server = http.server.HTTPServer(("127.0.0.1", 0), Guarded)
print(server.server_port, flush=True)
server.serve_forever()
"#;

#[test]
fn a_token_in_an_address_is_never_stored() {
    let mut sandbox = Sandbox::new();
    let make = format!(
        "cd ..; mkdir www part lib; for name in part lib; do echo >$name/$name; git -C $name init -q; git -C $name add .; done
         {GIT} -C part commit -qm a; git clone -q --bare part www/part.git
         git -C lib config -f .gitmodules submodule.part.path part; git -C lib config -f .gitmodules submodule.part.url ../part.git
         git -C lib update-index --add --cacheinfo 160000,$(git -C part rev-parse HEAD),part; git -C lib add .gitmodules
         {GIT} -C lib commit -qm a; git clone -q --bare lib www/lib.git; tar cf www/lib.tar part/part
         for name in part lib; do git -C www/$name.git update-server-info; done"
    );
    sandbox.bash(&make).success();
    let server = crate::support::Background::start(sandbox.command("python3").args(["-c", SERVER]));
    wait_until("the server", || server.stdout().ends_with('\n'));
    let host = format!("127.0.0.1:{}", server.stdout().trim());
    sandbox.env("TOKEN", "SECRET=1").recipe(&format!(
        "[package.a]\ngit = 'http://oauth2:$TOKEN@{host}/lib.git'\nsystem = 'none'\n\
         [package.b]\ngit = 'http://oauth2:SECRET=1@{host}/lib.git'\nsystem = 'none'\n\
         [package.c]\nurl = 'http://oauth2:SECRET=1@{host}/lib.tar'\nsystem = 'none'\n\
         [job.a]\nneeds = ['a', 'b', 'c']\ncommand = 'ls {{package.a}}/part/part'"
    ));
    assert!(!sandbox.call("run").success().stderr.contains("SECRET"));
    assert!(!sandbox.call("build").success().stderr.contains("Fetching"));
    sandbox.call("clean --builds").success();
    assert!(!sandbox.call("rerun a").success().says("Fetching").stderr.contains("SECRET"));
    assert_eq!(
        sandbox.bash("grep -rl --exclude=sortie SECRET \"$SORTIE_HOME\" sortie.lock").stdout,
        ""
    );
}

#[test]
fn secrets_reach_the_job_and_no_record_or_report() {
    let sandbox = Sandbox::new();
    sandbox.script("app", "[[ $2 == SE?RET1 && $HF_TOKEN == SE?RET2 ]] || exit 7\necho \"error: password=$2\"; exit 1");
    sandbox.recipe("[job.a]\ncommand = './app --api-key SECRET1'\nenv.HF_TOKEN = 'SECRET2'\nvary.env.WANDB_API_KEY = ['SECRET3', 'SECRET4']");
    let run = sandbox
        .bash("umask 022; chmod 755 .. .; chmod 644 sortie.toml; sortie run --json")
        .status(1)
        .json()["runs"][0]
        .clone();
    crate::running::assert_state(&run, "failed", "exit status 1");
    let shown = "sortie status a-1; sortie status --json; sortie compare a || :; sortie compare a --json || :
        for ending in html md xml csv; do sortie report -o ../report.$ending; cat ../report.$ending; done
        cat \"$SORTIE_HOME\"/runs/project-*/*/{run.json,job.recipe}";
    let shown = sandbox.bash(shown).success().says("--api-key").stdout;
    assert_eq!(Vec::from_iter(shown.lines().filter(|line| line.contains("SECRET"))), [""; 0]);
    assert_eq!(sandbox.public_files_with("SECRET[234]"), "");
}

#[test]
fn a_build_is_as_private_as_what_it_took_from_elsewhere() {
    let sandbox = Sandbox::new();
    let make = "umask 022; chmod 755 .. .; mkdir -m 700 ../shut; echo SECRET >../shut/file";
    sandbox.bash(make).success();
    for build in [
        format!("script = 'cp {} {{prefix}}'", sandbox.outside("shut/file").display()),
        "script = 'cp {package.lib}/file {prefix}'\nneeds = 'lib'\n[package.lib]\npath = '../shut'\nsystem = 'none'".into(),
    ] {
        sandbox.recipe(&format!("[build]\n{build}"));
        sandbox.bash("umask 022; sortie build").success();
        assert_eq!(sandbox.public_files_with("SECRET"), "", "{build}");
    }
}

#[test]
fn a_secret_is_masked_wherever_a_placeholder_puts_it() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\nvars.token = 'hunter22'\nenv.WHO = 'me/{vars.token}'\ncommand = 'true {vars.token}'");
    let record = record_of(&sandbox.one("run")).to_string();
    assert!(record.contains("me/***") && !record.contains("hunter22"), "{record}");
}
