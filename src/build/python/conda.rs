//! Reads conda's environment files and lists, and what an environment says that it holds.

use std::path::Path;

use indexmap::IndexMap;
use serde::Deserialize;
use yaml_rust2::{Yaml, YamlLoader};

use super::definition::{Definition, DefinitionKind, Surroundings, error_in};
use super::requirements::{address_of, path_in};
use crate::diagnostic::{Error, Location, Result};
use crate::host::{files, glob};

/// The largest record of one installed package, which lists its files.
const LARGEST_RECORD: u64 = 256 << 20;

/// The conda packages of an environment.
#[derive(Default)]
pub struct CondaPackages {
    pub channels: Vec<String>,
    pub specs: Vec<String>,
    pub variables: IndexMap<String, String>,
    /// For a file that needs no solver: the name by which the tools know its kind, and its text.
    pub exact: Option<(&'static str, String)>,
}

impl CondaPackages {
    /// The packages of a file that `conda list --explicit` or `--export` wrote.
    pub(super) fn listed_in(text: &str) -> Option<Self> {
        let lines = text.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with('#'));
        let lines = Vec::from_iter(lines.map(str::to_owned));
        if lines.iter().any(|line| line == "@EXPLICIT") {
            return Some(Self {
                exact: Some(("explicit.txt", lines.join("\n"))),
                ..Self::default()
            });
        }
        let is_export = text.lines().any(|it| it.starts_with("# $ conda create"));
        is_export.then(|| Self { specs: lines, ..Self::default() })
    }
}

fn scalar(value: &Yaml) -> Option<String> {
    match value {
        Yaml::String(text) | Yaml::Real(text) => Some(text.clone()),
        Yaml::Integer(number) => Some(number.to_string()),
        Yaml::Boolean(truth) => Some(if *truth { "True" } else { "False" }.into()),
        _ => None,
    }
}

/// The entries of a list, of which an absent one has none.
fn entries<'y>(list: &'y Yaml, key: &str) -> Result<impl Iterator<Item = &'y Yaml> + use<'y>> {
    match list {
        Yaml::Array(_) | Yaml::Null | Yaml::BadValue => {
            Ok(list.as_vec().into_iter().flatten().filter(|it| !it.is_null()))
        }
        _ => Err(error!("`{key}` is not a list").hint("start each entry's line with `- `")),
    }
}

fn text_in(entry: &Yaml, key: &str) -> Result<String> {
    scalar(entry).ok_or_else(|| {
        error!("an entry of `{key}` is not plain text").hint("write it as in `- numpy=2.1`")
    })
}

impl Definition {
    pub(super) fn read_conda_file(&mut self, text: &str, around: Surroundings) -> Result<()> {
        let documents = YamlLoader::load_from_str(text).map_err(|error| {
            let text = crate::host::secrets::mask_addresses(text);
            let lines = text.split_inclusive('\n').take(error.marker().line().saturating_sub(1));
            let start: usize = lines.map(str::len).sum();
            let place = Location::in_source(&self.file.to_string_lossy(), &text, start..start);
            error!("this is not YAML: {}", error.info()).at(place)
        })?;
        let top = documents.first().unwrap_or(&Yaml::Null);
        if top["package"].is_array() && !top["metadata"].is_badvalue() {
            let exact = Some(("conda-lock.yml", text.to_owned()));
            return self.take_conda_list(CondaPackages { exact, ..Default::default() }, around);
        }
        let file = self.file.clone();
        let placed = |key| {
            let file = &file;
            move |error: Error| error_in(file, text, key, error)
        };
        let mut packages = CondaPackages::default();
        for entry in entries(&top["channels"], "channels").map_err(placed("channels"))? {
            packages.channels.push(text_in(entry, "channels").map_err(placed("channels"))?);
        }
        let (key, mut for_pip) = ("dependencies", Vec::new());
        for entry in entries(&top[key], key).map_err(placed(key))? {
            if entry["pip"].is_badvalue() {
                packages.specs.push(text_in(entry, key).map_err(placed(key))?);
            }
            for line in entries(&entry["pip"], "pip").map_err(placed("pip:"))? {
                for_pip.push(text_in(line, "pip").map_err(placed("pip:"))?);
            }
        }
        if packages.specs.is_empty() {
            return Err(error!("{} lists no conda package under `{key}`", file.display())
                .hint("it needs `- python` there at least"));
        }
        for (name, value) in top["variables"].as_hash().into_iter().flatten() {
            packages.variables.extend(scalar(name).zip(scalar(value).or(Some(String::new()))));
        }
        self.take_conda_list(packages, around)?;
        self.add_requirements(&for_pip.join("\n"), text, around)
    }

    pub(super) fn take_conda_list(
        &mut self,
        mut packages: CondaPackages,
        around: Surroundings,
    ) -> Result<()> {
        let CondaPackages { channels, specs, variables, exact } = &mut packages;
        self.note(&format!("{:?}", (&channels, &specs, &variables, &exact)));
        // `conda list --export` marks what pip installed.
        for spec in specs.extract_if(.., |spec| spec.ends_with("=pypi_0")) {
            self.pip.wanted.push(spec.trim_end_matches("=pypi_0").replacen('=', "==", 1));
        }
        for channel in channels.iter_mut().filter(|it| it.starts_with(['.', '~'])) {
            if let Some(path) = path_in(channel, around) {
                // Once the environment is built, the channel need not be there.
                let path = self.folder().join(path);
                *channel = address_of(&path.canonicalize().unwrap_or(path));
            }
        }
        self.kind = DefinitionKind::Conda(packages);
        Ok(())
    }
}

/// Each package under `prefix`, as `NAME=VERSION=BUILD` and then its checksum, if conda noted one.
pub(super) fn installed_in(prefix: &Path) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Package {
        name: String,
        version: String,
        build: String,
        sha256: Option<String>,
    }
    let mut pins = Vec::new();
    for file in glob::matching_in(prefix, Path::new("conda-meta/*.json")) {
        let Package { name, version, build, sha256 } =
            serde_json::from_slice(&files::read_bytes(&file, LARGEST_RECORD)?)
                .map_err(|error| error!("cannot read {}: {error}", file.display()))?;
        let sum = sha256.filter(|it| !it.is_empty()).map(|it| format!(" sha256:{it}"));
        pins.push(format!("{name}={version}={build}{}", sum.unwrap_or_default()));
    }
    pins.sort();
    Ok(pins)
}

/// Takes the credentials of channels out of the records under `prefix`.
pub(super) fn mask_records(prefix: &Path) -> Result<()> {
    let records = glob::matching_in(prefix, Path::new("conda-meta/*.json"));
    for file in
        records.into_iter().chain(glob::matching_in(prefix, Path::new("conda-meta/history")))
    {
        super::mask_file(&file, LARGEST_RECORD)?;
    }
    Ok(())
}
