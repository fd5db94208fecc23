//! Changes single values in the `job.sh` of a run whose checkout may be gone, so that it cannot be
//! planned again. Each old text is rendered as it was then, and nothing changes unless it is found.

use std::ops::Range;
use std::path::{Path, PathBuf};

use super::Binding;
use super::render::{AFTER, BEFORE, COMMAND, ENVIRONMENT, INPUTS_NOTED, PLACEMENT, section};
use crate::host::Word;
use crate::host::shell::{quote, quote_path};
use crate::slurm::directives;

/// The text of a run's script. A change returns `None` if the script lacks the old text.
pub struct StoredScript(pub String);

/// A key of the recipe that holds bash.
#[derive(Clone, Copy)]
pub enum Hook {
    Before,
    After,
}

impl StoredScript {
    /// The copy of sortie that the job calls.
    pub fn sortie(&self) -> Option<PathBuf> {
        let quoted = self.0.lines().find_map(|line| line.strip_prefix("sortie_program="))?;
        shlex::split(quoted)?.pop().map(PathBuf::from)
    }

    fn start_of(&self, heading: &str) -> Option<usize> {
        self.0.find(&format!("\n# {heading}\n"))
    }

    fn replace_from(&mut self, start: usize, old: &str, new: &str) -> Option<()> {
        let at = start + self.0[start..].find(old)?;
        self.0.replace_range(at..at + old.len(), new);
        Some(())
    }

    /// An option that is in both lists keeps its line, which may hold a secret that the lists mask.
    pub fn change_options(&mut self, old: &[String], new: &[String]) -> Option<()> {
        let lines = Vec::from_iter(self.0.split_inclusive('\n'));
        let first = lines.iter().position(|line| line.starts_with(directives::MARKER))?;
        let own = lines.get(first..first + old.len())?;
        own.iter().all(|line| line.starts_with(directives::MARKER)).then_some(())?;
        let line = |option: &String| match old.iter().position(|it| it == option) {
            Some(at) => own[at].to_owned(),
            None => directives(std::slice::from_ref(option)),
        };
        let header = lines[..first].concat() + &String::from_iter(new.iter().map(line));
        self.0 = header + &lines[first + old.len()..].concat();
        Some(())
    }

    pub fn change_binding(&mut self, old: &Binding, new: &Binding) -> Option<()> {
        let [from, to] = [old, new].map(|binding| Word::command_line(&binding.words()));
        if from != to {
            self.0.contains(&from).then_some(())?;
            self.0 = self.0.replace(&from, &to);
        }
        let [from, to] =
            [old, new].map(|it| INPUTS_NOTED.to_owned() + &section(PLACEMENT, &it.lines));
        self.replace_from(0, &from, &to)
    }

    pub fn change_variable(&mut self, name: &str, old: &Word, new: &Word) -> Option<()> {
        let [old, new] = [old, new].map(|value| format!("\nexport {name}={}\n", value.quoted()));
        let start = self.start_of(ENVIRONMENT)?;
        let end = start + self.0[start..].find(INPUTS_NOTED)?;
        self.replace_from(start + self.0[start..end].rfind(&old)?, &old, &new)
    }

    /// `old` and `new` have as many lines.
    pub fn change_hook(&mut self, hook: Hook, old: &str, new: &str) -> Option<()> {
        let mut at = self.start_of(match hook {
            Hook::Before => BEFORE,
            Hook::After => AFTER,
        })?;
        for (old, new) in old.lines().zip(new.lines()) {
            let [from, to] = [old, new].map(|line| format!("\n{line}\n"));
            match self.0[at..].find(&from) {
                Some(found) => {
                    self.replace_from(at, &from, &to)?;
                    at += found + to.len() - 1;
                }
                None if old == new => {}
                None => return None,
            }
        }
        Some(())
    }

    /// The lines of the command, or those of `restart`.
    fn launch(&self, is_restart: bool) -> Option<Range<usize>> {
        let start = self.start_of(COMMAND)?;
        let end = start + self.0[start..].find("\n} >")? + 1;
        match (self.0[start..end].find("\nelse\n"), is_restart) {
            (Some(at), true) => Some(start..start + at + 1),
            (Some(at), false) => Some(start + at..end),
            (None, _) => (!is_restart).then_some(start..end),
        }
    }

    /// Changes the last words of a command, which sortie may have put other words in front of.
    pub fn change_arguments(&mut self, is_restart: bool, old: &[Word], new: &[Word]) -> Option<()> {
        let lines = self.launch(is_restart)?;
        let plain = [old, new].map(|words| format!(" {}", Word::command_line(words)));
        // A command that needs a shell in each rank is quoted once more.
        let requoted = plain.clone().map(|text| {
            let quoted = quote(&text);
            quoted[1..quoted.len() - 1].to_owned()
        });
        let (at, [old, new]) = [plain, requoted].into_iter().find_map(|texts| {
            let mut found =
                self.0[lines.clone()].rmatch_indices(&texts[0]).map(|(at, _)| lines.start + at);
            let is_end = |at: &usize| {
                let rest = &self.0[at + texts[0].len()..];
                ["\n", ")\n", "'\n", " <"].iter().any(|end| rest.starts_with(end))
            };
            Some((found.find(is_end)?, texts.clone()))
        })?;
        self.replace_from(at, &old, &new)
    }

    /// Has the job copy an input from `new`.
    pub fn change_input(&mut self, old: &Path, new: &Path) -> Option<()> {
        let [old, new] = [old, new].map(|path| format!(" {} ", quote_path(path)));
        self.0.contains(&old).then(|| self.0 = self.0.replace(&old, &new))
    }
}
