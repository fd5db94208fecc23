//! Real Apptainer, with images that are put together from this machine's own files.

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

/// `copy FILE...` puts programs and their libraries into the folder `image`.
const COPY: &str = r#"set -e
mkdir -p image/{bin,etc,tmp,dev,proc,sys,root,var/tmp,.singularity.d/env} && touch image/etc/{passwd,group}
copy() { for file; do cp -L "$file" image/bin; ldd "$file" | grep -o '/[^ ]*' | xargs cp -Ln --parents -t image; done; }
copy /bin/sh
"#;

const MPICH: &str = "[defaults]\ntoolchain = 'own'\n[toolchain.own]\nmpi = { kind = 'mpich', cc = 'mpicc.mpich' }\n";

fn with_apptainer(mut sandbox: Sandbox, fill_image: &str) -> Option<Sandbox> {
    let apptainer = tools_dir().join("apptainer/bin/apptainer");
    if !require(&apptainer) {
        return None;
    }
    let folder = apptainer.parent()?.display();
    sandbox.stand_in("apptainer", &format!("PATH=$PATH:{folder} exec {folder}/apptainer \"$@\""));
    // Apptainer's mode for users without privileges, and what UCX needs between user namespaces.
    sandbox.env("APPTAINER_USERNS", "1").env("UCX_POSIX_USE_PROC_LINK", "n").env("UCX_TLS", "^cma");
    sandbox.write("sum.c", SUM);
    sandbox.bash(&format!("{COPY}{fill_image}")).success();
    Some(sandbox)
}

#[test]
fn the_hosts_mpi_takes_the_place_of_the_images() {
    let fill = "mpicc.mpich sum.c -o ../bin/sum; copy ../bin/sum
        echo 'int of_image;' | cc -shared -xc - -o image/lib/libmark.so
        patchelf --add-needed libmark.so image/lib/*/libmpich.so.12";
    let Some(sandbox) = with_apptainer(Sandbox::on(Cluster::shared()), fill) else { return };
    sandbox.recipe(&format!(
        "{MPICH}[job.sum]\ncommand = 'sum'\nnodes = 2\nranks = 4\nvary.container = ['none', 'image']\n\
         metric.sum = {{ pattern = 'sum = (\\d+)', same_across = ['container'] }}\n\
         [job.own]\ncommand = 'sum'\nranks = 2\ncontainer = 'image'\nhost_mpi = false"
    ));
    let runs = sandbox.runs("run sum own");
    let said = ["6, host's MPI, native", "6, host's MPI, contained", "1, image's MPI, contained"];
    assert_eq!(runs.len(), said.len());
    for (run, said) in runs.iter().zip(said) {
        assert_passed(run);
        assert!(output_of(run).contains(said), "{}", output_of(run));
    }
}

#[test]
fn an_image_that_cannot_work_is_stopped_before_the_queue() {
    let fill = "mpicc.openmpi sum.c -o open; mpicc.mpich sum.c -o sum; copy ./open ./sum";
    let Some(sandbox) = with_apptainer(Sandbox::new(), fill) else { return };
    sandbox.recipe(MPICH);
    let run = |rest: &str| sandbox.call(&format!("run --ranks 2 --container {rest}"));
    run("image -- open").status(1).says("mixed-mpi").says("the image has Open MPI");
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
}

#[test]
fn a_definition_is_built_once_and_its_digest_recorded() {
    let Some(sandbox) = with_apptainer(Sandbox::new(), "") else { return };
    sandbox.write(
        "shell.def",
        "Bootstrap: localimage\nFrom: image\n%environment\nexport WORD=inside\n",
    );
    sandbox.recipe(
        "[job.say]\ncontainer = 'shell.def'\nenv.ROCR_VISIBLE_DEVICES = '3'\nallow = 'no-visible-gpu'\n\
         inputs = 'say'\ncommand = 'sh say'",
    );
    sandbox.write("say", "echo $WORD $ROCR_VISIBLE_DEVICES >said");
    let fetch = || sandbox.call("fetch --json").success().json()["images"][0].clone();
    assert_eq!(fetch()["fetched"], true);
    let image = fetch();
    assert_eq!(image["fetched"], false);
    let run = sandbox.one("run");
    assert_passed(&run);
    assert_eq!(sandbox.read(file_of(&run, "said")), "inside 3\n");
    let digest = sandbox.run("sha256sum", [text(&image["path"])]).success().stdout;
    assert!(sandbox.read(file_of(&run, "run.json")).contains(&digest[..64]));
}
