use super::*;
use crate::support::{repository, require, tools_dir};

#[test]
fn every_shipped_package_has_commands_for_every_kind_of_gpu() {
    let sandbox = Sandbox::new();
    let files = std::fs::read_dir(repository().join("data/packages")).unwrap().flatten();
    let names: Vec<String> =
        files.map(|file| file.path().file_stem().unwrap().to_str().unwrap().into()).collect();
    let manual = std::fs::read_to_string(repository().join("docs/packages.md")).unwrap();
    // A table of its own has even a tool built.
    let tables: String = names.iter().map(|name| format!("[package.{name}]\n")).collect();
    sandbox.recipe(&format!("{tables}[job.a]\ncommand = 'true'\nneeds = {names:?}"));
    for shape in ["--site lumi", "--site klone", "--site lumi --partition small"] {
        let rehearsal = sandbox.rehearsed(shape);
        assert!(!rehearsal.contains("warning:"), "{rehearsal}");
        for name in &names {
            assert!(commands_of(name, &rehearsal).lines().count() > 2, "{name}");
            assert!(manual.contains(&format!("| `{name}` |")), "{name}");
        }
    }
}

#[test]
fn a_recipe_overrides_any_key() {
    let sandbox = Sandbox::new();
    let rehearse = |keys: &str| {
        sandbox
            .recipe(&format!("[package.metis]\n{keys}\n[job.a]\nneeds = 'METIS'\ncommand = 'a'"));
        sandbox.rehearsed("")
    };
    assert_holds(&rehearse("version = '5.3'\noptions.i64 = true"), &["v5.3.tar.gz", "i64=1"]);
    let own = rehearse("git = 'https://example.org/m'\nsystem = 'cmake'\nneeds = []");
    assert!(
        own.contains("example.org/m\n") && !own.contains("gklib") && !own.contains("i64"),
        "{own}"
    );
    assert!(!rehearse("prefix = '/usr'").contains("Would"));
    sandbox.recipe("[job.a]\nneeds = 'kokos'\ncommand = 'a'");
    sandbox.call("build").status(2).says("did you mean `kokkos`?");
}

#[test]
fn the_older_metis_builds_for_any_cpu_and_links_by_its_name_alone() {
    let archive = tools_dir().join("metis/metis_5.1.0.dfsg.orig.tar.xz");
    if !require(&archive) {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write(
        "a.c",
        "#include <metis.h>\nint main(void) { idx_t o[METIS_NOPTIONS]; return !METIS_SetDefaultOptions(o); }",
    );
    // Its makefiles put -O3 last, and this compiler takes that back to save time.
    let compiler = sandbox.stand_in("quick-cc", "exec gcc \"$@\" -O0");
    sandbox.recipe(&format!(
        "[package.metis]\nurl = {archive:?}\nneeds = []\n[toolchain.default]\ncc = {compiler:?}\n\
         [build]\nneeds = 'metis'\nscript = '$CC a.c -lmetis -o a'\n[job.a]\ncommand = 'a'"
    ));
    assert_passed(&sandbox.one("run"));
}

#[test]
fn a_tool_is_brought_in_only_when_the_site_s_is_too_old() {
    let sandbox = Sandbox::new();
    sandbox.stand_in("cmake", "echo cmake version 3.16.1; [[ $1 == --version ]]");
    sandbox.script("newer/bin/cmake", "exec /usr/bin/cmake \"$@\"");
    sandbox.recipe("name = 'app'\n[build]\npath = 'app'\n[package.cmake]\npath = 'newer'");
    let lists = |oldest| format!("cmake_minimum_required(VERSION {oldest})\nproject(a NONE)");
    sandbox.write("app/CMakeLists.txt", lists("3.16"));
    assert!(!sandbox.rehearsed("").contains("build cmake"));
    sandbox.write("app/CMakeLists.txt", lists("3.20"));
    sandbox.call("build").success().says("cmake 3.20 or newer is needed").says("is 3.16.1");

    sandbox.recipe("[build]\nscript = 'true'\ntools.no-such-tool = '2'");
    sandbox.call("build").status(2).says("there is no `no-such-tool` here");
}

#[test]
fn nccl_is_the_site_s_with_its_plugin_and_variables() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.a]\ncommand = 'true'\nneeds = 'nccl'");
    let script = sandbox.call("run --dry-run --site frontier").success().stdout;
    assert_holds(&script, &["module load rccl-net-plugin", "export NCCL_SOCKET_IFNAME="]);
    sandbox.call("run").status(2).says("provides.nccl");
}
