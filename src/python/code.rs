//! Reads a program's own modules, from its entry on, and tells how its ranks work together.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use indexmap::IndexSet;
use regex::Regex;

use super::KNOWN;
use crate::diagnostic::OkOrLog;
use crate::host::{Patterns, files};
use crate::shape::Framework;

/// Of a larger program, only the modules nearest its entry are read.
const MOST_MODULES: usize = 2000;
/// A larger module is generated, and is not read.
const LARGEST_MODULE: u64 = 2 << 20;

/// What Python is told to run.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Entry {
    Script(PathBuf),
    Module(String),
    /// The text after `-c`.
    Inline(String),
}

/// How the processes of a program divide its work.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sharing {
    /// Each process would do all of it.
    Alone,
    /// One process on each node starts the others.
    Spawns,
    /// Each rank does its part.
    Ranks,
}

/// The modules of a program that lie in its author's folders.
#[derive(Debug, Default)]
pub struct Code {
    /// The files that were read, the entry first.
    pub files: IndexSet<PathBuf>,
    /// The top-level names of the other modules that these import.
    pub imports: BTreeSet<String>,
    /// Whether the entry was found and read.
    pub is_read: bool,
    lines: Vec<Line>,
}

/// A line without its comment.
#[derive(Debug)]
struct Line {
    text: String,
    /// The outermost function or class that holds it.
    within: Option<String>,
}

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is valid")
}

impl Code {
    /// `folders` are those in which Python looks for the program's own modules.
    pub fn read(entry: &Entry, folders: &[PathBuf]) -> Self {
        let (mut code, mut waiting) = (Self::default(), VecDeque::new());
        let mut folders = folders.to_vec();
        match entry {
            Entry::Script(path) => {
                let real = path.canonicalize().unwrap_or(path.clone());
                folders.splice(..0, real.parent().map(Path::to_owned));
                waiting.push_back(path.clone());
            }
            Entry::Module(name) => {
                waiting.extend(code.find(&format!("{name}.__main__"), &folders).into_iter().rev())
            }
            Entry::Inline(text) => waiting.extend(code.add(text, None, &folders)),
        }
        while let Some(file) = waiting.pop_front().filter(|_| code.files.len() < MOST_MODULES) {
            let is_new = !code.files.contains(&file) && file.is_file();
            if let Some(bytes) =
                is_new.then(|| files::read_bytes(&file, LARGEST_MODULE).ok_or_log()).flatten()
            {
                waiting.extend(code.add(&String::from_utf8_lossy(&bytes), file.parent(), &folders));
                code.files.insert(file);
            }
        }
        code.is_read = matches!(entry, Entry::Inline(_)) || !code.files.is_empty();
        code
    }

    /// Takes in the lines of a module that lies in `folder`, and returns the files that it imports.
    fn add(&mut self, text: &str, folder: Option<&Path>, folders: &[PathBuf]) -> Vec<PathBuf> {
        static DEFINITION: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"^(?:async\s+)?(?:def|class)\s+(\w+)"));
        let (text, mut within, mut is_decorated) = (without_comments(text), None, false);
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            if !line.starts_with([' ', '\t', ')']) {
                // A decorator may call the function, which nothing then names.
                let name = DEFINITION.captures(line).filter(|_| !is_decorated);
                (within, is_decorated) = (name.map(|it| it[1].to_owned()), line.starts_with('@'));
            }
            self.lines.push(Line { text: line.to_owned(), within: within.clone() });
        }
        let mut found = Vec::new();
        for name in imported_by(&text) {
            let inner = name.trim_start_matches('.');
            match name.len() - inner.len() {
                0 => found.extend(self.find(inner, folders)),
                dots => {
                    let package = folder.and_then(|it| it.ancestors().nth(dots - 1));
                    found.extend(package.into_iter().flat_map(|it| files_of(inner, it)));
                }
            }
        }
        found
    }

    /// The files that an import of `name` runs. A module that is none of the program's own is noted.
    fn find(&mut self, name: &str, folders: &[PathBuf]) -> Vec<PathBuf> {
        let top = name.split('.').next().unwrap_or(name);
        if self.imports.contains(top) {
            return Vec::new();
        }
        let found = folders.iter().map(|folder| files_of(name, folder)).find(|it| !it.is_empty());
        if found.is_none() && !folders.iter().any(|it| it.join(top).join("__init__.py").exists()) {
            self.imports.insert(top.to_owned());
        }
        found.unwrap_or_default()
    }

    /// Adds the code of another program that the same command runs.
    pub fn absorb(&mut self, other: Self) {
        self.is_read &= other.is_read;
        self.files.extend(other.files);
        self.imports.extend(other.imports);
        self.lines.extend(other.lines);
    }

    /// Whether a line has one of `signs`, outside any function that nothing names.
    pub fn shows(&self, signs: &Patterns) -> bool {
        let mut is_named: HashMap<&str, bool> = HashMap::new();
        self.lines.iter().filter(|line| signs.is_match(&line.text)).any(|line| {
            let Some(name) = line.within.as_deref() else { return true };
            *is_named.entry(name).or_insert_with(|| {
                let others = self.lines.iter().filter(|it| it.within.as_deref() != Some(name));
                others.filter(|it| it.text.contains(name)).any(|it| {
                    it.text.split(|c: char| !c.is_alphanumeric() && c != '_').any(|it| it == name)
                })
            })
        })
    }

    /// All the lines, without their comments.
    pub fn text(&self) -> String {
        self.lines.iter().flat_map(|line| [line.text.as_str(), "\n"]).collect()
    }

    pub fn lines_with(&self, signs: &Patterns) -> impl Iterator<Item = &str> {
        self.lines.iter().map(|line| line.text.as_str()).filter(|text| signs.is_match(text))
    }

    /// Whether the code names the file `name`, and does so only where it loads something.
    pub fn only_loads(&self, name: &str) -> bool {
        let mut lines = self.lines.iter().filter(|line| line.text.contains(name)).peekable();
        lines.peek().is_some() && lines.all(|line| KNOWN.signs.loads.is_match(&line.text))
    }

    /// Whether the code loads the file `name` without asking first if that exists.
    pub fn must_load(&self, name: &str) -> bool {
        let signs = &KNOWN.signs;
        let is_tested = |at: usize| {
            let above = at
                .checked_sub(1)
                .map(|at| &self.lines[at])
                .filter(|it| it.text.trim_end().ends_with(':'));
            above.into_iter().chain([&self.lines[at]]).any(|it| signs.tests.is_match(&it.text))
        };
        let naming = || (0..self.lines.len()).filter(|at| self.lines[*at].text.contains(name));
        naming().any(|at| signs.loads.is_match(&self.lines[at].text)) && !naming().any(is_tested)
    }

    fn uses_trainer(&self) -> bool {
        let signs = &KNOWN.signs;
        let is_own = |name: &str| {
            let forms = [format!("class {name}:"), format!("class {name}():")];
            self.lines.iter().any(|line| forms.iter().any(|it| line.text.starts_with(it)))
        };
        let mut called = self.lines.iter().filter_map(|line| signs.trains.captures(&line.text));
        let counts = Vec::from_iter(self.lines_with(&signs.counts_devices));
        let is_one = |it: &&str| signs.one_device.is_match(it) || !it.contains("devices");
        let is_alone = counts.iter().any(|it| signs.one_device.is_match(it))
            && counts.iter().all(|it| is_one(it) && !signs.several_nodes.is_match(it));
        !is_alone
            && self.imports.iter().any(|it| signs.trainers.has(it))
            && called.any(|it| !is_own(&it[1]))
    }

    /// The framework that the code uses, and how its processes divide the work.
    pub fn framework(&self) -> (Framework, Sharing) {
        let (packages, signs) = (&KNOWN.packages, &KNOWN.signs);
        let imports = |names: &crate::host::Names| self.imports.iter().any(|it| names.has(it));
        let is_only_for_data = self
            .imports
            .iter()
            .all(|it| !packages.torch.has(it) || packages.torch_for_data.has(it));
        let joins_torch = self.shows(&signs.joins_torch) || self.uses_trainer();
        let reads_task = self.shows(&signs.reads_task);
        let by_rank = |shares: bool| if shares { Sharing::Ranks } else { Sharing::Alone };
        if self.shows(&signs.joins_jax) && imports(&packages.jax) {
            (Framework::Jax, Sharing::Ranks)
        } else if joins_torch {
            let knows_its_gpu = reads_task || self.shows(&signs.reads_local_rank);
            let spawns = self.shows(&signs.spawns) && !knows_its_gpu;
            (Framework::Torch, if spawns { Sharing::Spawns } else { Sharing::Ranks })
        } else if imports(&packages.mpi) {
            (Framework::Mpi, Sharing::Ranks)
        } else if imports(&packages.jax) && is_only_for_data {
            (Framework::Jax, by_rank(reads_task))
        } else if self.shows(&signs.reads_rank) {
            // A library's log often asks for the rank, in a program that is not distributed.
            let picks_gpu = self.files.len() <= 1 || self.shows(&signs.reads_local_rank);
            (Framework::Torch, by_rank(picks_gpu || reads_task))
        } else if imports(&packages.torch) {
            (Framework::Torch, by_rank(reads_task))
        } else {
            (Framework::None, by_rank(reads_task))
        }
    }
}

/// The files in `folder` that an import of the dotted `name` runs, the outermost first.
fn files_of(name: &str, folder: &Path) -> Vec<PathBuf> {
    let (mut path, mut found) = (folder.to_owned(), Vec::new());
    for part in name.split('.').filter(|part| !part.is_empty()) {
        path.push(part);
        let (package, module) = (path.join("__init__.py"), path.with_extension("py"));
        found.extend([package, module].into_iter().find(|it| it.is_file()));
        if !path.is_dir() {
            break;
        }
    }
    found
}

/// The dotted names that `text` imports. `from a import b` gives `a.b`, since `b` may be a module.
fn imported_by(text: &str) -> Vec<String> {
    static IMPORT: LazyLock<Regex> = LazyLock::new(|| {
        pattern(concat!(
            r"(?m)(?:^|[;:])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]*(\([^)]*\)|[ \t][^;\n]+)",
            r#"|(?:import_module|__import__)\(\s*["']([\w.]+)["']"#
        ))
    });
    let mut names = Vec::new();
    for found in IMPORT.captures_iter(text) {
        let listed = found.get(2).or(found.get(3)).map_or("", |it| it.as_str());
        let items = listed.trim_matches(['(', ')']).split(',');
        let is_name = |it: &&str| it.chars().all(|c| c.is_alphanumeric() || "_.*".contains(c));
        let items = items.filter_map(|item| item.split_whitespace().next()).filter(is_name);
        names.extend(items.map(|item| match found.get(1).map(|it| it.as_str()) {
            Some(package) if package.ends_with('.') => format!("{package}{item}"),
            Some(package) => format!("{package}.{item}"),
            None => item.to_owned(),
        }));
    }
    names
}

/// Takes out comments and text in triple quotes, and joins continued lines.
fn without_comments(text: &str) -> String {
    static PIECES: LazyLock<Regex> = LazyLock::new(|| {
        pattern(concat!(
            r#"(?s)"""(?:\\.|[^\\])*?"""|'''(?:\\.|[^\\])*?'''|#[^\n]*|\\\r?\n|\r|\x{feff}"#,
            r#"|("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"#
        ))
    });
    PIECES.replace_all(text, "$1").into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judged(text: &str) -> String {
        let (framework, sharing) = Code::read(&Entry::Inline(text.into()), &[]).framework();
        format!("{framework} {sharing:?}")
    }

    #[test]
    fn the_framework_follows_from_the_code() {
        let ddp = "import torch.distributed as d\n";
        for (text, expected) in [
            ("import numpy as np, os", "none Alone"),
            ("\u{feff}import os; import torch\r\n", "torch Alone"),
            (&format!("{ddp}d.init_process_group('nccl')"), "torch Ranks"),
            (&format!("{ddp}# d.init_process_group()\n'''init_process_group()'''"), "torch Alone"),
            (&format!("{ddp}def unused():\n    d.init_process_group()\n"), "torch Alone"),
            (&format!("{ddp}def setup():\n    d.init_process_group()\nsetup()"), "torch Ranks"),
            (&format!("{ddp}@hydra.main()\ndef go():\n    d.init_process_group()"), "torch Ranks"),
            (
                &format!(
                    "{ddp}def f(r):\n  os.environ['LOCAL_RANK'] = r\n  d.init_process_group()\nmp.spawn(f)"
                ),
                "torch Spawns",
            ),
            ("import lightning as L\nL.Trainer().fit(m)", "torch Ranks"),
            ("import transformers\nclass Trainer:\n  pass\nTrainer()", "torch Alone"),
            ("import lightning as L\nL.Trainer(devices=1, num_nodes=1).fit(m)", "torch Alone"),
            ("import lightning as L\nL.Trainer(devices=1, num_nodes=2).fit(m)", "torch Ranks"),
            ("import pandas\nprint(table['RANK'].sum(), row.get('RANK'))", "none Alone"),
            ("import jax, torch", "jax Alone"),
            ("import jax\njax.distributed.initialize()", "jax Ranks"),
            ("from mpi4py import MPI\nimport torch", "mpi Ranks"),
            (&format!("{ddp}from mpi4py import MPI\nd.init_process_group()"), "torch Ranks"),
            ("import os\nshare = os.environ['SLURM_PROCID']", "none Ranks"),
            ("import os\nprint(os.getenv(\"RANK\"))", "torch Ranks"),
        ] {
            assert_eq!(judged(text), expected, "{text}");
        }
    }

    #[test]
    fn imports_are_followed_through_packages() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        };
        write("pkg/__init__.py", "");
        write("pkg/train.py", "from . import (\n  a,\n  b as c,\n)\nfrom .sub.deep import f");
        write("pkg/a.py", "import pkg.train, yaml");
        write("pkg/b.py", "try: import wandb\nexcept ImportError: pass");
        write("pkg/sub/deep.py", "from ..a import x\nfrom torch import nn");
        write("pkg/unused.py", "import jax");
        let code = Code::read(&Entry::Module("pkg.train".into()), &[folder.path().to_owned()]);
        assert_eq!(Vec::from_iter(&code.imports), ["torch", "wandb", "yaml"]);
        assert_eq!(code.files.len(), 5);
        assert!(!Code::read(&Entry::Module("pip".into()), &[]).is_read);
    }
}
