//! `sortie inspect` on real compilers' output, against `ldd`, `cuobjdump` and `roc-obj-ls`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use regex::Regex;
use serde_json::Value;

use crate::support::{Sandbox, require, tools_dir};

const KERNEL: &str = "__global__ void fill(int *p) { *p = 1; }\n\
                      int main() { fill<<<1, 1>>>(nullptr); }\n";

fn inspect(sandbox: &Sandbox, file: &str) -> Value {
    sandbox.sortie(["inspect", file, "--json"]).success().json()
}

fn items<'a>(report: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> {
    report[key].as_array().unwrap().iter()
}

fn text<'a>(item: &'a Value, key: &str) -> &'a str {
    item[key].as_str().unwrap_or_default()
}

/// As "native sm_80" and "native gfx90a:xnack-".
fn gpu_code(report: &Value) -> BTreeSet<String> {
    let name = |code: &Value| {
        let features = code["features"].as_array().into_iter().flatten();
        let features: String = features.map(|own| format!(":{}", own.as_str().unwrap())).collect();
        format!("{} {}{features}", text(code, "kind"), text(code, "arch"))
    };
    items(report, "gpu_code").map(name).collect()
}

/// As "sm_80 native, sm_90 ptx".
fn fits(sandbox: &Sandbox, file: &str, site: &str) -> String {
    let report = sandbox.sortie(["inspect", file, "--json", "--site", site]).success().json();
    let fit = |gpu| format!("{} {}", text(gpu, "arch"), text(gpu, "runs"));
    items(&report, "gpus")
        .map(fit)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect::<Vec<_>>()
        .join(", ")
}

fn with_cuda() -> Option<Sandbox> {
    let bin = tools_dir().join("cuda/bin");
    let sandbox = Sandbox::new();
    for tool in ["nvcc", "cuobjdump"] {
        sandbox.stand_in(tool, &format!("exec '{}/{tool}' \"$@\"", bin.display()));
    }
    require(bin.join("cuobjdump")).then_some(sandbox)
}

#[track_caller]
fn assert_agrees_with_cuobjdump(sandbox: &Sandbox, file: &str) {
    let listed = sandbox.run("cuobjdump", ["-all", file]).success().stdout;
    let entry = Regex::new(r"Fatbin (elf|ptx) code:\n=+\narch = (\w+)").unwrap();
    let name =
        |found: regex::Captures| format!("{} {}", found[1].replace("elf", "native"), &found[2]);
    let expected: BTreeSet<String> = entry.captures_iter(&listed).map(name).collect();
    assert!(!expected.is_empty());
    assert_eq!(gpu_code(&inspect(sandbox, file)), expected, "{file}");
}

/// Compares names and files, in order. Returns where `libleaf.so` is found, if it is.
#[track_caller]
fn assert_agrees_with_ldd(sandbox: &Sandbox, file: &str) -> Option<String> {
    let real =
        |path: &str| sandbox.path().join(path).canonicalize().ok().filter(|_| !path.is_empty());
    let line = Regex::new(r"(?m)^\t(\S+)(?: => (?:not found|(.*?)))?(?: \(0x\w+\))?$").unwrap();
    let listed = sandbox.run("ldd", [file]).success().stdout;
    let entry = |found: regex::Captures| {
        let fallback = if found[0].contains("=>") { "" } else { &found[1] };
        (found[1].to_owned(), real(found.get(2).map_or(fallback, |path| path.as_str())))
    };
    let of_loader = |(name, _): &(String, Option<PathBuf>)| {
        name.contains("/ld-") || name.starts_with("ld-") || name.contains("vdso")
    };
    let mut expected: Vec<_> =
        line.captures_iter(&listed).map(entry).filter(|entry| !of_loader(entry)).collect();
    let report = inspect(sandbox, file);
    let entry = |library| (text(library, "name").to_owned(), real(text(library, "path")));
    let mut found: Vec<_> =
        items(&report, "libraries").map(entry).filter(|entry| !of_loader(entry)).collect();
    // ldd puts what it does not find in a place of its own.
    for list in [&mut found, &mut expected] {
        list.sort_by_key(|(_, path)| path.is_none());
    }
    assert_eq!(found, expected, "{file}");
    let leaf = found.into_iter().find(|(name, _)| name == "libleaf.so")?.1?;
    Some(leaf.parent()?.strip_prefix(sandbox.path()).unwrap().display().to_string())
}

/// `main.o`, which needs `middle/libmiddle.so`, which needs `libleaf.so`, of which `a` and `b` have a copy.
fn with_libraries() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox
        .bash(
            "mkdir a b middle bin
             echo 'int leaf() { return 0; }' >leaf.c
             echo 'int leaf(); int middle() { return leaf(); }' >middle.c
             echo 'int middle(); int main() { return middle(); }' >main.c
             gcc -fPIC -c leaf.c middle.c main.c
             gcc -shared leaf.o -o a/libleaf.so; cp a/libleaf.so b
             gcc -shared middle.o -La -lleaf -o middle/libmiddle.so",
        )
        .success();
    sandbox
}

fn link(sandbox: &Sandbox, output: &str, flags: &str) {
    let command = format!("gcc main.o -Lmiddle -lmiddle -Wl,-rpath-link,a -o {output} {flags}");
    sandbox.bash(&command).success();
}

#[test]
fn libraries_are_found_in_the_order_of_the_loader() {
    let mut sandbox = with_libraries();
    link(
        &sandbox,
        "bin/rpath",
        "-Wl,--disable-new-dtags,-rpath,'$ORIGIN/../middle:${ORIGIN}/../a'",
    );
    link(&sandbox, "bin/runpath", "-Wl,--enable-new-dtags,-rpath,'$ORIGIN/../middle:$ORIGIN/../a'");
    link(
        &sandbox,
        "bin/direct",
        "-Wl,--enable-new-dtags,--no-as-needed,-rpath,$PWD/middle:$PWD/a -La -lleaf",
    );
    let far = (0..400).map(|index| format!("/no/such/prefix/{index}/lib:")).collect::<String>();
    link(&sandbox, "bin/far", &format!("-no-pie -Wl,--disable-new-dtags,-rpath,{far}middle:a"));
    let leaves = |sandbox: &Sandbox| {
        ["bin/rpath", "bin/runpath", "bin/direct", "bin/far", "middle/libmiddle.so"]
            .map(|file| assert_agrees_with_ldd(sandbox, file).unwrap_or("-".into()))
    };
    // RPATH is inherited and RUNPATH is not; LD_LIBRARY_PATH stands between them.
    assert_eq!(leaves(&sandbox), ["a", "-", "a", "a", "-"]);
    sandbox.env("LD_LIBRARY_PATH", "/nowhere;b");
    assert_eq!(leaves(&sandbox), ["a", "b", "b", "a", "b"]);

    // A copy for another machine is passed over.
    sandbox.bash(r"mkdir c; cp a/libleaf.so c; printf '\025' | dd of=c/libleaf.so bs=1 seek=18 conv=notrunc").success();
    sandbox.env("LD_LIBRARY_PATH", "c:b");
    assert_eq!(assert_agrees_with_ldd(&sandbox, "bin/runpath").unwrap(), "b");

    // A library's own RUNPATH ends the inheritance of RPATH.
    sandbox.env("LD_LIBRARY_PATH", "");
    sandbox.bash("gcc -shared middle.o -La -lleaf -Wl,--enable-new-dtags,-rpath,'$ORIGIN/../b' -o middle/libmiddle.so").success();
    assert_eq!(assert_agrees_with_ldd(&sandbox, "bin/rpath").unwrap(), "b");

    sandbox
        .bash("mkdir -p b/glibc-hwcaps/x86-64-v2; cp a/libleaf.so b/glibc-hwcaps/x86-64-v2")
        .success();
    assert_agrees_with_ldd(&sandbox, "bin/rpath");
    sandbox.env("LD_PRELOAD", "libz.so.1");
    assert_agrees_with_ldd(&sandbox, "bin/rpath");
}

#[test]
fn origin_is_where_a_linked_program_really_lies() {
    let sandbox = with_libraries();
    link(&sandbox, "bin/heat", "-Wl,--disable-new-dtags,-rpath,'$ORIGIN/../middle:$ORIGIN/../a'");
    sandbox.bash("ln -s bin/heat heat; ./heat").success();
    assert!(
        items(&inspect(&sandbox, "heat"), "libraries").all(|library| library["path"].is_string())
    );
}

#[test]
fn the_systems_own_programs_agree_with_ldd() {
    let sandbox = Sandbox::new();
    for name in
        ["bash", "cmake", "git", "srun", "mpirun.openmpi"].into_iter().filter(|name| require(name))
    {
        let path = sandbox.bash(&format!("realpath $(command -v {name})")).success().stdout;
        assert_agrees_with_ldd(&sandbox, path.trim());
    }
    sandbox.sortie(["inspect", "bash"]).success().says("libc.so.6");
}

#[test]
fn what_would_stop_the_loader_is_a_warning() {
    let mut sandbox = with_libraries();
    sandbox
        .bash(
            "echo 'LEAF_1.9 { local: *; }; LEAF_1.10 { leaf; };' >new; echo 'LEAF_1.2 {}; LEAF_1.9 { leaf; };' >old
             gcc -shared leaf.o -Wl,--version-script=new -o a/libleaf.so
             gcc -shared leaf.o -Wl,--version-script=old -o b/libleaf.so
             gcc -shared middle.o -La -lleaf -o middle/libmiddle.so
             mkdir cut; head -c 2000 a/libleaf.so >cut/libleaf.so",
        )
        .success();
    link(&sandbox, "heat", "");
    sandbox
        .sortie(["inspect", "heat"])
        .success()
        .says("heat needs libmiddle.so, which is not found");
    sandbox.sortie(["inspect", "heat", "--strict"]).status(1);
    sandbox.env("LD_LIBRARY_PATH", "middle:b");
    sandbox.run("./heat", [""; 0]).says("`LEAF_1.10' not found");
    sandbox
        .sortie(["inspect", "heat"])
        .says("libmiddle.so needs LEAF_1.10")
        .says("ends at LEAF_1.9");
    sandbox.env("LD_LIBRARY_PATH", "middle:cut:a");
    sandbox.sortie(["inspect", "heat"]).says("cut/libleaf.so is damaged");
    sandbox.env("LD_LIBRARY_PATH", "middle:a");
    sandbox.sortie(["inspect", "heat", "--strict"]).success();
}

#[test]
fn needed_versions_are_those_that_readelf_lists() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "a.cpp",
        "#include <sstream>\nint main() { std::stringstream text; throw text.str(); }",
    );
    sandbox.bash("g++ a.cpp -o heat").success();
    let report = inspect(&sandbox, "heat");
    for series in ["GLIBC", "GLIBCXX", "CXXABI"] {
        let newest =
            format!("readelf -V heat | grep -oP 'Name: {series}_\\K[0-9.]+' | sort -V | tail -1");
        assert_eq!(
            report["needs"][series]["version"],
            sandbox.bash(&newest).success().stdout.trim()
        );
    }
    if cfg!(target_arch = "x86_64") {
        assert_eq!(report["cpu_level"], Value::Null);
        sandbox.bash("g++ a.cpp -march=x86-64-v3 -mneeded -o heat").success();
        assert_eq!(inspect(&sandbox, "heat")["cpu_level"], 3);
    }
}

#[test]
fn names_the_mpi_and_sees_two_in_one_process() {
    if !require("mpicc.mpich") || !require("mpicc.openmpi") {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write("a.c", "#include <mpi.h>\nint main() { return MPI_Init(0, 0); }");
    sandbox
        .bash(
            "mpicc.mpich -shared -fPIC a.c -o libio.so; mpicc.openmpi a.c -o open
             mpicc.openmpi a.c -Wl,--no-as-needed ./libio.so -o mixed",
        )
        .success();
    for (file, name, abi) in [("libio.so", "MPICH", "mpich"), ("open", "Open MPI", "openmpi")] {
        let report = sandbox.sortie(["inspect", file, "--json", "--strict"]).success().json();
        let all: Vec<_> =
            items(&report, "mpi").map(|mpi| (text(mpi, "name"), text(mpi, "abi"))).collect();
        assert_eq!(all, [(name, abi)]);
    }
    sandbox
        .sortie(["inspect", "mixed"])
        .says("Open MPI (through mixed) and MPICH (through libio.so)");
}

/// Empty libraries stand in for Cray's, of which only the names matter.
#[test]
fn tells_whether_gpu_aware_mpi_is_linked() {
    let sandbox = Sandbox::new();
    sandbox
        .bash(
            "echo 'int main() {}' >a.c
             for name in libmpi_gnu_123.so.12 libmpi_gtl_hsa.so.0; do gcc -shared a.c -Wl,-soname,$name -o $name; done
             gcc a.c -Wl,--no-as-needed libmpi_gnu* -o plain; gcc a.c -Wl,--no-as-needed libmpi_* -o aware",
        )
        .success();
    sandbox.sortie(["inspect", "plain"]).says("Cray MPICH").says("GPU-aware: no");
    sandbox.sortie(["inspect", "aware"]).says("GPU-aware: yes, for hip, in libmpi_gtl_hsa.so.0");
}

#[test]
fn cuda_targets_agree_with_cuobjdump() {
    let Some(sandbox) = with_cuda() else { return };
    sandbox.write("k.cu", KERNEL);
    sandbox
        .bash(
            "nvcc -c k.cu -Xcompiler -fPIC -gencode arch=compute_80,code=sm_80 -o ampere.o
             nvcc -c k.cu -Xcompiler -fPIC -Dmain=other -Dfill=more -Xfatbin -compress-all -arch=sm_90a \
                 -gencode arch=compute_100f,code=sm_100f -o newer.o
             nvcc -c k.cu -rdc=true -arch=sm_86 -o relocatable.o
             nvcc ampere.o -arch=sm_90 -o ampere; nvcc ampere.o newer.o -o both; nvcc -arch=sm_86 relocatable.o -o linked
             nvcc -shared ampere.o -arch=sm_80 -o libk.so; ar rc libk.a ampere.o newer.o
             echo 'int main() {}' | gcc -xc - -xnone -Wl,--no-as-needed,-rpath,'$ORIGIN' -L. -lk -o host",
        )
        .success();
    for file in
        ["ampere.o", "newer.o", "relocatable.o", "ampere", "both", "linked", "libk.so", "libk.a"]
    {
        assert_agrees_with_cuobjdump(&sandbox, file);
    }
    assert_eq!(gpu_code(&inspect(&sandbox, "host")), gpu_code(&inspect(&sandbox, "libk.so")));
    let nvidia = |file| fits(&sandbox, file, "delta").split_once("sm_").unwrap().1.to_owned();
    // The link step's empty code for sm_90 is listed, and runs nothing.
    assert_eq!(nvidia("ampere"), "80 native, sm_86 native, sm_90 no");
    assert_eq!(nvidia("host"), "80 native, sm_86 native, sm_90 no");
    assert_eq!(nvidia("both"), "80 partly, sm_86 partly, sm_90 partly");
    assert_eq!(nvidia("linked"), "80 no, sm_86 native, sm_90 ptx");
    assert_eq!(fits(&sandbox, "host", "lumi"), "gfx90a no");
}

#[test]
fn a_published_kokkos_module_agrees_with_cuobjdump() {
    let Some(sandbox) = with_cuda() else { return };
    let wheel = tools_dir().join("cuda-wheel");
    if !require(&wheel) {
        return;
    }
    let files = walkdir::WalkDir::new(wheel).into_iter().map(|entry| entry.unwrap().into_path());
    let module = files.into_iter().find(|path| path.extension() == Some("so".as_ref())).unwrap();
    let module = module.to_str().unwrap();
    assert_agrees_with_cuobjdump(&sandbox, module);
    assert_eq!(gpu_code(&inspect(&sandbox, module)).len(), 6);
    assert_agrees_with_ldd(&sandbox, module);
}

#[test]
fn hip_targets_agree_with_roc_obj_ls() {
    if !require("hipcc") || !require("roc-obj-ls") {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.write("k.hip", format!("#include <hip/hip_runtime.h>\n{KERNEL}"));
    sandbox
        .bash(
            "hipcc -c k.hip --offload-arch=gfx908 --offload-arch=gfx90a:xnack- -o k.o
             hipcc -c k.hip --offload-arch=gfx908 -Dmain=other -Dfill=more -o other.o
             g++ k.o -lamdhip64 -o one; g++ k.o other.o -lamdhip64 -o two",
        )
        .success();
    let target = Regex::new(r"--(gfx\S+)").unwrap();
    for file in ["one", "two"] {
        let listed = sandbox.run("roc-obj-ls", [file]).success().stdout;
        let expected = target.captures_iter(&listed).map(|found| format!("native {}", &found[1]));
        assert_eq!(gpu_code(&inspect(&sandbox, file)), expected.collect());
    }
    assert_eq!(fits(&sandbox, "one", "lumi"), "gfx90a native");
    assert_eq!(fits(&sandbox, "two", "lumi"), "gfx90a partly");
    let shown = sandbox.sortie(["inspect", "k.o", "--site", "delta"]).success().stdout;
    sandbox
        .snapshot_settings()
        .bind(|| insta::assert_snapshot!(shown.replace(std::env::consts::ARCH, "[machine]")));
}

#[test]
fn compressed_bundles_and_offload_binaries_are_read() {
    let bundler = tools_dir().join("clang-19/usr/lib/llvm-19/bin/clang-offload-bundler");
    if !require(&bundler) || !require("clang-offload-packager-15") {
        return;
    }
    let mut sandbox = Sandbox::new();
    let multiarch = format!("clang-19/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    sandbox.env("LD_LIBRARY_PATH", tools_dir().join(multiarch)).env("BUNDLER", bundler);
    sandbox
        .bash(
            "seq 100000 >large; echo code >small.o; echo 'int main() {}' | gcc -xc - -o plain
             bundle() { $BUNDLER -type=o -compress -targets=host-x86_64-unknown-linux,hipv4-amdgcn-amd-amdhsa--$1 \
                 -input=/dev/null -input=$2 -output=-; }
             { bundle gfx90a:xnack+ large; head -c 5000 /dev/zero; bundle gfx942 small.o; } >bundles
             clang-offload-packager-15 --image=file=small.o,triple=nvptx64,arch=sm_80,kind=openmp -o image
             objcopy --add-section .hip_fatbin=bundles plain packed
             objcopy --add-section .llvm.offloading=image plain openmp",
        )
        .success();
    assert!(std::fs::read(sandbox.path().join("bundles")).unwrap().starts_with(b"CCOB"));
    assert_eq!(
        gpu_code(&inspect(&sandbox, "packed")),
        ["native gfx90a:xnack+", "native gfx942"].map(String::from).into()
    );
    assert_eq!(gpu_code(&inspect(&sandbox, "openmp")), ["native sm_80".to_owned()].into());
}

#[test]
fn other_files_are_refused_by_name() {
    let sandbox = Sandbox::new();
    let program = std::fs::read(Path::new("/bin/bash")).unwrap();
    sandbox.bash("mkfifo pipe; mkdir folder").success();
    let files: [(&str, &[u8]); 6] = [
        ("empty", b""),
        ("script", b"#!/bin/bash\n"),
        ("wheel", b"PK\x03\x04"),
        ("text", b"plate"),
        ("header", &program[..30]),
        ("half", &program[..program.len() / 2]),
    ];
    for (name, contents) in files {
        sandbox.write(name, contents);
    }
    for (file, reason) in [
        ("empty", "it is empty"),
        ("script", "sortie check"),
        ("wheel", "unpack it"),
        ("text", "not an ELF file"),
        ("header", "truncated or corrupt"),
        ("half", "truncated or corrupt"),
        ("pipe", "not a regular file"),
        ("folder", "it is a folder"),
        ("absent", "No such file"),
    ] {
        sandbox
            .sortie(["inspect", file])
            .status(2)
            .says(&format!("cannot inspect {file}"))
            .says(reason);
    }
}

#[test]
fn a_program_for_another_gpu_is_an_error_before_the_queue() {
    let nvcc = tools_dir().join("cuda/bin/nvcc");
    if !require(&nvcc) {
        return;
    }
    let mut sandbox = Sandbox::new();
    sandbox.write("k.cu", KERNEL);
    sandbox.write(
        "recent.toml",
        "[node.gpu]\ngpu = 'a100'\ngpus = 4\ncores = 64\n[partition.gpu]\nnodes = ['gpu']",
    );
    sandbox
        .env("NVCC", nvcc)
        .bash("$NVCC -arch=sm_90 k.cu -o hopper; $NVCC -arch=sm_80 k.cu -o ampere")
        .success();
    let check = |program: &str| {
        let request = "#SBATCH --partition=gpu --gpus-per-node=1 --time=5";
        sandbox.script("job.sh", &format!("{request}\nsrun ./{program}\n"));
        sandbox.sortie(["check", "job.sh", "--site", "recent.toml"])
    };
    check("hopper").status(1).says("wrong-gpu-arch");
    check("ampere").success();
}
