use super::*;
use crate::running::assert_passed;
use crate::support::Cluster;

/// `torch ENV CUDA HIP` and `jax ENV` write the files by which the real wheels are told apart.
const FRAMEWORKS: &str = r#"
torch() {
    mkdir -p $(site $1)/torch/lib; echo 'raise SystemExit("it was imported")' >$(site $1)/torch/__init__.py
    printf "__version__ = '2.9.0'\ncuda: Optional[str] = %s\nhip: Optional[str] = %s\n" $2 $3 >$(site $1)/torch/version.py
}
jax() { mkdir -p $(site $1)/jaxlib; echo '_version = "0.8.0"' >$(site $1)/jaxlib/version.py; }
"#;

fn with_programs(sandbox: Sandbox, lines: &str) -> Sandbox {
    for (name, imports) in [
        ("torch", "torch"),
        ("lightning", "lightning"),
        ("flax", "flax"),
        ("both", "jax, torch"),
        ("cupy", "cupy, torch"),
        ("plain", "json"),
    ] {
        sandbox.write(format!("with_{name}.py"), format!("import {imports}\n"));
    }
    shell(&sandbox, &format!("{FRAMEWORKS}{lines}")).success();
    sandbox
}

#[test]
fn the_real_cpu_builds_are_refused_in_a_job_with_gpus() {
    let [torch, jax] = ["torch", "jax"].map(|name| tools_dir().join(name).join("bin"));
    if !require(&torch) || !require(&jax) {
        return;
    }
    let sandbox = Sandbox::on(Cluster::shared());
    let run = "sortie run --time 5m -p gpu-a40 --gpus-per-node 1";
    for (bin, module, title) in [(&torch, "lightning", "PyTorch 2."), (&jax, "flax", "JAX 0.")] {
        sandbox.write("train.py", format!("def unused():\n    import {module}\n"));
        let enter = format!("PATH={}:$PATH", bin.display());
        let refusal = shell(&sandbox, &format!("{enter} {run} -- python train.py"));
        refusal.status(1).says("cpu-only-framework").says(title).says("CUDA");
        shell(&sandbox, &format!("{enter} sortie run --dry-run -- python train.py")).success();
    }
    let allowed =
        format!("{run} --json --allow cpu-only-framework -- {}/python train.py", jax.display());
    assert_passed(&runs_of(&sandbox, &allowed)[0]);
}

#[test]
fn a_build_is_compared_with_the_job_s_gpus() {
    let nvcc = tools_dir().join("cuda/bin/nvcc");
    if !require(&nvcc) {
        return;
    }
    let prepare = format!(
        r#"echo '__global__ void step(int *p) {{ *p = 1; }}' >~/k.cu
        {} -c ~/k.cu -gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=compute_90 -o ~/k.o
        for name in cuda rocm cpu unread; do venv $name; jax $name; done
        torch cuda "'12.8'" None; cp ~/k.o $(site cuda)/torch/lib/libtorch_cuda.so
        torch unread "'12.8'" None; echo damaged >$(site unread)/torch/lib/libtorch_cuda.so
        torch rocm None "'6.4'"; torch cpu None None
        mkdir -p $(site cpu)/jax_plugins/xla_cuda12 $(site unread)/jax_plugins/other
        cp ~/k.o $(site cpu)/jax_plugins/xla_cuda12/xla_cuda_plugin.so"#,
        nvcc.display()
    );
    let sandbox = with_programs(Sandbox::on(Cluster::shared()), &prepare);
    for (environment, program, gpu, expected) in [
        ("cuda", "torch", "a40", ""),
        ("cuda", "torch", "h200", ""),
        (
            "cuda",
            "lightning",
            "2080ti",
            "error wrong-gpu-arch: sm_80, sm_90 PTX, and none that runs on",
        ),
        ("cuda", "torch", "2080ti,a40", "warning wrong-gpu-arch: (sm_75)"),
        ("rocm", "torch", "a40", "error wrong-gpu-arch: built for AMD GPUs"),
        ("unread", "torch", "2080ti", ""),
        ("unread", "flax", "a40", ""),
        ("cpu", "torch", "a40", "error cpu-only-framework: PyTorch 2.9.0 in"),
        ("cpu", "cupy", "a40", "warning cpu-only-framework"),
        ("cpu", "both", "a40", ""),
        ("cpu", "plain", "a40", ""),
        ("cpu", "flax", "2080ti", "warning wrong-gpu-arch: JAX 0.8.0 in"),
        ("cuda", "flax", "a40", "error cpu-only-framework: JAX 0.8.0 in"),
    ] {
        let gpus = Vec::from_iter(gpu.split(','));
        sandbox.recipe(&format!(
            "[job.a]\ncommand = 'python with_{program}.py'\npartition = 'ckpt-all'\ngpus_per_node = 1\ngpu = {gpus:?}"
        ));
        let found =
            problems(&sandbox, &format!(". ~/{environment}/bin/activate; sortie check --json"));
        assert_problem(&found, expected, &format!("{environment} {program} {gpu}"));
    }
}

#[test]
fn a_script_s_python_is_checked_where_it_is_known() {
    let prepare = r#"venv cpu; torch cpu None None; venv gpu; torch gpu "'12.8'" None
        "$UV" -q venv -p /usr/bin/python3 ~/of_uv; torch of_uv None None
        mkdir -p ~/cpu/conda-meta ~/.conda; echo ~/cpu >~/.conda/environments.txt
        printf '#!%s\n' ~/cpu/bin/python >~/cpu/bin/torchrun; chmod +x ~/cpu/bin/torchrun"#;
    let Some(sandbox) = with_uv(Sandbox::on(Cluster::shared())) else { return };
    let sandbox = with_programs(sandbox, prepare);
    let refused = "error cpu-only-framework";
    for (active, lines, expected) in [
        ("cpu", "python with_torch.py", refused),
        ("gpu", "python with_torch.py", ""),
        ("gpu", "source ~/cpu/bin/activate\nsrun python -u -m with_torch", refused),
        ("gpu", "source ~/of_uv/bin/activate\npython with_torch.py", refused),
        ("gpu", "~/cpu/bin/torchrun --standalone with_lightning.py", refused),
        (
            "gpu",
            "eval \"$(conda shell.bash hook)\"\nconda activate cpu\npython with_torch.py",
            refused,
        ),
        ("cpu", "source ~/gpu/bin/activate\npython with_torch.py", ""),
        ("gpu", "source ~/cpu/bin/activate\ndeactivate\npython with_torch.py", ""),
        (
            "cpu",
            "eval \"$(conda shell.bash hook)\"\nconda activate unknown\npython with_torch.py",
            "",
        ),
        ("cpu", "source /absent/setup.sh\npython with_torch.py", ""),
        ("cpu", "pip install -U torch\npython with_torch.py", ""),
        (
            "cpu",
            "python with_torch.py\n~/gpu/bin/python with_torch.py",
            "warning cpu-only-framework",
        ),
    ] {
        sandbox.write(
            "job.sh",
            format!("#!/bin/bash -e\n#SBATCH -p gpu-a40 --gres=gpu:1 --time=5\n{lines}\n"),
        );
        let found =
            problems(&sandbox, &format!(". ~/{active}/bin/activate; sortie check --json job.sh"));
        assert_problem(&found, expected, lines);
    }
}

#[test]
fn an_image_s_framework_is_checked_too() {
    let apptainer = tools_dir().join("apptainer/bin");
    if !require(apptainer.join("apptainer")) {
        return;
    }
    // The interpreter is never started, so any program can stand for it.
    let prepare = r#"mkdir -p ~/image/{bin,etc,tmp,dev,proc,sys,root,var/tmp,.singularity.d/env,lib/python3.12/site-packages}
        touch ~/image/etc/{passwd,group} ~/image/.singularity.d/env/99-base.sh
        cp /bin/true ~/image/bin/python3.12; ln -s python3.12 ~/image/bin/python
        ldd /bin/true | grep -o '/[^ ]*' | xargs cp -Ln --parents -t ~/image; torch image None None"#;
    let mut sandbox = with_programs(Sandbox::on(Cluster::shared()), prepare);
    sandbox.env("APPTAINER_USERNS", "1");
    let run = format!(
        "PATH=$PATH:{} sortie run --dry-run -p gpu-a40 --gpus-per-node 1",
        apptainer.display()
    );
    let with = |program| {
        shell(&sandbox, &format!("{run} --container ~/image -- python with_{program}.py"))
    };
    with("torch").status(1).says("PyTorch 2.9.0 in /lib/python3.12/site-packages");
    with("plain").success();
}
