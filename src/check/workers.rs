//! A rank's call of torchrun or its kin, which start the workers of a node themselves.

use super::bash::{Text, is_known};
use super::commands::COMMANDS;
use super::options::may_be_options;
use super::rank::Rank;
use crate::python::{LauncherCall, LauncherRole};

/// The launcher is sought among so many words, behind prefixes such as `uv run`.
const MOST_WORDS_BEFORE: usize = 40;

/// A call of such a launcher, with the places of its words.
pub struct WorkerStart<'a> {
    pub call: LauncherCall,
    pub rank: &'a Rank,
    /// The rank's words, from the launcher's name on.
    pub words: &'a [Text],
    /// Whether unknown text or a configuration may hold more options.
    pub is_open: bool,
}

impl<'a> WorkerStart<'a> {
    pub fn of(rank: &'a Rank) -> Option<Self> {
        let is_script = |word: &&Text| word.value.ends_with(".py");
        let mut before = rank.words.iter().take(MOST_WORDS_BEFORE).take_while(|it| !is_script(it));
        let at = before.position(|word| COMMANDS.spawners.has(word.file_name()))?;
        let previous = at.checked_sub(1).map(|at| rank.words[at].value.as_str());
        // Such a name is also that of a package, an environment or a strategy.
        if at > 0 && (rank.is_utility() || COMMANDS.builders.has(rank.name())) {
            return None;
        }
        let words = &rank.words[at..];
        let values = Vec::from_iter(words.iter().map(|word| word.value.clone()));
        let call = match previous {
            Some("-m" | "-um") => LauncherCall::of_module(&values[0], 1, &values),
            Some(other) if other == "install" || other.starts_with('-') => None,
            _ => LauncherCall::of_command(&values),
        }?;
        let is_open = may_be_options(words.get(call.script_at)?)
            || call.given.iter().any(|(name, _)| !is_known(name));
        Some(Self { call, rank, words, is_open })
    }

    /// The value of the option that has `role`, or of the variable that stands for that option.
    pub fn get(&self, role: LauncherRole) -> Option<Text> {
        let Some((name, value)) = self.call.option(role) else {
            let mut variables = self.call.variables_for(role);
            return variables.find_map(|name| self.rank.state.exported(&name)).cloned();
        };
        let is_named = |word: &Text| {
            let written = word.value.split('=').next().unwrap_or_default();
            written.starts_with('-') && written.trim_start_matches('-').replace('-', "_") == *name
        };
        let at = self.words[..self.call.script_at].iter().rposition(is_named)?;
        let is_next = !value.is_empty() && !self.words[at].value.contains('=');
        Some(self.words[at + usize::from(is_next)].with(value))
    }

    /// The least and the most that an option such as `--nnodes=2:4` allows.
    pub fn range(&self, role: LauncherRole) -> Option<(u32, u32)> {
        let Some(text) = self.get(role) else {
            let is_one = self.call.launcher.counts_one && !self.is_open;
            return is_one.then_some((1, 1));
        };
        let (least, most) = text.value.split_once(':').unwrap_or((&text.value, &text.value));
        least
            .parse()
            .ok()
            .zip(most.parse().ok())
            .filter(|(least, most)| (1..=*most).contains(least))
    }

    /// The workers that it starts on its node.
    pub fn each(&self) -> Option<u32> {
        let all = self.get(LauncherRole::All).and_then(|it| it.value.parse::<u32>().ok());
        let shared = || Some(all? / self.range(LauncherRole::Nodes)?.0).filter(|each| *each > 0);
        self.range(LauncherRole::Each).map(|it| it.0).or_else(shared)
    }

    /// Whether it starts itself on the other nodes, from a list of hosts.
    pub fn spreads(&self) -> bool {
        self.get(LauncherRole::Hosts).is_some() && self.get(LauncherRole::OnEachNode).is_none()
    }
}
