//! The pages that are made from what sortie prints. `src/cli/tests/generated.rs` makes the others.

use indexmap::{IndexMap, IndexSet};
use regex::Regex;
use serde_json::Value;

use super::current;
use crate::support::{Cluster, Sandbox, repository};

#[test]
fn the_rules_and_the_schema() {
    for (page, call) in [("rules.md", "check --rules"), ("sortie.schema.json", "schema")] {
        current::page(page, &Sandbox::new().call(call).success().stdout);
    }
}

#[test]
fn a_page_for_each_cluster() {
    let sandbox = Sandbox::new();
    let listing = sandbox.call("site list --json").success().json();
    let sites = listing["sites"].as_array().unwrap().iter();
    let mut rows = Vec::new();
    for site in sites.filter(|site| site["source"].is_string()) {
        let [name, title, status, date] =
            ["name", "description", "status", "date"].map(|key| site[key].as_str().unwrap());
        current::page(&format!("sites/{name}.md"), &site_page(name, &sandbox));
        let link = format!("[`{name}`](sites/{name}.md)");
        rows.push(vec![link, title.into(), status.into(), date.into()]);
    }
    assert_eq!(fs_err::read_dir(repository().join("docs/sites")).unwrap().count(), rows.len());
    let table = current::table(&["Site", "Cluster", "Status", "Date of its source"], rows);
    current::parts("sites.md", &[("the sites", table)]);
}

fn site_page(name: &str, sandbox: &Sandbox) -> String {
    let site = sandbox.call(&format!("site show {name} --json")).success().json();
    let [title, status, source, date] =
        ["description", "status", "source", "date"].map(|key| site[key].as_str().unwrap());
    let account = site["account"]["example"].as_str().unwrap_or("ACCOUNT");
    let lister = site["account"]["command"].as_str().map(|it| format!("; `{it}` lists yours"));
    let need = if site["account"]["required"] == true { "required" } else { "optional" };
    let call =
        format!("run --site {name} --account {account} --nodes 1 --time 1h --dry-run -- app");
    let rehearsal = sandbox.call(&call).success();
    let request = rehearsal.stdout.lines().filter(|line| line.starts_with("#SBATCH"));
    let request = request.skip(1).take_while(|line| !line.contains("--output"));
    let mut page = format!(
        "# {title}\n\n<!-- dev/manual writes this page from data/sites/{name}.toml. -->\n\n\
         This profile is **{status}**. Source: {source}. Dated {date}.\n\
         On the cluster, `sortie site learn` lists where Slurm disagrees with it, and\n\
         [a file of your own](../sites.md#writing-a-profile) corrects it. `?` marks what is unpublished.\n\n\
         ## First steps\n\n\
         On the cluster, `sortie site list` should mark `{name}`; elsewhere, add `--site {name}`.\n\
         An account is {need}{}.\n\n\
         ```sh\nsortie config account {account}\nsortie doctor\nsortie check job.sh\n```\n\n\
         Compute nodes must see the [store and the runs](../sites.md#your-configuration), which start in your home.\n\n\
         ## One whole node for an hour\n\n{}\
         ```console\n$ sortie {call}\n{}...\n{}\n...\n```\n",
        lister.unwrap_or_default(),
        if site["ask_cluster"] == true { ASKS } else { "" },
        rehearsal.stderr,
        Vec::from_iter(request).join("\n"),
    );
    let placement = sandbox.call(&format!("place --site {name}"));
    if placement.status == 0 {
        let picture = placement.stdout.split("\nRANK ").next().unwrap();
        page += &format!("\n```console\n$ sortie place --site {name}\n{picture}...\n```\n");
    }
    let shown = sandbox.call(&format!("site show {name}")).success().stdout;
    page.extend(shown.split("\n\n").skip(1).map(section));
    page + &frameworks(&site) + &containers(&site["container"])
}

fn frameworks(site: &Value) -> String {
    let list = |title: &str, words: Vec<String>| match words.is_empty() {
        true => String::new(),
        false => format!("- {title}: `{}`\n", words.join("`, `")),
    };
    let words = |list: &Value| serde_json::from_value::<Vec<String>>(list.clone()).unwrap();
    let mut text = String::new();
    for (backend, settings) in site["framework"].as_object().unwrap() {
        let variables = settings["env"].as_object().unwrap().iter();
        let variables = variables.map(|(name, it)| format!("{name}={}", it.as_str().unwrap()));
        text += &format!(
            "\n## PyTorch and JAX\n\n[Such a job](../sites.md#pytorch-and-jax) on the `{backend}` GPUs \
             gets these. Source: {}.\n\n{}{}{}",
            settings["source"].as_str().unwrap(),
            list("Modules, on several nodes", words(&settings["modules"])),
            list("Variables", variables.collect()),
            list("Caches on each node", words(&site["binding"]["caches"])),
        );
    }
    text
}

fn containers(settings: &Value) -> String {
    let facts = [
        ("runtime", "Runtime"),
        ("modules", "Modules"),
        ("binds", "Folders that are bound"),
        ("images", "The centre's images"),
        ("oldest_toolkit", "Oldest GPU toolkit in an image"),
        ("newest_toolkit", "Newest GPU toolkit in an image"),
    ];
    let mut text = "\n## Containers\n\n".to_owned();
    for (key, title) in facts {
        let values =
            settings[key].as_array().map_or(std::slice::from_ref(&settings[key]), |all| all);
        let words = Vec::from_iter(values.iter().filter_map(Value::as_str));
        if !words.is_empty() {
            text += &format!("- {title}: `{}`\n", words.join("`, `"));
        }
    }
    if settings["compute_nodes_only"] == true {
        text += "- Login nodes cannot run them.\n";
    }
    text
}

const ASKS: &str = "On the cluster, sortie takes the nodes' cores and memory from Slurm, \
                    so the request may differ from this one.\n\n";

/// One of the tables of `site show`, in Markdown.
fn section(table: &str) -> String {
    let plain = |text: &str| text.trim().replace('<', "\\<").replace('$', "\\$");
    let sentence = |text: &str| {
        let words = text.split(' ').enumerate().map(|(at, word)| match word {
            "CPU" | "MPI" | "NUMA" => word.to_owned(),
            "GPUS" => "GPUs".to_owned(),
            _ if at == 0 => word[..1].to_owned() + &word[1..].to_lowercase(),
            _ => word.to_lowercase(),
        });
        Vec::from_iter(words).join(" ")
    };
    let (first, rows) = table.split_once('\n').unwrap();
    let found = Vec::from_iter(Regex::new(r"\S+( \S+)*").unwrap().find_iter(first));
    let headings = Vec::from_iter(found.iter().map(|heading| sentence(heading.as_str())));
    if let [title] = &headings[..] {
        let items = rows.lines().map(|row| format!("- {}\n", plain(row)));
        return format!("\n## {title}\n\n{}", String::from_iter(items));
    }
    let rows = rows.lines().map(|row| {
        let ends = found.iter().skip(1).map(regex::Match::start).chain([usize::MAX]);
        let cells = found.iter().zip(ends).map(|(at, end)| row.chars().take(end).skip(at.start()));
        cells.map(|cell| plain(&String::from_iter(cell))).collect()
    });
    let table = current::table(&Vec::from_iter(headings.iter().map(String::as_str)), rows);
    format!("\n## {}s\n\n{table}", headings[0])
}

/// Each command that the page covers, and a call of it whose lists are not empty.
const JSON_CALLS: [(&str, &str); 19] = [
    ("build", "build"),
    ("run --dry-run", "run smoke --dry-run"),
    ("run", "run smoke --repeat 2 --vary vars.a=1,2"),
    ("logs", "logs smoke"),
    ("path", "path smoke"),
    ("script", "script smoke"),
    ("env", "env"),
    ("check", "check --site lumi job.sh"),
    ("explain", "explain job.log"),
    ("inspect", "inspect bash --site lumi"),
    ("place", "place --site lumi"),
    ("site list", "site list"),
    ("site learn", "site learn --site lumi"),
    ("gpus", "gpus --by node"),
    ("compare", "compare smoke"),
    ("report", "report"),
    ("rerun", "rerun smoke"),
    ("config", "config"),
    ("clean", "clean --all"),
];

#[test]
fn the_keys_of_json() {
    let [here, cluster] = [Sandbox::new(), Sandbox::on(Cluster::shared())];
    here.copy_example("heat");
    here.write("job.sh", include_str!("../../../examples/job.sh"));
    here.write("job.log", "HIP error: invalid device function\n");
    let mut rows = Vec::new();
    for (command, call) in JSON_CALLS {
        let sandbox = if ["gpus", "site learn"].contains(&command) { &cluster } else { &here };
        let Value::Object(mut document) = sandbox.call(&format!("{call} --json")).json() else {
            panic!("`{call}` prints no object");
        };
        assert!(document.shift_remove("format").is_some() && !document.contains_key("error"));
        let keys: IndexMap<_, _> = document.iter().map(|(key, it)| (key, keys_of(it))).collect();
        let texts = keys.iter().map(|(key, inner)| match inner.is_empty() {
            true => format!("`{key}`"),
            false => format!("`{key}[]` ({})", Vec::from_iter(inner.iter().copied()).join(", ")),
        });
        rows.push(vec![format!("`{command}`"), Vec::from_iter(texts).join("; ")]);
    }
    current::parts(
        "reference/json.md",
        &[("the keys", current::table(&["Command", "Keys"], rows))],
    );
}

/// Of the objects in a list.
fn keys_of(list: &Value) -> IndexSet<&str> {
    let objects = list.as_array().into_iter().flatten().filter_map(Value::as_object);
    objects.flat_map(|object| object.keys().map(String::as_str)).collect()
}
