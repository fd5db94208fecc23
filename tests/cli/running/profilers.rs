//! `run --profiler`: real perf, the commands of the other tools, and the tables that they write.

use super::*;
use crate::support::{Cluster, require};

/// Rank 2 has four times the work of the others.
const UNEVEN_C: &str = r#"#include <stdio.h>
#include <stdlib.h>
static volatile double sum;
__attribute__((noinline)) void hot(long n) { while (n--) sum += 1; }
int main(int count, char **words) {
    const char *rank = getenv("SLURM_PROCID");
    hot(rank && atoi(rank) == 2 ? 240000000 : 60000000);
    puts("time = 1");
    return count > 1 ? atoi(words[1]) : 0;
}
"#;

fn uneven(sandbox: Sandbox) -> Option<Sandbox> {
    sandbox.write("main.c", UNEVEN_C);
    sandbox.write(
        "CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.10)\nproject(app C)\nadd_executable(app main.c)\n",
    );
    sandbox.recipe(
        "[build]\n[job.j]\ncommand = 'app'\nprofiler_args = '-e cpu-clock -F 499'\n\
         metric.time = { pattern = 'time = (\\d+)', better = 'lower' }",
    );
    require("perf").then_some(sandbox)
}

#[test]
fn perf_finds_the_hot_function_and_the_busy_rank() {
    let Some(sandbox) = uneven(Sandbox::on(Cluster::shared())) else { return };
    let outcome = sandbox.call("run --ranks 4 --profiler perf --json").success();
    let outcome = outcome.says("4 ranks with perf").says("on rank 2  hot").says("scp -r ");
    let run = &outcome.json()["runs"][0];
    assert!((0..4).all(|rank| file_of(run, &format!("profile/rank{rank}.data")).exists()));
    let top = &run["profile"]["top"][0];
    assert_eq!((text(&top["name"]), &top["busiest_rank"]), ("hot", &2.into()));
    assert!(top["imbalance"].as_f64().unwrap() > 1.5, "{top}");
    sandbox.call("report").success();
    let page = sandbox.read("report.html");
    assert!(page.contains("<code>hot</code>") && page.contains("the mean on rank 2"));

    let run = sandbox.one("run --ranks 4 --profiler auto --profiler-ranks 1,3-9");
    assert_passed(&run);
    let has_data = |rank| file_of(&run, &format!("profile/rank{rank}.data")).exists();
    assert_eq!([0, 1, 2, 3].map(has_data), [false, true, false, true]);
    assert_eq!(output_of(&run).matches("time = 1").count(), 4);
}

#[test]
fn a_profiled_run_has_its_own_build_and_timing_and_can_fail() {
    let Some(sandbox) = uneven(Sandbox::new()) else { return };
    let runs = ["run", "run --profiler perf"].map(|call| sandbox.one(call));
    let has_debug_info = |run: &Value| {
        let record: Value = serde_json::from_str(&sandbox.read(file_of(run, "run.json"))).unwrap();
        let program = &format!("{}/bin/app", text(&record["packages"][0]["prefix"]));
        sandbox.run("readelf", ["-S", program]).success().stdout.contains(".debug_info")
    };
    assert_eq!(runs.each_ref().map(has_debug_info), [false, true]);
    assert!(!sandbox.call("run").success().stderr.contains("Building"));
    let call = format!("compare --json {} {}", text(&runs[1]["id"]), text(&runs[0]["id"]));
    let compared = sandbox.call(&call).success().says("a profiler slows a run").json();
    let timed = compared["timings"][0]["configurations"].as_array().unwrap();
    assert_eq!((timed.len(), &timed[0]["configuration"]), (1, &runs[0]["id"]));
    let failed = sandbox.one("run j --profiler perf -- 3");
    assert_state(&failed, "failed", "3");
    assert!(text(&failed["profile"]["problems"][0]).contains("the command did not succeed"));
}

#[test]
fn what_cannot_work_is_refused_before_it_starts() {
    let sandbox = Sandbox::new();
    sandbox.write("profilers/absent.toml", "run = 'absent'");
    sandbox.write("profilers/denied.toml", "program = 'env'\nrun = 'env'\nprobe = 'false'");
    sandbox.stand_in("hpcrun", "exit 1");
    sandbox.recipe("[job.j]\ncommand = 'true'\nprofiler_args.hpcprov = '-j 2'");
    for (flags, message) in [
        ("pref", "`perf`"),
        ("nsys", "does not suit job `j`, whose backend is cpu"),
        ("absent", "has no profiler `absent`"),
        ("denied", "cannot measure on this machine"),
        ("hpctoolkit --profiler-ranks 1", "has no rank 1"),
        ("hpctoolkit --profiler-ranks 3-1", "write ranks as in"),
        ("hpctoolkit", "`hpcprof`"),
    ] {
        sandbox.call(&format!("run --profiler {flags}")).status(2).says(message);
    }
    assert!(sandbox.runs("status").is_empty());
}

#[test]
fn either_name_finds_the_installed_tool() {
    let sandbox = Sandbox::new();
    sandbox.stand_in("omnitrace-avail", "echo \"$*\" >\"$2\"");
    sandbox.stand_in("omnitrace-sample", "shift 3; cat \"$OMNITRACE_CONFIG_FILE\"; exec \"$@\"");
    let run = sandbox.one("run --profiler rocprof-sys -- printenv OMNITRACE_OUTPUT_PATH");
    assert_eq!(run["profile"]["tool"], "omnitrace");
    let own = file_of(&run, "profile/rank0");
    assert_eq!(output_of(&run), format!("-G profile/settings.cfg --all\n{}\n", own.display()));
}

#[test]
fn a_missing_tool_is_named_before_the_build() {
    let Some(sandbox) = uneven(Sandbox::new()) else { return };
    sandbox.write("profilers/own.toml", "run = 'own'\nprobe = '[ ! -e closed ]'");
    let refused = |why| {
        let said = sandbox.call("run --profiler own").status(2).says(why).stderr;
        assert!(!said.contains("Building"), "{said}");
    };
    refused("has no profiler `own`");
    sandbox.stand_in("own", "exec \"$@\"");
    sandbox.write("closed", "");
    refused("cannot measure");
}

#[test]
fn a_package_or_the_job_s_path_may_bring_the_tool() {
    let sandbox = Sandbox::new();
    sandbox.write("profilers/own.toml", "run = 'own'");
    sandbox.script("tools/own", "echo measured; exec \"$@\"");
    let package = "path = 'tools'\nscript = 'install -D {source}/own {prefix}/bin/own'";
    for (keys, is_doubted) in [
        (format!("[package.own]\n{package}"), false),
        (format!("needs = ['kit']\n[package.kit]\n{package}"), true),
        ("env.PATH = '{source}/tools:$PATH'".into(), false),
    ] {
        sandbox.recipe(&format!("[job.j]\ncommand = 'true'\n{keys}"));
        let outcome = sandbox.call("run --profiler own --json").success();
        assert_eq!(outcome.stderr.contains("unless `kit` brings it"), is_doubted, "{keys}");
        assert_eq!(output_of(&outcome.json()["runs"][0]), "measured\n");
    }
}

#[test]
fn a_site_s_module_is_loaded_only_for_a_tool_that_is_missing() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.j]\ncommand = '/bin/true'\ngpus_per_rank = 1\ntime = '10m'");
    for (site, tool, module) in [
        ("adastra", "omniperf", ".omniperf/1.0.10"),
        ("adastra", "omnitrace", ".omnitrace/1.10.4"),
        ("frontier", "hpctoolkit", "ums023"),
    ] {
        let call = format!("run --dry-run --site {site} --account a --profiler {tool}");
        assert!(sandbox.call(&call).success().stdout.contains(module), "{call}");
    }
    sandbox.recipe("[job.j]\ncommand = 'true'");
    sandbox.write("profilers/env.toml", "run = 'env'\nmodules_at.local = 'absent/1'");
    assert_passed(&sandbox.one("run --profiler env"));
}

#[test]
fn a_gpu_that_the_tool_cannot_measure_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.recipe("[job.j]\ncommand = '/bin/true'\ngpus_per_rank = 1\ntime = '10m'");
    let rehearse = |flags| sandbox.call(&format!("run --dry-run --site klone --account a {flags}"));
    rehearse("--gpu p100,a40 --profiler ncu")
        .status(2)
        .says("cannot measure the NVIDIA Tesla P100");
    rehearse("--gpu a40 --profiler ncu").success();
    rehearse("--gpu p100 --profiler nsys").success();
}

#[test]
fn ncu_is_refused_where_the_driver_keeps_its_counters() {
    let sandbox = Sandbox::new();
    sandbox.write("profilers/ncu.toml", "backends = []\nrun = 'ncu'");
    sandbox.stand_in("ncu", "exec \"$@\"");
    sandbox.stand_in("id", "echo 1000");
    let driver = format!(
        "exec /bin/grep \"${{@/#\\/proc\\/driver\\/nvidia/{}}}\"",
        sandbox.path().display()
    );
    sandbox.stand_in("grep", &driver);
    sandbox.write("params", "ModifyDeviceFiles: 1\nRmProfilingAdminOnly: 1\n");
    sandbox
        .call("run --profiler ncu -- true")
        .status(2)
        .says("RmProfilingAdminOnly")
        .says("`nsys`");
    sandbox.write("params", "ModifyDeviceFiles: 1\nRmProfilingAdminOnly: 0\n");
    sandbox.call("run --profiler ncu -- true").success();
}

#[test]
fn ncu_leaves_the_clocks_of_a_mig_slice_alone() {
    let sandbox = Sandbox::new();
    sandbox.write("profilers/ncu.toml", "backends = []\nprobe = ':'");
    sandbox.stand_in("ncu", "echo \"$*\"; exec \"${@: -2}\"");
    for (device, is_slice) in [("MIG-4f2a", true), ("0", false)] {
        sandbox.recipe(&format!(
            "[job.j]\ncommand = 'true'\nbind = 'none'\nenv.CUDA_VISIBLE_DEVICES = '{device}'"
        ));
        let run = sandbox.one("run --profiler ncu");
        assert_passed(&run);
        let options = output_of(&run);
        assert!(options.contains("-c 100"), "{options}");
        assert_eq!(options.contains("--clock-control none"), is_slice, "{options}");
    }
}

#[test]
fn rocprof_compute_without_its_python_packages_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write("profilers/rocprof-compute.toml", "backends = []");
    let complaint =
        "The 'pandas==2.2.3' package was not found in the current execution environment.";
    sandbox.stand_in("rocprof-compute", &format!("echo \"{complaint}\"; exit 1"));
    let refused = sandbox.call("run --profiler rocprof-compute -- true").status(2);
    refused.says("pandas").says("requirements.txt");
}

#[test]
fn rocprof_compute_finds_no_output_of_an_earlier_attempt() {
    let sandbox = Sandbox::new();
    sandbox.write("profilers/rocprof-compute.toml", "backends = []");
    // As from ROCm 10 on, it refuses a folder that is in use.
    sandbox.stand_in(
        "rocprof-compute",
        "[ \"$1\" = profile ] || exit 0\nmkdir \"workloads/$3\" && shift 4 && exec \"$@\"",
    );
    sandbox.script("app", "[ -e state ] || { : >state; exit 3; }");
    sandbox.recipe("[job.j]\ncommand = './app'\ncheckpoint = 'state'\nattempts = 1");
    assert_state(&sandbox.one("run --profiler rocprof-compute"), "failed", "3");
    assert_passed(&sandbox.one("resume"));
}

#[test]
fn a_tool_can_neither_hide_a_failure_nor_change_the_command() {
    let sandbox = Sandbox::new();
    sandbox.write("profilers/rocprof.toml", "backends = []\nrun = 'rocprof'");
    sandbox
        .script("app", "printf '<%s>' \"$@\"; sleep 0.2; [ -e again ] || { : >again; exit $1; }");
    let run = |tool: &str, status: u8| {
        sandbox.stand_in("rocprof", tool);
        let words = format!("['./app', '{status}', 'a \"b', '$HOME;', '']");
        sandbox.recipe(&format!("[job.j]\ncommand = {}", words.replace('$', "$$")));
        sandbox.one("run --profiler rocprof")
    };
    // As omniperf and rocprof do.
    let evaluates = "[ -f \"$1\" ] && eval \"$*\"; exit 0";
    let passed = run(evaluates, 0);
    assert_passed(&passed);
    assert_eq!(output_of(&passed), "<0><a \"b><$HOME;><>");
    assert_eq!(passed["profile"]["problems"][0], "it wrote nothing");
    for tool in [evaluates, "\"$@\"; \"$@\"", "\"$@\" & sleep 0.1"] {
        assert_state(&run(tool, 3), "failed", "3");
    }
    assert_state(&run("\"$@\"; exit 4", 0), "failed", "4");
    let unstarted = run("exit 0", 0);
    assert_state(&unstarted, "failed", "1");
    assert!(output_of(&unstarted).contains("did not run to its end"));
}

#[test]
fn each_launcher_s_ranks_get_their_own_numbers() {
    let mut sandbox = Sandbox::new();
    sandbox.env("SLURM_PROCID", "7");
    sandbox.write("profilers/env.toml", "run = 'env OWN=$rank'");
    for (kind, launcher) in [("openmpi", "mpiexec.openmpi"), ("mpich", "mpiexec.mpich")] {
        if !require(launcher) {
            return;
        }
        sandbox.recipe(&format!(
            "[toolchain.default]\nlauncher = '{launcher}'\nmpi = {{ kind = '{kind}', cc = 'mpicc.{kind}' }}\n\
             [job.j]\ncommand = 'printenv OWN'\nranks = 2\nbind = 'none'"
        ));
        let output = output_of(&sandbox.one("run --profiler env"));
        assert!(["0\n1\n", "1\n0\n"].contains(&&*output), "{kind}: {output}");
    }
}

#[test]
fn a_build_job_gets_the_flag_and_a_build_that_drops_it_is_named() {
    let Some(sandbox) = uneven(Sandbox::on(Cluster::shared())) else { return };
    sandbox.bash("rm CMakeLists.txt").success();
    sandbox.write("profilers/env.toml", "run = 'env'");
    sandbox.recipe("[build]\nrequest = { cores = 1 }\n[job.j]\ncommand = 'app'");
    for (flags, is_lost) in [("$(CFLAGS)", false), ("-O1", true)] {
        sandbox.write(
            "Makefile",
            format!("CFLAGS = -O1\napp: main.c Makefile\n\tcc {flags} -o app main.c\n"),
        );
        let said = sandbox.call("run --profiler env").success().says("build job").stderr;
        assert_eq!(said.contains("`app` has no debug information"), is_lost, "{said}");
    }
}

#[test]
fn the_commands_of_each_tool() {
    let sandbox = Sandbox::new();
    sandbox.recipe(
        "[job.j]\ncommand = '/bin/true'\ngpus_per_rank = 1\ntime = '10m'\n\
         profiler_args.omniperf = '--roof-only'\nprofiler_args.hpctoolkit.hpcstruct = '--gpucfg yes'",
    );
    let mut all = String::new();
    let watch = regex::Regex::new("(?s)<<'END'.*?\nEND").unwrap();
    for (site, tools) in [
        ("lumi", "auto rocprof omniperf rocprof-sys hpctoolkit"),
        ("delta", "auto ncu hpctoolkit perf"),
    ] {
        for tool in tools.split(' ') {
            let call = format!("run --dry-run --site {site} --account project_1 --profiler {tool}");
            let script = sandbox.call(&call).success().stdout;
            let script = watch.replace(&script, "...");
            let own = script
                .split("\n\n")
                .filter(|part| part.contains("profile") && !part.contains("module"));
            let lines = own.flat_map(str::lines).filter(|line| !line.starts_with('#'));
            let lines = lines.filter(|line| !line.starts_with("srun") && !line.contains("sortie_"));
            all += &format!("== {tool} on {site}\n{}\n", Vec::from_iter(lines).join("\n"));
        }
    }
    insta::assert_snapshot!(all);
}

/// The profile of a run in which `tool` leaves `files`.
fn profile_of(tool: &str, files: &[(&str, &str)]) -> Value {
    let sandbox = Sandbox::new();
    sandbox.write(
        format!("profilers/{tool}.toml"),
        "backends = []\nprogram = 'env'\nprobe = ':'\nbefore = ''\nrun = 'env'\nafter = 'false'",
    );
    files.iter().for_each(|(name, text)| drop(sandbox.write(format!("left/{name}"), text)));
    sandbox.recipe("[job.j]\ncommand = 'cp -r {source}/left/. profile'");
    let run = sandbox.one(&format!("run --profiler {tool}"));
    assert_passed(&run);
    run["profile"].clone()
}

#[test]
fn each_layout_gives_the_same_summary() {
    const NAME: &str = "push<double, 3>(\nint)";
    for (tool, file, table) in [
        (
            "rocprof",
            "rank0.stats.csv",
            "\"Name\",\"Calls\",\"TotalDurationNs\"\n\"@ [clone .kd]\",2,3000\nb.kd,1,1000\n",
        ),
        ("rocprof", "rank0.csv", "Index,KernelName,BeginNs,EndNs\n0,\"@.kd\",5,3005\n1,b,0,1000\n"),
        (
            "rocprofv3",
            "rank0_kernel_stats.csv",
            "\u{feff}\"Name\",Calls,TotalDurationNs\r\nb,1,1e3\r\n\r\n\"@\",2,3.0e+03\r\n",
        ),
        (
            "rocprofv3",
            "rank0_kernel_trace.csv",
            "Guid,Agent_Id,Kernel_name,Start_timestamp,End_timestamp\n\
          g,Agent 2,\"@\",1700000000000000001,1700000000000001001\ng,2,b,0,1000\ng,2,\"@\",0,2000\n",
        ),
        (
            "rocprof-compute",
            "rank0/MI200/pmc_kernel_top.csv",
            "Kernel_Name,Count,Sum(ns)\n\"@\",20.0,3000.0\nb,1.0,1000.0\n",
        ),
        (
            "rocprofv3",
            "pmc_1/rank0_kernel_stats.csv",
            "Name,Calls,TotalDurationNs\nb,1,1000\n\"@\",2,3000\n",
        ),
        (
            "rocprof-compute",
            "rank0/mi200/pmc_perf.csv",
            "Index,KernelName,BeginNs,EndNs\n0,\"@ [clone .kd]\",5.5,3005.5\n1,b,0,1000\n",
        ),
        (
            "nsys",
            "rank0_cuda_gpu_kern_sum.csv",
            "Processing...\n\nTime (%),Total Time (ns),Name\n75,3000,\"@\"\n25,1000,b\n",
        ),
        (
            "nsys",
            "rank0_gpukernsum.csv",
            "Time(%),Total Time (ns),Average,Name\n75,3000,1,\"@\"\n25,1000,1,b\n",
        ),
        (
            "ncu",
            "rank0.csv",
            "==PROF== Connected\nID,Kernel Name,Metric Name,Metric Value\n\
          0,\"@\",Duration,\"3,000\"\n1,b,Elapsed Cycles,\"9,999\"\n1,b,Duration,\"1,000\"\n",
        ),
    ] {
        let profile = profile_of(tool, &[(file, &table.replace('@', NAME))]);
        let top = &profile["top"][0];
        assert_eq!(
            (&top["name"], &top["share"], &top["seconds"], &top["busiest_rank"]),
            (&NAME.into(), &0.75.into(), &3e-6.into(), &0.into()),
            "{file}: {profile}"
        );
    }
}

#[test]
fn a_call_tree_gives_each_function_its_own_time() {
    let table = |rank: &str, sum: &str| {
        format!(
            "|-----------|\n| WALL CLOCK TIME (VIA SAMPLING) |\n|-----------|\n\
             |  LABEL  | COUNT | DEPTH | METRIC | UNITS | SUM | MEAN | % SELF |\n|--|--|--|--|--|--|--|--|\n\
             | {rank}|00>>> main          | 1 | 0 | sampling_wall_clock | sec  | 4.0 | 4.0 |  25.0 |\n\
             | {rank}|00>>> |_step        | 1 | 1 | sampling_wall_clock | sec  | 3.0 | 3.0 |  -0.0 |\n\
             | {rank}|00>>>   |_operator| | 1 | 2 | sampling_wall_clock | sec  | {sum} | 1.0 | 100.0 |\n\
             |-----------|\n"
        )
    };
    let (first, second) = (table("", "2.0"), table("", "6.0"));
    let gathered = table("|0", "2.0")
        + &table("|1", "6.0").lines().skip(5).map(|line| format!("{line}\n")).collect::<String>();
    for files in [
        &[
            ("rank0/sampling_wall_clock-0.txt", &*first),
            ("rank1/sampling_wall_clock-1.txt", &second),
        ][..],
        &[("rank0/wall_clock-0.txt", &gathered)],
    ] {
        let profile = profile_of("rocprof-sys", files);
        let top = profile["top"].as_array().unwrap();
        let top = top.iter().map(|it| (text(&it["name"]), it["seconds"].as_f64().unwrap()));
        assert_eq!(Vec::from_iter(top), [("operator|", 4.0), ("main", 1.0)], "{profile}");
        assert_eq!(profile["top"][0]["busiest_rank"], 1);
    }
}

#[test]
fn a_long_name_keeps_what_tells_it_from_the_others() {
    let sandbox = Sandbox::new();
    let name = "void Kokkos::Impl::hip_parallel_launch_local_memory<Kokkos::Impl::ParallelFor<\
                exanb::contact::Force, Kokkos::RangePolicy<Kokkos::HIP>, Kokkos::HIP>, 1024u, 1u>(Driver)";
    sandbox.write("left.csv", format!("Name,Time\n\"{name}\",5\n"));
    sandbox.write(
        "profilers/env.toml",
        "run = 'env'\ntable = [{ files = 'profile/*.csv', name = 'Name', amount = 'Time' }]",
    );
    sandbox.recipe("[job.j]\ncommand = 'cp {source}/left.csv profile'");
    let outcome = sandbox.call("run --profiler env --json").success();
    let outcome = outcome.says(" hip_parallel_launch_local_memory<ParallelFor<Force, RangePolicy<");
    assert_eq!(outcome.json()["runs"][0]["profile"]["top"][0]["name"], name);
}

/// `dev/acceptance/nsight` compares these files with what the tools write.
#[test]
fn what_nvidia_s_tools_have_written() {
    let ncu = profile_of("ncu", &[("rank0.csv", include_str!("profiles/ncu.csv"))]);
    assert_eq!(ncu["top"][0]["name"], "void Sobel<float>(uchar4 *, uchar4 *, int, int)");
    assert_eq!(ncu["total"]["seconds"], 31872e-9);
    let kernels = ("rank0_cuda_gpu_kern_sum.csv", include_str!("profiles/nsys.csv"));
    let no_kernels = ("rank1_cuda_gpu_kern_sum.csv", "");
    let nsys = profile_of("nsys", &[kernels, no_kernels]);
    assert_eq!(nsys["top"][0]["name"], "void push<double, 3>(\nint)");
    assert_eq!(
        (&nsys["top"][0]["share"], &nsys["top"][0]["imbalance"]),
        (&0.75.into(), &2.0.into())
    );
    let problems = &profile_of("nsys", &[no_kernels])["problems"];
    assert!(text(&problems[0]).contains("it saw no kernel"), "{problems}");
    assert!(text(&problems[1]).contains("its step `false` failed"), "{problems}");
}

#[test]
fn an_unreadable_table_leaves_the_verdict_and_the_other_ranks() {
    let endless = format!("Name,TotalDurationNs\n\"{}", "a".repeat(5 << 20));
    let profile = profile_of(
        "rocprofv3",
        &[
            ("rank0_kernel_stats.csv", "Name,TotalDurationNs\na,5\nb"),
            ("rank1_kernel_stats.csv", "\0\u{1}"),
            ("rank2_kernel_stats.csv", &endless),
            ("rank10_kernel_stats.csv", "Name,TotalDurationNs\nc,5\n"),
        ],
    );
    assert_eq!((&profile["ranks"], &profile["top"][0]["busiest_rank"]), (&1.into(), &10.into()));
    for (at, why) in ["line 3 lacks", "no heading", "more than 4 MB"].into_iter().enumerate() {
        assert!(text(&profile["problems"][at]).contains(why), "{profile}");
    }
}
