//! `sortie place`, on the shipped profiles and on hwloc files.

use serde_json::{Value, json};

use crate::support::{Sandbox, shared_folder};

const NODE: &str = r#"<topology version="2.0"><object type="Machine" cpuset="0xff">
  <object type="Package" cpuset="0x0f"><object type="NUMANode" os_index="0" cpuset="0x0f"/>
    <object type="PCIDev" pci_busid="0000:81:00.0" pci_type="0302 [10de:20b0]"/>
    <object type="PCIDev" pci_busid="0000:82:00.0" pci_type="0207 [15b3:101b]">
      <object type="OSDev" name="&lt;script&gt;" osdev_type="3"/></object></object>
  <object type="Package" cpuset="0xf0"><object type="NUMANode" os_index="1" cpuset="0xf0"/>
    <object type="PCIDev" pci_busid="0000:01:00.0" pci_type="0302 [10de:20b0]"/></object>
</object></topology>"#;

fn place(sandbox: &Sandbox, options: &str) -> crate::support::Outcome {
    sandbox.sortie(["place"].into_iter().chain(options.split_whitespace()))
}

#[test]
fn draws_a_site_s_node() {
    insta::assert_snapshot!(place(&Sandbox::new(), "--site lumi").success().stdout);
}

#[test]
fn the_profiles_give_each_gpu_the_cores_that_the_centres_publish() {
    let Some(shared) = shared_folder() else { return };
    let cases = std::fs::read(shared.join("cases/bindings.json")).unwrap();
    let sandbox = Sandbox::new();
    let mut compared = 0;
    for case in serde_json::from_slice::<Vec<Value>>(&cases).unwrap() {
        let (id, site) = (case["id"].as_str().unwrap(), case["cluster"].as_str().unwrap());
        if case["aligned"] == false || !["lumi", "adastra", "delta", "frontier"].contains(&site) {
            continue;
        }
        let expected = case["expected"].as_array().unwrap();
        let threads = if id.contains("smt") { 2 } else { 1 };
        let models = [("mi300", "--gpu mi300a"), ("a40", "--gpu a40")];
        let model = models.into_iter().find(|(sign, _)| id.contains(sign));
        let options = format!(
            "--json --site {site} --nodes 1 --ranks-per-node {} --gpus-per-rank {} \
             --cores-per-rank {} --threads-per-core {threads} {}",
            expected.len(),
            expected[0]["gpus"].as_array().unwrap().len(),
            case["cpus_per_task"].as_u64().unwrap() / threads,
            model.map_or("", |(_, option)| option),
        );
        let planned = place(&sandbox, &options).success().json();
        assert_eq!(planned["findings"], json!([]), "{id}");
        let pair = |rank: &Value| {
            let gpus = rank["gpus"].as_array().unwrap().iter();
            json!([
                rank["cpus"],
                gpus.map(|gpu| gpu.get("index").unwrap_or(gpu)).collect::<Vec<_>>()
            ])
        };
        let planned: Vec<_> = planned["ranks"].as_array().unwrap().iter().map(pair).collect();
        assert!(expected.iter().all(|rank| planned.contains(&pair(rank))), "{id}: {planned:?}");
        compared += 1;
    }
    assert!(compared >= 14, "{compared}");
}

#[test]
fn plans_on_an_hwloc_file_and_on_a_part_of_it() {
    let sandbox = Sandbox::new();
    sandbox.write("node.xml", NODE);
    let whole = place(&sandbox, "--topology node.xml --json --svg node.svg").success().json();
    assert_eq!(whole["ranks"][0]["cpus"], "4-7");
    assert_eq!(whole["ranks"][0]["gpus"], json!([{ "index": 0, "pci": "0000:01:00.0" }]));
    assert_eq!(whole["ranks"][1]["cpus"], "0-3");

    let svg = sandbox.read("node.svg");
    let picture = roxmltree::Document::parse(&svg).unwrap();
    assert!(picture.descendants().any(|node| node.text() == Some("NIC <script>")));

    let part = "--topology node.xml --granted-cpus 1-2 --granted-gpus 0";
    place(&sandbox, part).success().says("[- 0 0 -]").says("no better placement exists");
    place(&sandbox, &format!("{part} --strict")).status(1);
}

#[test]
fn refuses_what_does_not_fit_or_read() {
    let sandbox = Sandbox::new();
    sandbox.write("node.xml", NODE);
    sandbox.write("cut.xml", &NODE[..300]);
    sandbox.write("vast.xml", " ".repeat(17 << 20));
    for (options, message) in [
        (
            "--topology node.xml --ranks 2 --cores-per-rank 5",
            "--ranks-per-node 2 --cores-per-rank 4",
        ),
        ("--topology node.xml --gpus-per-node 3", "the node has 2 GPUs"),
        ("--topology node.xml --granted-cpus 6-9", "no CPUs 8-9"),
        ("--topology cut.xml", "cut.xml:4"),
        ("--topology vast.xml", "limit of 16 MiB"),
        ("--site lumi --ranks-per-node 8 --gpus-per-rank 1 --cores-per-rank 8", "56 cores"),
    ] {
        place(&sandbox, options).status(2).says(message);
    }
}
