use super::*;
use crate::support::Cluster;

/// The keys that Spack's schemas allow where sortie writes, with `*` for a package's name.
const SCHEMA: [&str; 20] = [
    "config.install_tree.root",
    "config.build_stage",
    "config.source_cache",
    "config.misc_cache",
    "packages.all.providers.mpi",
    "packages.all.variants",
    "packages.all.target",
    "packages.*.buildable",
    "packages.*.require",
    "packages.*.prefer",
    "packages.*.externals.spec",
    "packages.*.externals.prefix",
    "packages.*.externals.modules",
    "packages.*.externals.extra_attributes.compilers.c",
    "packages.*.externals.extra_attributes.compilers.cxx",
    "packages.*.externals.extra_attributes.compilers.fortran",
    "modules.default.roots.lmod",
    "modules.default.enable",
    "modules.default.lmod.core_compilers",
    "modules.default.lmod.all.autoload",
];

fn assert_in_schema(path: &str, value: &Value) {
    match value {
        Value::Object(table) => table.iter().for_each(|(key, value)| {
            let key = if path == "packages" && key != "all" { "*" } else { key };
            assert_in_schema(&format!("{path}.{key}"), value);
        }),
        Value::Array(items) => items.iter().for_each(|item| assert_in_schema(path, item)),
        _ => assert!(
            SCHEMA.contains(&path) && value.is_boolean() == path.ends_with("buildable"),
            "{path}"
        ),
    }
}

#[test]
fn a_site_becomes_spack_s_three_files() {
    let sandbox = Sandbox::new();
    let files = sandbox.call("site spack --site klone --gpu a40").success().stdout;
    sandbox.snapshot_settings().bind(|| insta::assert_snapshot!(files));

    sandbox.write("own/config.yaml", "mine");
    sandbox.call("site spack --output own").status(2).says("--force");
    assert!(!sandbox.path().join("own/packages.yaml").exists());
    sandbox.call("site spack --output own --force").success();
    assert_holds(
        &sandbox.read("own/packages.yaml"),
        &["prefix: \"/usr\"", "cxx: \"/usr/bin/g++\""],
    );

    let cluster = Sandbox::on(Cluster::shared());
    for (sandbox, site) in [(&sandbox, "local"), (&sandbox, "klone"), (&cluster, "lumi")] {
        let settings = sandbox.call(&format!("site spack --json --site {site}")).success().json();
        for section in ["config", "packages", "modules"] {
            assert_in_schema(section, &settings[section]);
        }
    }
}

#[test]
fn a_spec_is_installed_by_a_pinned_spack_where_the_user_has_none() {
    let sandbox = Sandbox::new();
    let recipe =
        "[package.tool]\nspack = 'tool@2 +mpi'\n[job.a]\nneeds = 'tool'\ncommand = 'tool'\n";
    sandbox.recipe(recipe);
    assert_holds(
        &sandbox.rehearsed(""),
        &["fetch spack from https://github.com/spack/spack.git at v1."],
    );

    sandbox.script("installed/bin/tool", "echo from Spack");
    let stand_in = format!(
        "[[ -x $SPACK_PYTHON && -s $2/spack.yaml ]] || exit 1
         case $3 in
         add) echo \"$4\" >specs ;;
         install) [[ $(<specs) == 'tool@2 +mpi' ]] ;;
         location) echo {}/installed ;;
         esac",
        sandbox.path().display()
    );
    sandbox.script("checkout/bin/spack", &stand_in);
    let run = sandbox.recipe(&format!("{recipe}[package.spack]\npath = 'checkout'")).one("run");
    assert_passed(&run);
    assert_holds(&output_of(&run), &["from Spack"]);
}
