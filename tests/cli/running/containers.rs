//! Real Apptainer and Singularity, with images that are put together from this machine's own files.

use super::*;
use crate::support::{Cluster, require, tools_dir};

/// Says which MPI library it got, by a mark that only the image's has.
const SUM: &str = r#"#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>
int main(int count, char **words) {
    int rank, sum;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (!rank) printf("sum = %d, %s MPI, %s\n", sum, dlsym(RTLD_DEFAULT, "of_image") ? "image's" : "host's",
                      access("/.singularity.d", F_OK) ? "native" : "contained");
    return MPI_Finalize();
}
"#;

/// `copy FILE...` puts programs and their libraries into the folder `image`, which has no shell
/// until it is given one. `pack` makes `image.sif` of it.
const TOOLS: &str = r#"set -e
mkdir -p image/{bin,etc,tmp,dev,proc,sys,root,var/tmp,.singularity.d/env} && touch image/etc/{passwd,group} image/.singularity.d/env/99-base.sh
copy() { for file; do cp -L "$file" image/bin; ldd "$file" | grep -o '/[^ ]*' | xargs cp -Ln --parents -t image; done; }
pack() { apptainer build --mksquashfs-args '-noD -noF' image.sif image; }
"#;

const MARKED_MPICH: &str = "mpicc.mpich sum.c -o ../bin/sum; copy ../bin/sum
    echo 'int of_image;' | cc -shared -xc - -o image/lib/libmark.so
    patchelf --add-needed libmark.so image/lib/*/libmpich.so.12";

const MPICH: &str = "[defaults]\ntoolchain = 'own'\n[toolchain.own]\nmpi = { kind = 'mpich', cc = 'mpicc.mpich' }\n";

fn with_runtime(name: &str, mut sandbox: Sandbox, fill_image: &str) -> Option<Sandbox> {
    let folder = tools_dir().join(name).join("bin");
    if !require(folder.join(name)) {
        return None;
    }
    let folder = folder.display();
    sandbox.stand_in(name, &format!("PATH=$PATH:{folder} exec {folder}/{name} \"$@\""));
    // The mode for users without privileges, and what UCX needs between user namespaces.
    sandbox.env(&format!("{}_USERNS", name.to_uppercase()), "1");
    sandbox.env("UCX_POSIX_USE_PROC_LINK", "n").env("UCX_TLS", "^cma");
    // Where this user may not mount with FUSE, the runtime unpacks a SIF file instead.
    if rustix::fs::access("/dev/fuse", rustix::fs::Access::WRITE_OK).is_err() {
        sandbox.env(&format!("{}_UNSQUASH", name.to_uppercase()), "1");
    }
    sandbox.write("sum.c", SUM);
    sandbox.bash(&format!("{TOOLS}{fill_image}")).success();
    Some(sandbox)
}

fn with_apptainer(sandbox: Sandbox, fill_image: &str) -> Option<Sandbox> {
    with_runtime("apptainer", sandbox, fill_image)
}

#[track_caller]
fn assert_said(runs: &[Value], said: &[&str]) {
    assert_eq!(runs.len(), said.len());
    for (run, said) in runs.iter().zip(said) {
        assert_passed(run);
        assert!(output_of(run).contains(said), "{}", output_of(run));
    }
}

#[test]
fn the_hosts_mpi_takes_the_place_of_the_images() {
    let fill = format!("{MARKED_MPICH}; pack");
    let Some(sandbox) = with_apptainer(Sandbox::on(Cluster::shared()), &fill) else { return };
    sandbox.recipe(&format!(
        "{MPICH}[job.sum]\ncommand = 'sum'\nnodes = 2\nranks = 4\n\
         vary.container = ['none', 'image', 'image.sif']\n\
         env = {{ APPTAINER_CLEANENV = 1, UCX_POSIX_USE_PROC_LINK = 'n', UCX_TLS = '^cma' }}\n\
         metric.sum = {{ pattern = 'sum = (\\d+)', same_across = ['container'] }}\n\
         [job.own]\ncommand = 'sum'\nranks = 2\ncontainer = 'image.sif'\nhost_mpi = false"
    ));
    let grafted = "6, host's MPI, contained";
    let said = ["6, host's MPI, native", grafted, grafted, "1, image's MPI, contained"];
    assert_said(&sandbox.runs("run sum own"), &said);
}

#[test]
fn ranks_in_their_own_namespaces_are_sampled() {
    let sandbox = Sandbox::on(Cluster::shared());
    sandbox.write(
        "load.c",
        "#include <stdlib.h>\n#include <string.h>\n#include <time.h>\n#include <unistd.h>\n\
         int main(void) { memset(malloc(200 << 20), 1, 200 << 20); while (clock() < CLOCKS_PER_SEC); return sleep(2); }\n",
    );
    let Some(sandbox) = with_apptainer(sandbox, "cc load.c -o ../bin/load; copy ../bin/load")
    else {
        return;
    };
    sandbox.recipe("[job.load]\ncommand = 'load'\nnodes = 2\nranks = 2\ncontainer = 'image'\nenv = { APPTAINER_PID = 1, APPTAINER_UTS = 1 }\n");
    let run = sandbox.one("run load");
    assert_passed(&run);
    let [seconds, bytes] =
        ["cpu_seconds", "peak_memory"].map(|key| run["usage"][key].as_f64().unwrap());
    assert!((2.0..3.0).contains(&seconds) && (2.0e8..2.6e8).contains(&bytes), "{:#}", run["usage"]);
}

#[test]
fn singularity_does_the_same() {
    let Some(sandbox) = with_runtime("singularity", Sandbox::new(), MARKED_MPICH) else { return };
    sandbox.recipe(MPICH);
    assert_said(&sandbox.runs("run --ranks 2 --container image -- sum"), &["1, host's MPI, cont"]);
    // Without this file the runtime drops the variables that have its prefix.
    sandbox.bash("rm image/.singularity.d/env/99-base.sh").success();
    assert_said(&sandbox.runs("run --ranks 2 --container image -- sum"), &["1, host's MPI, cont"]);
}

#[test]
fn an_image_that_cannot_work_is_stopped_before_the_queue() {
    let fill =
        "mpicc.openmpi sum.c -o open; mpicc.mpich sum.c -o sum; copy ./open; pack; copy ./sum
        patchelf --set-interpreter /lib/ld-musl-x86_64.so.1 --output image/bin/alpine sum
        cd image/lib/*/; mv libmpi.so.40 libmpi.so.40.99.0; ln -s libmpi.so.40{.99.0,}";
    let Some(sandbox) = with_apptainer(Sandbox::new(), fill) else { return };
    let run = |rest: &str| sandbox.call(&format!("run --ranks 2 --container {rest}"));
    sandbox.recipe(&MPICH.replace("mpich", "openmpi"));
    run("image --strict -- open").status(1).says("libmpi.so.40.99.0) is of another series");
    sandbox.recipe(MPICH);
    run("image.sif -- open").status(1).says("mixed-mpi").says("the image has Open MPI");
    run("image -- alpine").status(1).says("the host's MPI needs glibc");
    run("image -- absent").status(2).says("the image has no program `absent`");
    run("absent.sif -- sum").status(2).says("there is no image");
    run("sum.c -- sum").status(2).says("cannot start");
    sandbox
        .bash("APPTAINER_BIND=$PWD/nowhere sortie run --container image -- sum")
        .status(2)
        .says("nowhere");

    // A host whose MPI was built on a newer C library than the image has.
    let newer = "set -e; mkdir new; echo 'GLIBC_2.99 { global: later; };' >versions
        echo 'void later(void) {}' | cc -shared -xc - -Wl,-soname,libm.so.6,--version-script=versions -o m.so
        echo 'void later(void); void f(void) { later(); }' | cc -shared -fPIC -xc - -xnone m.so -o new/libmpich.so.12";
    sandbox.bash(newer).success();
    let libs = format!("libs = ['-L{}/new', '-lmpich'], cc", sandbox.path().display());
    sandbox.recipe(&MPICH.replace("cc =", &format!("{libs} =")));
    run("image -- sum").status(1).says("missing-library").says("needs GLIBC_2.99");
    assert!(sandbox.call("status --json").json()["runs"].as_array().is_none_or(Vec::is_empty));
}

#[test]
fn gpu_code_and_toolkits_must_suit_the_node() {
    let cuda = tools_dir().join("cuda");
    if !require("hipcc") || !require(cuda.join("bin/nvcc")) {
        return;
    }
    let fill = format!(
        r#"echo '__global__ void fill(int *p) {{ *p = 1; }} int main(int n, char **) {{ if (n > 1) fill<<<1, 1>>>(0); }}' >k.cu
        {cuda}/bin/nvcc -arch=sm_80 k.cu -o ampere
        hipcc -c -xhip -include hip/hip_runtime.h k.cu --offload-arch=gfx908; g++ k.o -lamdhip64 -o mi100
        copy ./ampere /bin/sh; cp mi100 image/bin; cp -P {cuda}/targets/*/lib/libcudart.so.* /usr/lib/*/libamdhip64.so.* image/lib
        cp /bin/sh image/bin/python3; mkdir -p image/lib/python3.12/site-packages driver
        cp ampere image/lib/python3.12/site-packages/solver.so
        cc -shared -xc /dev/null -o driver/libcuda.so.470.57.02; ln -s libcuda.so.470.57.02 driver/libcuda.so.1"#,
        cuda = cuda.display()
    );
    let Some(sandbox) = with_apptainer(Sandbox::on(Cluster::shared()), &fill) else { return };
    sandbox.write("limited.toml", "[container]\noldest_toolkit = '6.1'\nnewest_toolkit = '7.0'");
    let on = |gpu: &str| format!("sortie run --container image --gpus-per-node 1 --time 5m {gpu}");
    let [amd, a100, turing] =
        ["--partition small-g", "--partition ckpt --gpu a100", "--partition gpu-2080ti"].map(on);
    (sandbox.bash(&format!("{amd} --site limited.toml -- mi100")).status(1))
        .says("/bin/mi100 in the image has code for gfx908")
        .says("is older than 6.1");
    sandbox.bash(&format!("{turing} -- ampere")).status(1).says("wrong-gpu-arch");
    (sandbox.bash(&format!("LD_LIBRARY_PATH=$PWD/driver {turing} --strict -- python3")).status(1))
        .says("solver.so in the image has code for sm_80")
        .says("is newer than 11");
    let run =
        &sandbox.bash(&format!("{a100} --strict --json -- ampere")).success().json()["runs"][0];
    assert!(sandbox.read(file_of(run, "job.sh")).contains("apptainer exec --nv "));
}

/// A program that says whose HSA runtime it gets. That of `image` has a mark, and `bare` has none.
const MARKED_ROCM: &str = r#"cat >own.c <<'END'
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>
int main(void) {
    printf("%s ROCm, %s /dev\n", dlsym(RTLD_DEFAULT, "of_image") ? "image's" : "host's",
           access("/dev/full", F_OK) ? "minimal" : "whole");
}
END
    cc own.c -Wl,--no-as-needed -l:libhsa-runtime64.so.1 -o which-rocm; copy ./which-rocm
    echo 'export LD_LIBRARY_PATH=/.singularity.d/libs' >image/.singularity.d/env/99-base.sh
    cp -a image bare; rm bare/lib/*/libhsa-runtime64.so.1
    echo 'int of_image;' | cc -shared -xc - -o $(echo image/lib/*/libhsa-runtime64.so.1)"#;

const ON_AMD: &str = "run --partition small-g --gpus-per-node 1 --time 5m --container";

#[test]
fn an_image_keeps_its_own_rocm_whatever_the_runtime_would_bind() {
    for (name, harms) in [("singularity", true), ("apptainer", false)] {
        let on_cluster = || with_runtime(name, Sandbox::on(Cluster::shared()), MARKED_ROCM);
        let Some(sandbox) = require("hipcc").then(on_cluster).flatten() else { return };
        sandbox.write("own.toml", format!("[container]\nruntime = '{name}'"));
        let by_hand = sandbox.bash(&format!("{name} exec --rocm image which-rocm")).success();
        assert_eq!(by_hand.stdout.contains("host's ROCm"), harms, "{}", by_hand.stdout);
        let call = format!("{ON_AMD} image --site own.toml -- which-rocm");
        let run = sandbox.one(&call);
        assert_said(std::slice::from_ref(&run), &["image's ROCm, whole /dev"]);
        let script = sandbox.read(file_of(&run, "job.sh"));
        assert_eq!(script.contains(" --rocm "), !harms);
        assert!(!script.contains("/dev/kfd"));
        if !harms {
            continue;
        }
        let bare = sandbox.runs(&call.replace("image", "bare"));
        assert_said(&bare, &["host's ROCm"]);

        // A centre may turn the option on for all, and give containers few devices.
        let (real, own) = (tools_dir().join("singularity/bin"), sandbox.path().join("own.conf"));
        let (real, own) = (real.display(), own.display());
        let configure = r#"file=$(singularity buildcfg | sed -n 's/.*_CONF_FILE=//p')
            sed -e '/^always use rocm/s/no/yes/' -e '/^mount dev =/s/yes/minimal/' "$file" >own.conf"#;
        sandbox.bash(configure).success();
        let configured = format!(
            "PATH={real}:$PATH; [[ $1 == buildcfg ]] || exec singularity --config {own} \"$@\"
             singularity buildcfg | sed 's|_CONF_FILE=.*|_CONF_FILE={own}|'"
        );
        sandbox.stand_in(name, &configured);
        let run = sandbox.one(&call);
        assert_said(std::slice::from_ref(&run), &["image's ROCm, minimal /dev"]);
        assert!(sandbox.read(file_of(&run, "job.sh")).contains("--bind /dev/kfd --bind /dev/dri"));
    }
}

#[test]
fn a_definition_is_built_anew_when_its_files_change() {
    let Some(sandbox) = with_apptainer(Sandbox::new(), "copy /bin/sh") else { return };
    let definition = "Bootstrap: localimage\nFrom: image\n%files\nsay /say\n%environment\n\
                      export WORD=inside OWN=image ROCR_VISIBLE_DEVICES=0\necho hello\n";
    sandbox.write("shell.def", definition);
    sandbox.recipe(
        "[job.say]\ncontainer = 'shell.def'\nallow = 'no-visible-gpu'\ncommand = 'sh /say'\n\
         env = { ROCR_VISIBLE_DEVICES = '3', OWN = 'job', TEXT = '`x` \"y\"' }",
    );
    sandbox.write("say", "echo stale >said");
    sandbox.call("run --dry-run").success().says("no image has been made");
    assert!(sandbox.is_untouched());
    let fetch = || sandbox.call("fetch --json").success().json()["images"][0].clone();
    assert_eq!([&fetch()["fetched"], &fetch()["fetched"]], [true, false]);
    sandbox.write("say", "echo $WORD $OWN $ROCR_VISIBLE_DEVICES $TEXT >said");
    let run = sandbox.one("run");
    assert_passed(&run);
    assert_eq!(sandbox.read(file_of(&run, "said")), "inside job 3 `x` \"y\"\n");
    let digest = sandbox.run("sha256sum", [text(&fetch()["path"])]).success().stdout;
    assert!(sandbox.read(file_of(&run, "run.json")).contains(&digest[..64]));
}

#[test]
fn an_address_is_pulled_whole_or_not_at_all_and_a_job_keeps_to_its_image() {
    let fill = r#"copy /bin/true; tar -C image -cf layer.tar bin lib lib64
        printf '{"architecture":"%s","os":"linux","rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
            $(dpkg --print-architecture) $(sha256sum <layer.tar | cut -c-64) >config.json
        echo '[{"Config":"config.json","Layers":["layer.tar"]}]' >manifest.json
        tar -cf app.tar manifest.json config.json layer.tar; head -c 100000 app.tar >cut.tar"#;
    let Some(sandbox) = with_apptainer(Sandbox::new(), fill) else { return };
    sandbox.call("run --container docker-archive:cut.tar -- true").status(2).says("could not make");
    assert_eq!(sandbox.bash("find $SORTIE_HOME -path '*/images/*'").stdout, "");
    sandbox.recipe(
        "[job.first]\ncommand = 'true'\nafter = 'find $SORTIE_HOME -name \"*.sif\" | xargs truncate -s +1'\n\
         container = 'docker-archive:app.tar'\n\
         [job.second]\ncommand = 'true'\ndepends_on = 'first'\ncontainer = 'docker-archive:app.tar'",
    );
    let runs = sandbox.runs("run second");
    assert_passed(&runs[0]);
    assert_state(&runs[1], "failed", "the image has changed");
}

#[test]
fn odd_and_linked_folders_are_bound() {
    let fill = r#"copy /bin/tail; mkdir ../'a,b:c "d' ../data; truncate -s 17M ../data/large; echo -e '\nfound' >>../data/large
        ln -s data ../scratch; ln -s ../scratch ../'a,b:c "d'/data"#;
    let Some(mut sandbox) = with_apptainer(Sandbox::new(), fill) else { return };
    let project = sandbox.path().with_file_name("a,b:c \"d");
    sandbox.write(
        project.join("sortie.toml"),
        "[job.cat]\ncontainer = '../project/image'\ninputs = 'data'\n\
         command = ['tail', '-qn1', 'data/large']",
    );
    // Without the host's /tmp, in which the sandbox lies.
    sandbox.env("APPTAINER_CONTAIN", "1");
    let outcome = sandbox.bash("cd ../a,* && sortie run --json").success();
    assert_eq!(
        sandbox.read(file_of(&outcome.json()["runs"][0], "job.out")).trim_end().lines().last(),
        Some("found")
    );
}

#[test]
fn a_profiler_runs_inside_the_image() {
    let fill =
        "echo '__attribute__((noinline)) void hot(void) { for (volatile int n = 1e8; n--;); }
        int main() { hot(); }' | cc -xc - -o spin; copy ./spin; rm spin; pack";
    let Some(sandbox) = with_apptainer(Sandbox::on(Cluster::shared()), fill) else { return };
    if !require("perf") {
        return;
    }
    sandbox.recipe("[job.j]\ncommand = 'spin'\nranks = 3\nprofiler_args = '-e cpu-clock'");
    let run = sandbox.one("run --container image.sif --profiler perf --profiler-ranks 0,2");
    assert_passed(&run);
    assert_eq!(run["profile"]["top"][0]["name"], "hot", "{run:#}");
    let has_data = |rank| file_of(&run, &format!("profile/rank{rank}.data")).exists();
    assert_eq!([0, 1, 2].map(has_data), [true, false, true]);

    sandbox.write("profilers/own.toml", "run = 'own'\nafter = 'own-report >profile/report'");
    let call = "run --container image --profiler own --ranks 1";
    sandbox.call(call).status(2).says("the image has no profiler `own`");
    sandbox.bash(&format!("{TOOLS}copy /bin/bash")).success();
    sandbox.script("image/bin/own", "echo measuring; exec \"$@\"");
    sandbox.script("image/bin/own-report", "echo of the image");
    let run = sandbox.one(call);
    assert_eq!(sandbox.read(file_of(&run, "profile/report")), "of the image\n");
    assert_said(&[run], &["measuring"]);
}
