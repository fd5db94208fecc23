//! Packages from downloaded sources: the lock file, the store, build jobs and built toolchains.

mod jobs;
mod sources;
mod store;
mod toolchains;

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::running::{assert_passed, text};
use crate::support::{Cluster, Sandbox, is_decoy, require, wait_until};

/// Installs the source's file `word` as the program `say`, which prints it.
const SAY: &str = r#"script = '''
mkdir {prefix}/bin
printf '#!/bin/sh\necho word = %s\n' "$(cat word)" >{prefix}/bin/say
chmod +x {prefix}/bin/say
'''
"#;
const JOB: &str = "[job.a]\nneeds = 'dep'\ncommand = 'say'\nmetric.word.pattern = 'word = (.*)'\n";

impl Sandbox {
    /// Writes `../NAME.tar.gz`, whose top folder holds `word`, and returns its checksum.
    fn archive(&self, name: &str, word: &str) -> String {
        self.write(format!("../{name}/word"), word);
        let packing = format!("cd ..; tar czf {name}.tar.gz {name}; sha256sum {name}.tar.gz");
        self.bash(&packing).success().stdout[..64].to_owned()
    }

    /// A recipe whose job says the word of the package that `source` leads to.
    fn depend_on(&self, source: &str) -> &Self {
        self.recipe(&format!("name = 'app'\n[package.dep]\n{source}\n{SAY}{JOB}"))
    }

    #[track_caller]
    fn word(&self) -> String {
        let run = self.one("run");
        assert_passed(&run);
        text(&run["metrics"]["word"]).to_owned()
    }

    #[track_caller]
    fn packages(&self, words: &str) -> Vec<Value> {
        let outcome = self.call(&format!("build --json {words}")).success();
        outcome.json()["packages"].as_array().unwrap().clone()
    }

    /// The names of the packages that `build` builds.
    #[track_caller]
    fn built(&self, words: &str) -> Vec<String> {
        let built = self.packages(words).into_iter().filter(|package| package["built"] == true);
        built.map(|package| text(&package["name"]).to_owned()).collect()
    }

    /// The entries of a folder of the store.
    fn stored(&self, folder: &str) -> Vec<String> {
        let entries = self.sortie_home().join("store").join(folder).read_dir();
        let names = entries.into_iter().flatten().map(|entry| entry.unwrap().file_name());
        names.map(|name| name.into_string().unwrap()).filter(|name| !is_decoy(name)).collect()
    }

    /// A file beside the project.
    fn beside(&self, name: &str) -> PathBuf {
        self.path().with_file_name(name)
    }
}

fn prefix(package: &Value) -> &Path {
    Path::new(text(&package["prefix"]))
}
