//! Checks that sortie, its builds and its jobs leave the user's own files as they were.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Folders of a user's in the store and among the runs, named as sortie might name its own.
const DECOYS: [&str; 6] = [
    "store/results-202612310210",
    "store/trees/results-202612310210",
    "store/sources/results-202612310210",
    "store/jobs/results-202612310210",
    "store/locks/results-202612310210",
    "runs/results-202612310210",
];
/// The files that commands write in a project without being told their names.
const OUTPUTS: [&str; 3] = ["sortie.toml", "sortie.lock", "report.html"];

/// Each file with its size, mode, inode and the time of its last write.
type Files = BTreeMap<PathBuf, (u64, u32, u64, i64, i64)>;

pub struct Guard {
    project: PathBuf,
    decoys: Vec<PathBuf>,
    expected: Files,
    /// What may change: the paths that a test has named, and the words given to sortie as its output.
    exempt: Vec<PathBuf>,
}

pub fn is_decoy(name: &str) -> bool {
    DECOYS[0].ends_with(&format!("/{name}"))
}

impl Guard {
    pub fn new(project: &Path, sortie_home: &Path) -> Self {
        let decoys = DECOYS.map(|name| sortie_home.join(name)).to_vec();
        for decoy in &decoys {
            std::fs::create_dir_all(decoy).unwrap();
            let data = std::fs::File::create(decoy.join("data")).unwrap();
            data.set_modified(std::time::UNIX_EPOCH).unwrap();
        }
        let exempt = OUTPUTS[1..].iter().map(|name| project.join(name)).collect();
        let mut guard =
            Self { project: project.to_owned(), decoys, expected: Files::new(), exempt };
        guard.accept();
        guard
    }

    fn files(&self) -> Files {
        let tops = self.decoys.iter().chain([&self.project]);
        let entries =
            tops.flat_map(walkdir::WalkDir::new).flatten().filter(|it| !it.file_type().is_dir());
        let describe = |entry: walkdir::DirEntry| {
            let it = entry.path().symlink_metadata().ok()?;
            Some((entry.into_path(), (it.len(), it.mode(), it.ino(), it.mtime(), it.mtime_nsec())))
        };
        entries.filter_map(describe).collect()
    }

    /// Takes the files as they are now for the user's own.
    pub fn accept(&mut self) {
        self.expected = self.files();
    }

    pub fn exempt(&mut self, path: &Path) {
        self.exempt.push(self.project.join(path));
    }

    /// Exempts what a call of sortie with `words` is told to write.
    pub fn expect_outputs(&mut self, words: &[String]) {
        let named =
            words.windows(2).filter(|pair| ["--output", "-o", "--svg"].contains(&pair[0].as_str()));
        let named: Vec<&str> = named.map(|pair| pair[1].as_str()).collect();
        let recipe = words.iter().any(|word| word == "init").then_some(OUTPUTS[0]);
        named.into_iter().chain(recipe).for_each(|name| self.exempt(Path::new(name)));
    }

    #[track_caller]
    pub fn check(&self) {
        let now = self.files();
        let paths = self.expected.keys().chain(now.keys());
        let mut changed: Vec<_> =
            paths.filter(|path| self.expected.get(*path) != now.get(*path)).collect();
        changed.retain(|path| !self.exempt.iter().any(|exempt| path.starts_with(exempt)));
        changed.dedup();
        assert!(
            changed.is_empty(),
            "the user's files have changed: {changed:#?}\nif the test means that, call `may_change`"
        );
    }
}
