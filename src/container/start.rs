//! The words that start a container, in the syntax that Apptainer and Singularity share.

use std::path::{Component, Path, PathBuf};

use indexmap::IndexMap;

use super::DATA;
use crate::host::Word;

/// For each place in the container, what the host puts there.
pub type Binds = IndexMap<PathBuf, PathBuf>;

pub const WITH_NVIDIA: &str = "--nv";
/// The image keeps its own values of these, since the host's would hide the image's programs and libraries.
const NEVER_CARRIED: [&str; 3] = ["PATH", "LD_LIBRARY_PATH", "HOME"];
/// The kernel's limit on the links in one path.
const MOST_LINKS: usize = 40;

/// A call of `apptainer exec` or `singularity exec`, up to the image.
#[derive(Clone)]
pub struct RuntimeCall {
    pub runtime: String,
    /// `--nv`, `--rocm` or `--no-rocm`.
    pub gpu_option: Option<&'static str>,
    pub binds: Binds,
    pub variables: IndexMap<&'static str, String>,
    pub image: PathBuf,
}

impl RuntimeCall {
    pub fn words(&self) -> Vec<String> {
        let mut words = vec![self.runtime.clone(), "exec".into()];
        words.extend(self.gpu_option.map(Into::into));
        words.extend(self.binds.iter().flat_map(|(place, source)| bind_option(source, place)));
        for (name, value) in &self.variables {
            words.extend(["--env".into(), format!("{name}={value}")]);
        }
        words.push(self.image.display().to_string());
        words
    }

    /// Makes `path` mean in the container what it means on the host, also by its real path.
    pub fn share(&mut self, path: &Path) {
        let real = (path.ancestors())
            .find_map(|above| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?)))
            .map_or(path.into(), |real| PathBuf::from_iter(real.components()));
        let mut places = vec![path.to_owned(), real.clone()];
        for _ in 0..MOST_LINKS {
            let Some(place) = places.pop() else { break };
            match self.binds.keys().find(|bound| place.starts_with(bound)) {
                // A link in a bound folder may lead to a path that is itself a link.
                Some(bound) => places.extend(through_link(&place, bound)),
                None if place.parent().is_some() => drop(self.binds.insert(place, real.clone())),
                None => {}
            }
        }
    }
}

/// `path` with the first link below `folder` followed, if there is one.
fn through_link(path: &Path, folder: &Path) -> Option<PathBuf> {
    let below = path.ancestors().take_while(|above| *above != folder);
    let link = below.filter(|above| above.is_symlink()).last()?;
    let mut followed = link.parent()?.to_owned();
    let target = link.read_link().ok()?;
    for part in target.components().chain(path.strip_prefix(link).ok()?.components()) {
        match part {
            Component::ParentDir => drop(followed.pop()),
            part => followed.push(part),
        }
    }
    Some(followed)
}

/// `--bind` has no way to quote its separators, and trims blanks. `--mount` has, but came only
/// with SingularityCE 3.9.
fn bind_option(source: &Path, place: &Path) -> [String; 2] {
    let [source, place] = [source, place].map(|path| path.display().to_string());
    let is_plain = |path: &str| !path.contains([':', ',', '^', '"', '\\']) && path.trim() == path;
    if !is_plain(&source) || !is_plain(&place) {
        let [source, place] = [source, place].map(|path| path.replace('"', "\"\""));
        return ["--mount".into(), format!(r#"type=bind,"src={source}","dst={place}""#)];
    }
    ["--bind".into(), if place == source { place } else { format!("{source}:{place}") }]
}

pub fn is_for_runtime(variable: &str) -> bool {
    ["APPTAINER", "SINGULARITY"].iter().any(|start| variable.starts_with(start))
}

/// The wrapper in front of the runtime in each rank, after the binding has set the rank's variables.
///
/// A plain variable loses to the image's value, and to `APPTAINER_CLEANENV`; one with the runtime's
/// prefix does not. But its value is read by a shell, so one that is not plain text stays as it is.
pub fn carrier<'a>(of_job: impl Iterator<Item = &'a str>) -> Vec<Word> {
    let starts = &DATA.carried;
    let is_wanted = |name: &&str| {
        !NEVER_CARRIED.contains(name)
            && !is_for_runtime(name)
            && !starts.iter().any(|start| name.starts_with(start))
    };
    let names = starts.iter().map(|start| format!("${{!{start}*}}"));
    let names = Vec::from_iter(names.chain(of_job.filter(is_wanted).map(str::to_owned))).join(" ");
    let script = [
        &format!("for name in {names}; do for own in {{APPTAINER,SINGULARITY}}ENV_$name; do"),
        r#"[[ -n ${!own+set} || ${!name-\$} == *[\$\`\\\"]* ]] || export "$own=${!name}"; done; done;"#,
        r#"export {APPTAINER,SINGULARITY}_TARGET_PWD="$PWD"; exec "$@""#,
    ]
    .join(" ");
    ["bash", "-c", &script, "carry"].map(Word::literal).into()
}
