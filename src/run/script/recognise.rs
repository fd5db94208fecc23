//! Finds the batch script among the words that `sortie run` is given.

use std::io::Read;
use std::path::{Path, PathBuf};

use crate::check::running::program_words;
use crate::check::{COMMANDS, Rule};
use crate::diagnostic::{Result, console};
use crate::host::shell::quote;
use crate::host::{Environment, files};
use crate::run::RunOptions;
use crate::slurm::SBATCH;
use crate::slurm::directives::Directives;

/// A script's directives are looked for in so many bytes at its start.
const LONGEST_HEADER: u64 = 256 << 10;

/// A script that is to be submitted.
pub struct GivenScript {
    /// The path as the user wrote it.
    pub name: String,
    pub path: PathBuf,
    pub arguments: Vec<String>,
}

/// The user's folder and environment, in which names are looked up.
struct Finder<'a>(&'a Path, &'a Environment);

impl Finder<'_> {
    /// The file `name`, here or on `PATH`, if it has directives.
    fn batch_script(&self, name: &str) -> Option<PathBuf> {
        let here = Some(self.0.join(name)).filter(|path| path.is_file());
        let path = here.or_else(|| self.1.which(name))?;
        let mut start = Vec::new();
        files::open(&path).ok()?.take(LONGEST_HEADER).read_to_end(&mut start).ok()?;
        let directives =
            Directives::read(String::from_utf8_lossy(&start).trim_start_matches('\u{feff}'));
        directives.groups.iter().any(|group| !group.is_empty()).then_some(path)
    }
}

impl GivenScript {
    fn new(name: &str, path: PathBuf, arguments: Vec<String>) -> Self {
        Self { name: name.to_owned(), path: path.components().collect(), arguments }
    }

    /// The script that `options` name in place of a job. The caller has ruled out the recipe's jobs.
    pub fn named_by(
        options: &RunOptions,
        folder: &Path,
        environment: &Environment,
    ) -> Result<Option<Self>> {
        let (Some((name, rest)), finder) =
            (options.jobs.split_first(), Finder(folder, environment))
        else {
            return Ok(None);
        };
        let here = Some(folder.join(name)).filter(|it| it.is_file() && !crate::binary::is_elf(it));
        let Some(path) = here.or_else(|| finder.batch_script(name)) else { return Ok(None) };
        if let Some(second) = rest.iter().find(|word| finder.batch_script(word).is_some()) {
            return Err(error!("`{name}` and `{second}` are both batch scripts")
                .hint("submit one at a time; put `--` before one that is meant as an argument"));
        }
        Ok(Some(Self::new(name, path, [rest, &options.arguments].concat())))
    }

    /// The batch script that the command after `--` would run. One that cannot be submitted just as the
    /// command has it is an error, since its directives would be ignored.
    pub fn in_command(
        options: &RunOptions,
        folder: &Path,
        environment: &Environment,
    ) -> Result<Option<Self>> {
        let (words, finder) = (options.arguments.as_slice(), Finder(folder, environment));
        if !options.is_ad_hoc() || options.allow.contains(&Rule::DirectiveIgnored) {
            return Ok(None);
        }
        let base = |word: &str| word.rsplit('/').next().unwrap_or_default().to_owned();
        let plain = &words[usize::from(COMMANDS.is_any_shell(&base(&words[0])))..];
        if let Some((name, arguments)) = plain.split_first()
            && let Some(path) = finder.batch_script(name)
        {
            console::note(format!(
                "{name} is a batch script, so it is submitted with its directives"
            ));
            return Ok(Some(Self::new(name, path, arguments.to_vec())));
        }
        let command = program_words(words).0;
        let program = command.first().map(|word| base(word)).unwrap_or_default();
        let mut candidates = Vec::from_iter(command.iter().take(1).map(String::as_str));
        if COMMANDS.is_any_shell(&program) || program == SBATCH {
            let is_apart = |c: char| c.is_whitespace() || ";&|()".contains(c);
            candidates.extend(command[1..].iter().flat_map(|word| word.split(is_apart)).take(64));
        } else if COMMANDS.is_python(&program) {
            candidates
                .extend(command[1..].iter().map(String::as_str).find(|it| !it.starts_with('-')));
        }
        let Some(name) = candidates.into_iter().find(|word| finder.batch_script(word).is_some())
        else {
            return Ok(None);
        };
        Err(error!(
            "{name} is a batch script, and this command would not submit it with its directives"
        )
        .hint(format!(
            "`sortie run {}` does; give it options as flags or with `--sbatch`",
            quote(name)
        ))
        .hint(format!("to run the command all the same, add `--allow {}`", Rule::DirectiveIgnored)))
    }
}
