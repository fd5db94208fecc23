//! Use in the reports and in `compare`.

use std::path::Path;

use serde_json::{Value, json};

use crate::running::file_of;
use crate::support::Sandbox;

const MARKUP: &str = "<img/src=x>|*";

/// A local run with two of AMD's GPUs on a written tree. The first is busy and draws 400 W, and the
/// second is idle and draws 100 W.
fn run_with_an_idle_gpu() -> (Sandbox, Value) {
    let mut sandbox = Sandbox::new();
    for (gpu, (busy, watts)) in [(87, 400), (0, 100)].into_iter().enumerate() {
        let (bus, node) = (0xc1 + gpu, format!("sys/class/kfd/kfd/topology/nodes/{gpu}"));
        sandbox.write(format!("{node}/gpu_id"), format!("{}\n", 11000 + gpu));
        let properties = format!(
            "simd_count 440\ngfx_target_version 90010\nlocation_id {}\ndomain 0\n",
            bus << 8
        );
        sandbox.write(format!("{node}/properties"), properties);
        for (file, text) in [
            ("vendor", "0x1002".into()),
            ("class", "0x038000".into()),
            ("gpu_busy_percent", busy.to_string()),
            ("mem_info_vram_used", (1u64 << 31).to_string()),
            ("mem_info_vram_total", (1u64 << 33).to_string()),
            ("hwmon/hwmon0/power1_average", format!("{watts}000000")),
        ] {
            sandbox.write(format!("sys/bus/pci/devices/0000:{bus:x}:00.0/{file}"), text + "\n");
        }
    }
    sandbox.write("sys/devices/system/cpu/online", "0-1\n");
    let root = sandbox.path().join("sys");
    sandbox.env("SORTIE_SYSFS", root);
    sandbox.recipe("name = 'p'\n[job.j]\nlaunch = false\ngpus_per_rank = 2\ncommand = 'sleep 4'");
    let run = sandbox.one("run j");
    assert_eq!(run["usage"]["gpus"][1]["busy_percent"], 0.0, "{run:#}");
    (sandbox, run)
}

fn read(file: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap()
}

/// Copies `run` to `many/j-NUMBER` for each number below `copies`, with the record that `change` leaves.
fn copy(sandbox: &Sandbox, run: &Value, copies: usize, change: impl Fn(usize, &mut Value)) {
    let stored = read(&file_of(run, "run.json"));
    sandbox.as_user(|| {
        for number in 0..copies {
            let (mut record, id) = (stored.clone(), format!("j-{number}"));
            record["id"] = json!(id);
            change(number, &mut record);
            let folder = sandbox.path().join("many").join(id);
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("run.json"), record.to_string()).unwrap();
        }
    });
}

/// The plot with this title.
#[track_caller]
fn plot<'a>(page: &'a str, title: &str) -> &'a str {
    let (_, rest) = page.split_once(&format!("<title>{title}")).expect(title);
    rest.split_once("</svg>").unwrap().0
}

fn csv_rows(text: &str) -> Vec<std::collections::HashMap<String, String>> {
    csv::Reader::from_reader(text.as_bytes()).deserialize().map(Result::unwrap).collect()
}

#[test]
fn the_reports_show_use_for_one_node_for_thousands_and_for_a_large_sweep() {
    let (sandbox, run) = run_with_an_idle_gpu();
    let report = |words: &str, file: &str| {
        sandbox.call(&format!("report {words} --output {file}")).success();
        sandbox.read(file)
    };
    let page = report("", "report.html");
    for title in
        ["Busy cores", "Memory of a node", "Busy share of a GPU", "Memory of a GPU (8G", "Power"]
    {
        assert!(plot(&page, title).contains("class=mean"), "{title}");
    }
    let gpus = plot(&page, "Busy share of each GPU");
    assert!(gpus.contains(">87%<") && gpus.contains(">0%<") && gpus.contains("class=idle"));
    assert!(!gpus.contains("class=unknown") && page.contains("2 GPUs 44% busy"), "{page}");
    let row = &csv_rows(&report("", "runs.csv"))[0];
    let cells = ["gpu_busy_percent", "least_gpu_busy_percent", "energy_of", "queue_seconds"];
    assert_eq!(cells.map(|name| &row[&format!("usage.{name}")]), ["43.5", "0", "gpus", ""]);

    // A finding takes a minute of running, so the copies are given one.
    copy(&sandbox, &run, 1000, |number, record| {
        record["usage"]["queue_seconds"] = json!(125);
        record["findings"] = json!([{
            "rule": "idle-gpu", "severity": "warning", "message": format!("{MARKUP} {number} was idle"),
            "fix": "ask for `--gpus-per-node 1`",
        }]);
    });
    let mut measured = read(&file_of(&run, "job.usage"));
    let mut node = measured["nodes"][0].clone();
    let [busy, idle] = [0, 1].map(|at| node["gpus"][at].clone());
    node["gpus"] = json!(vec![busy; 8]);
    measured["nodes"] = Value::from_iter((0..9472).map(|number| {
        let mut node = if number == 7000 { json!({}) } else { node.clone() };
        node["host"] = json!(format!("n{number}"));
        node
    }));
    measured["nodes"][4321]["gpus"][5] = idle;
    sandbox.write("many/j-0/job.usage", measured.to_string());
    let page = report("many/j-0", "report.html");
    let gpus = plot(&page, "Busy share of each GPU");
    assert!(gpus.contains("class=idle") && gpus.contains("class=unknown"), "{gpus}");
    assert!(
        page.contains("idle GPUs: n4321 GPU 5 (0000:") && page.contains("unknown nodes: n7000<")
    );
    assert!(page.contains("queued for 2m") && page.len() < 50_000, "{}", page.len());

    let page = report("many", "report.html");
    assert!(page.contains("ask for <code>--gpus-per-node 1</code>") && !page.contains("<img"));
    assert!(page.contains("The like in 999 earlier runs") && page.len() < 400_000);
    assert!(plot(&page, "Busy share of each run").contains("class=idle"));
    let table = report("many", "table.md");
    for part in ["Fix: ask for `--gpus-per-node 1`", "44% busy", "| 2m", "950 more runs"] {
        assert!(table.contains(part) && !table.contains('<'), "{part} is not in {table}");
    }
    assert!(!report("many/j-1", "table.md").contains("more runs"));
}

#[test]
fn the_energy_of_gpus_is_never_set_against_that_of_nodes() {
    let (sandbox, run) = run_with_an_idle_gpu();
    let seconds = run["usage"]["sampled_seconds"].as_f64().unwrap();
    let compared = sandbox.call("compare j --json").json();
    let joules = compared["energy"][0]["configurations"][0]["median"].as_f64().unwrap();
    assert!((joules / 500.0 - seconds).abs() < 0.1, "{joules} J in {seconds} s");

    copy(&sandbox, &run, 4, |number, record| {
        let (joules, source) = [
            (json!(9000), json!("nodes")),
            (json!(2000), json!("gpus")),
            (json!(3000), json!("gpus")),
            (Value::Null, Value::Null),
        ][number]
            .clone();
        (record["usage"]["energy_joules"], record["usage"]["energy_of"]) = (joules, source);
        record["point"] = json!({ "vars.n": number });
    });
    let compare = "compare many/j-0 many/j-1 many/j-2 many/j-3";
    let rows = csv_rows(&sandbox.call(&format!("{compare} --csv")).stdout);
    let rows = rows.iter().filter(|row| row["unit"] == "J");
    let rows = rows.map(|row| ["metric", "value", "against", "change"].map(|it| row[it].as_str()));
    assert_eq!(
        Vec::from_iter(rows),
        [
            ["energy_of_nodes", "9000", "", ""],
            ["energy_of_gpus", "2000", "", ""],
            ["energy_of_gpus", "3000", "vars.n=1", "0.5"],
        ]
    );
    let text = sandbox.call(compare).success().stdout;
    for part in ["whole nodes", "9 kJ", "+50.0%", "are not compared", "vars.n=3 is unknown"] {
        assert!(text.contains(part), "{part} is not in {text}");
    }
}
