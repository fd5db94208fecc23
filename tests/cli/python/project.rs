//! A Python job works in its own copy of the project. The sandbox fails a test whose project is changed.

use std::os::unix::fs::MetadataExt;

use super::{Ended, passed, sortie};
use crate::support::{Cluster, Sandbox};

const COMMIT: &str =
    "git init -q && git add -A && git -c user.name=n -c user.email=n@example.org commit -qm one";

/// A project with a package, a module beside its script, and a file that the script rewrites.
fn project(sandbox: &Sandbox) {
    sandbox.write("helper.py", "WORD = 'first'\n");
    sandbox.write("configs/a.txt", "rate");
    sandbox.write("result.txt", "old");
    sandbox.write("pkg/__init__.py", "");
    let train = "import os, pathlib, helper\n\
                 print('read', helper.WORD, open('configs/a.txt').read())\n\
                 os.makedirs('checkpoints', exist_ok=True)\n\
                 open('checkpoints/last.pt', 'w').write('new')\n\
                 open('result.txt', 'w').write('new')\n\
                 (pathlib.Path(helper.__file__).parent / 'beside.txt').write_text('new')\n";
    sandbox.write("train.py", train);
    sandbox.write("pkg/train.py", train);
    sandbox.script("start.py", &format!("#!/usr/bin/env python3\n{train}"));
    sandbox.script("start.sh", "set -e\npython3 -u \\\n  train.py\n");
}

#[test]
fn every_form_of_command_finds_its_files_and_writes_in_the_run() {
    let sandbox = Sandbox::new();
    project(&sandbox);
    sandbox.write("sortie.toml", "[job.listed]\ncommand = 'python3 train.py'\n");
    let by_path = format!("-- python3 {}/train.py", sandbox.path().display());
    let forms = [
        "-- python3 train.py",
        "-- python3 -um pkg.train",
        "-- python3 -c 'import train'",
        "-- ./start.py",
        "-- bash start.sh",
        "listed",
        &by_path,
    ];
    for form in forms {
        let run = passed(&sandbox, form);
        assert_eq!(run.lines("read"), ["first rate"], "{form}");
        assert!(!run.talk.contains("warning"), "{}", run.talk);
        for written in ["checkpoints/last.pt", "result.txt", "beside.txt"] {
            assert_eq!(run.read(written), "new", "{form}");
        }
        for copied in ["helper.py", "configs", "pkg", "__pycache__"] {
            assert!(!run.dir.join(copied).exists(), "{form} left {copied}");
        }
    }
}

#[test]
fn a_queued_job_and_its_next_attempt_get_the_submitted_code() {
    let sandbox = Sandbox::on(Cluster::shared());
    project(&sandbox);
    let once = "import sys\nif not os.path.exists('tried'):\n    open('tried', 'w')\n    \
                open('helper.py', 'w').write('WORD = 0')\n    sys.exit(3)\n";
    sandbox.write("train.py", sandbox.read("train.py") + once);
    let queued = sortie(&sandbox, "run --detach --sbatch=--hold -- python3 train.py").success();
    sandbox.write("helper.py", "WORD = 'later'\n");
    sandbox.write("configs/a.txt", "later");
    let id = queued.json()["runs"][0]["scheduler_id"].as_str().unwrap().to_owned();
    sandbox.run("scontrol", ["release", &id]).success();
    sandbox.sortie(["logs", "-f", "last"]);
    let resumed = sandbox.spawn(["--json", "resume", "last"]);
    crate::support::wait_until("it has been submitted again", || {
        let release = "squeue -h -t pending -o '%i %Z' | awk -v own=\"$SORTIE_HOME\" 'index($2, own) { print $1 }' | xargs -r scontrol release";
        sandbox.bash(release);
        !resumed.stdout().is_empty()
    });
    let run = Ended::of(resumed.wait().success());
    assert_eq!(run.lines("read"), ["first rate", "first rate"]);
    assert_eq!(run.read("job.earlier/helper.py"), "WORD = 0");
}

#[test]
fn large_files_that_git_ignores_are_read_and_never_overwritten() {
    let sandbox = Sandbox::new();
    let large = vec![b'x'; 5 << 20];
    sandbox.write(".gitignore", "*.pt\n/data\n/wandb\n");
    for name in ["model.pt", "data/set.bin", "checkpoints/last.pt", "checkpoints/start.pt"] {
        sandbox.write(name, &large);
    }
    sandbox.write("wandb/old.log", "old");
    let script = "import os\n\
                  def load(name): return len(open(name).read())\n\
                  print('sizes', load('data/set.bin'), load('model.pt'))\n\
                  print('weights', load('checkpoints/start.pt'))\n\
                  print('old', os.path.exists('checkpoints/last.pt'), os.listdir('wandb'))\n\
                  for name in 'model.pt', 'data/cache', 'checkpoints/last.pt': open(name, 'w').write('new')\n";
    sandbox.write("train.py", script);
    sandbox.as_user(|| sandbox.bash(COMMIT).success());
    let run = passed(&sandbox, "-- python3 train.py");
    assert_eq!(run.lines("sizes"), ["5242880 5242880"]);
    assert_eq!(run.lines("weights"), ["5242880"]);
    assert_eq!(run.lines("old"), ["False []"]);
    assert!(run.talk.contains("without the project's `checkpoints`"), "{}", run.talk);
    assert_eq!([run.read("model.pt"), run.read("data/cache")], ["new", "new"]);
    assert!(!run.dir.join("data/set.bin").exists());

    // The job that runs first changes a file which the next one names.
    let change = format!("truncate -s 6M {}/model.pt", sandbox.path().display());
    let recipe = format!(
        "[job.a]\ncommand = ['bash', '-c', '{change}']\n[job.b]\ncommand = 'python3 train.py'\ndepends_on = 'a'\n"
    );
    sandbox.write("sortie.toml", recipe);
    sandbox
        .may_change("model.pt")
        .sortie(["run", "b"])
        .status(1)
        .says("model.pt has changed since");
}

#[test]
fn a_dataset_too_large_to_copy_is_refused_until_it_is_data() {
    let sandbox = Sandbox::new();
    sandbox.write("train.py", "import os\nprint('size', os.path.getsize('images/all.bin'))\n");
    let outside = sandbox.path().with_file_name("scratch");
    std::fs::create_dir(&outside).unwrap();
    std::fs::File::create(outside.join("all.bin")).unwrap().set_len(11 << 30).unwrap();
    sandbox
        .as_user(|| std::os::unix::fs::symlink(&outside, sandbox.path().join("images")))
        .unwrap();
    for dry_run in [&["--dry-run"][..], &[]] {
        let words = [&["run"], dry_run, &["--", "python3", "train.py"]].concat();
        sandbox.sortie(words).status(1).says("large-copy").says(r#"data = ["images"]"#);
    }
    sandbox.write("sortie.toml", "[defaults]\ndata = ['images']\n");
    assert_eq!(passed(&sandbox, "-- python3 train.py").lines("size"), ["11811160064"]);
}

#[test]
fn a_subfolder_reaches_the_rest_of_its_repository_and_git() {
    let sandbox = Sandbox::new();
    project(&sandbox);
    let script = "import subprocess, sys\nsys.path.append('..')\nimport helper\n\
                  print('read', helper.WORD, open('../configs/a.txt').read(), open(sys.argv[1]).read())\n\
                  print('git', subprocess.getoutput('git describe --always --dirty'))\n\
                  open('out.txt', 'w').write('new')\n";
    sandbox.write("tools/plot.py", script);
    sandbox.write("tools/alone.py", "open('out.txt', 'w').write('new')\n");
    sandbox.as_user(|| sandbox.bash(COMMIT).success());
    let commit = sandbox.bash("git rev-parse --short HEAD").success().stdout;
    let in_tools =
        |words: &str| Ended::of(sortie(&sandbox, &format!("-C tools run -- {words}")).success());
    let run = in_tools("python3 plot.py ../result.txt");
    assert_eq!(
        (run.lines("read"), run.lines("git")),
        (vec!["first rate old"], vec![commit.trim()])
    );
    assert_eq!(run.read("tools/out.txt"), "new");
    assert!(!run.dir.join(".git").exists());
    assert_eq!(in_tools("python3 alone.py").read("out.txt"), "new");
}

#[test]
fn a_script_in_the_home_folder_brings_only_its_modules() {
    let mut sandbox = Sandbox::new();
    let home = sandbox.path().to_owned();
    sandbox.env("HOME", home);
    sandbox.write("helper.py", "WORD = 'first'\n");
    sandbox.write("private.txt", "");
    sandbox.write(
        "a.py",
        "import helper, os\nprint('read', helper.WORD, os.path.exists('private.txt'))\n",
    );
    assert_eq!(passed(&sandbox, "-- python3 a.py").lines("read"), ["first False"]);
}

#[test]
fn output_is_not_held_back_and_an_old_result_does_not_count() {
    let sandbox = Sandbox::new();
    sandbox.write("answer.txt", "loss 1\n");
    sandbox.write("a.py", "import os\nprint('last words')\nos._exit(0)\n");
    let metric = "metric.loss = { file = 'answer.txt', pattern = 'loss (\\d)', expect = 1 }";
    sandbox.write("sortie.toml", format!("[job.a]\ncommand = 'python3 a.py'\n{metric}\n"));
    assert_eq!(Ended::of(sortie(&sandbox, "run a").status(1)).lines("last"), ["words"]);
}

#[test]
fn no_training_goes_on_from_what_was_left_in_the_project() {
    let sandbox = Sandbox::new();
    sandbox.write("test/reference.ckpt", "tracked");
    sandbox.as_user(|| sandbox.bash(COMMIT).success());
    let old = [
        "output/checkpoint-10/state",
        "exp/a/checkpoints/last.pt",
        "snapshot.pt",
        "hpc_ckpt_1.ckpt",
        "model.pt",
        "mine/notes.txt",
    ];
    old.iter().chain(&["start.ckpt"]).for_each(|name| drop(sandbox.write(name, "old")));
    let script = "import glob, os, sys\nif False: import torch\n\
                  def unused(): torch.save(torch.load('start.ckpt'), None)\n\
                  def keep(): torch.save(model.fit(), 'model.pt')\nunused, keep\n\
                  print('found', *sorted(it for it in glob.glob('**', recursive=True) if os.path.isfile(it) and open(it).read() in ('old', 'tracked')))\n\
                  os.makedirs(sys.argv[2], exist_ok=True)\nopen(sys.argv[2] + '/new', 'w')\n";
    sandbox.write("train.py", script);
    for (place, inside) in [("mine/", "mine"), ("../shared", "shared")] {
        let run = passed(&sandbox, &format!("-- python3 train.py --output_dir {place}"));
        let notes = if inside == "mine" { "" } else { "mine/notes.txt " };
        assert_eq!(run.lines("found"), [format!("{notes}start.ckpt test/reference.ckpt")]);
        assert!(run.dir.join(inside).join("new").exists());
    }
}

#[test]
fn a_later_job_finds_the_earlier_job_s_file_and_not_the_project_s() {
    let sandbox = Sandbox::new();
    sandbox.write("models/best.txt", "old");
    sandbox.write("train.py", "open('models/best.txt', 'w').write('new')\n");
    sandbox.write("test.py", "print('model', open('models/best.txt').read())\n");
    let test = "command = 'python3 test.py'\ndepends_on = 'train'\ninputs = '{run.train}/models/best.txt'\n\
                metric.model = { pattern = 'model (.*)', expect = 'new' }";
    sandbox.write(
        "sortie.toml",
        format!("[job.train]\ncommand = 'python3 train.py'\n[job.test]\n{test}\n"),
    );
    sandbox.sortie(["run", "test"]).success();
}

#[test]
fn the_copy_keeps_times_and_privacy_and_its_removal_loses_nothing() {
    let sandbox = Sandbox::new();
    for name in ["1", "2", "3"] {
        sandbox.write(format!("secret/{name}"), name);
    }
    let prepare = "touch -d 2020-01-01 secret/[13]; touch -d 2021-01-01 secret/2; chmod 700 secret";
    sandbox.as_user(|| sandbox.bash(prepare).success());
    let script = "import glob, os, shutil\nprint('newest', max(glob.glob('secret/*'), key=os.path.getmtime))\n\
                  shutil.copy2('secret/3', 'secret/1')\nos.symlink('secret/2', 'best')\nopen('run.json', 'w').write('{}')\n";
    sandbox.write("a.py", script);
    let run = passed(&sandbox, "-- python3 a.py");
    assert_eq!(run.lines("newest"), ["secret/2"]);
    assert_eq!(
        [run.read("secret/1"), run.read("best"), run.read("job.earlier/run.json")],
        ["3", "2", "{}"]
    );
    assert_eq!(run.dir.join("secret").metadata().unwrap().mode() & 0o077, 0);
    sandbox.sortie(["status", "last"]).success().says("passed");
}

#[test]
fn a_script_cannot_lead_the_job_back_to_the_checkout_unnoticed() {
    let sandbox = Sandbox::new();
    project(&sandbox);
    for line in ["pip install -e .", "uv sync --frozen"] {
        sandbox.script("go.sh", &format!("{line}\npython3 train.py\n"));
        sandbox.sortie(["run", "--", "./go.sh"]).status(2).says("take that line out");
    }
    sandbox.script("go.sh", "PY=${PYTHON:-python3}\n$PY train.py\n");
    assert_eq!(passed(&sandbox, "-- ./go.sh").lines("read"), ["first rate"]);

    let root = sandbox.path().display();
    sandbox.write("show.py", "import helper\n");
    sandbox.script("go.sh", &format!("cd {root}\npython3 -B show.py\n"));
    let edit = format!("command = ['bash', '-c', 'echo >>{root}/helper.py']");
    sandbox.write(
        "sortie.toml",
        format!("[job.edit]\n{edit}\n[job.go]\ncommand = './go.sh'\ndepends_on = 'edit'\n"),
    );
    let outcome = sandbox.may_change("helper.py").sortie(["run", "go"]).status(1);
    outcome.says("leads the job to your checkout").says("helper.py has changed since");
}

#[test]
fn the_project_s_own_command_is_read_like_its_module() {
    let sandbox = Sandbox::new();
    sandbox.write("pyproject.toml", "[project]\nname = 'p'\nscripts.fit = 'pkg.cli:main'\n");
    sandbox.write(
        "src/pkg/cli.py",
        "import torch\ndef main():\n    torch.distributed.init_process_group()\n",
    );
    let line = "--site lumi run --dry-run --account project_465000001 -N 1 -- fit";
    let outcome = sortie(&sandbox, line).success().says("8 ranks").says("framework torch");
    assert!(outcome.json()["runs"][0]["script"].as_str().unwrap().contains("supervise project"));
}

#[test]
fn an_evaluation_finds_the_checkpoints_that_it_only_reads() {
    let sandbox = Sandbox::new();
    sandbox.write("checkpoints/1.pt", "old");
    sandbox.write("models/last.ckpt", "old");
    sandbox.write("which.yaml", "weights: models/last.ckpt\n");
    let script = "import glob\nweights = open('which.yaml').read().split()[1]\n\
                  print('found', *glob.glob('checkpoints/*'), open(weights).read())\nopen('score', 'w').write('1')\n";
    sandbox.write("test.py", script);
    assert_eq!(passed(&sandbox, "-- python3 test.py").lines("found"), ["checkpoints/1.pt old"]);
}
