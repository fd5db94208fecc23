//! `data/launchers.toml`: torchrun and its kin, which start a process for each GPU of their node.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use indexmap::IndexMap;
use serde::Deserialize;

use super::Entry;
use crate::diagnostic::OkOrLog;
use crate::host::{Document, Environment, Names, Patterns, Word, files};

static LAUNCHERS: LazyLock<IndexMap<String, WorkerLauncher>> = LazyLock::new(|| {
    toml::from_str(include_str!("../../data/launchers.toml")).expect("the tests read this file")
});

/// One table of the file, whose comments explain each key.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WorkerLauncher {
    commands: Vec<String>,
    modules: Names,
    switches: Names,
    as_module: Names,
    nodes: Names,
    each: Names,
    all: Names,
    alone: Names,
    address: Names,
    place: Names,
    port: Names,
    backend: Names,
    id: Names,
    hosts: Names,
    on_each_node: Names,
    pub needs_hosts: bool,
    pub counts_one: bool,
    pub all_options: Names,
    variable_prefix: Option<String>,
    config: Names,
    configs: Vec<String>,
    pub binds: bool,
    as_program: Option<String>,
    options: Vec<AddedOption>,
    variables: IndexMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct AddedOption {
    add: String,
    when: Option<Condition>,
    unless: Names,
    unless_configured: Option<Patterns>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Condition {
    SeveralNodes,
    SeveralEach,
}

/// What an option of a launcher is for. Each is a key of the file.
#[derive(Clone, Copy)]
pub enum LauncherRole {
    Nodes,
    Each,
    All,
    Alone,
    Address,
    Port,
    Place,
    Backend,
    Id,
    Hosts,
    OnEachNode,
    Config,
}

/// The processes that a launcher is to start.
#[derive(Clone, Copy)]
pub struct Workers {
    pub nodes: u32,
    pub each: u32,
}

/// A launcher as a command calls it.
#[derive(Clone)]
pub struct LauncherCall {
    pub launcher: &'static WorkerLauncher,
    /// The number of words that start it.
    pub length: usize,
    /// The options in front of the script, without their dashes and with `_` for `-`.
    pub given: Vec<(String, String)>,
    pub entry: Option<Entry>,
    /// The number of words in front of the script.
    pub script_at: usize,
}

impl LauncherCall {
    /// The call that `words` start with, if any.
    pub fn of_command(words: &[String]) -> Option<Self> {
        let program = words.first()?.rsplit('/').next()?;
        LAUNCHERS.values().find_map(|launcher| {
            let length = launcher.commands.iter().filter(|it| it.starts_with(program)).find_map(
                |command| {
                    let own = Vec::from_iter(command.split(' '));
                    (own[0] == program && *words.get(1..own.len())? == own[1..])
                        .then_some(own.len())
                },
            )?;
            Some(Self::new(launcher, length, words))
        })
    }

    /// The call whose first `length` words end with `-m module`, if that module is a launcher.
    pub fn of_module(module: &str, length: usize, words: &[String]) -> Option<Self> {
        let launcher = LAUNCHERS.values().find(|launcher| launcher.modules.has(module))?;
        Some(Self::new(launcher, length, words))
    }

    fn new(launcher: &'static WorkerLauncher, length: usize, words: &[String]) -> Self {
        let (mut rest, mut given) = (words[length..].iter().peekable(), Vec::new());
        while let Some(option) = rest.next_if(|word| word.starts_with('-')) {
            let (name, value) = split_option(option);
            // A switch that a newer version has added must not swallow the script.
            let is_value = |word: &&String| {
                !launcher.switches.has(&name) && !word.starts_with("--") && !word.ends_with(".py")
            };
            let value = value.or_else(|| rest.next_if(is_value).map(String::as_str));
            given.push((name.clone(), value.unwrap_or_default().to_owned()));
        }
        let is_module = given.iter().any(|(name, _)| launcher.as_module.has(name));
        let script_at = words.len() - rest.len();
        let entry = rest.next().map(|word| match is_module {
            true => Entry::Module(word.clone()),
            false => Entry::Script(word.into()),
        });
        Self { launcher, length, given, entry, script_at }
    }

    pub fn name(&self) -> &'static str {
        &self.launcher.commands[0]
    }

    /// The last of `names` that the command gives, and its value. argparse takes the start of a name too.
    fn given<'n>(&self, names: impl IntoIterator<Item = &'n str>) -> Option<&(String, String)> {
        let names = Vec::from_iter(names);
        let is_meant = |own: &str, name: &str| {
            own == name
                || (own.len() > 3 && name.starts_with(own) && !self.launcher.switches.has(own))
        };
        self.given.iter().rfind(|(own, _)| names.iter().any(|name| is_meant(own, name)))
    }

    fn names(&self, role: LauncherRole) -> impl Iterator<Item = &'static str> {
        let launcher = self.launcher;
        let names = match role {
            LauncherRole::Nodes => &launcher.nodes,
            LauncherRole::Each => &launcher.each,
            LauncherRole::All => &launcher.all,
            LauncherRole::Alone => &launcher.alone,
            LauncherRole::Address => &launcher.address,
            LauncherRole::Port => &launcher.port,
            LauncherRole::Place => return launcher.place.iter().chain(Some("node_rank")),
            LauncherRole::Backend => &launcher.backend,
            LauncherRole::Id => &launcher.id,
            LauncherRole::Hosts => &launcher.hosts,
            LauncherRole::OnEachNode => &launcher.on_each_node,
            LauncherRole::Config => &launcher.config,
        };
        names.iter().chain(None)
    }

    /// The option that the command gives for `role`, and its value. The first name in the file wins.
    pub fn option(&self, role: LauncherRole) -> Option<&(String, String)> {
        self.names(role).find_map(|name| self.given([name]))
    }

    /// The variables that stand for those options.
    pub fn variables_for(&self, role: LauncherRole) -> impl Iterator<Item = String> {
        let prefix = self.launcher.variable_prefix.as_ref();
        self.names(role).filter_map(move |name| Some(format!("{}{}", prefix?, name.to_uppercase())))
    }

    fn number(&self, names: &Names) -> Option<u32> {
        self.given(names.iter())?.1.parse().ok().filter(|number| *number > 0)
    }

    pub fn nodes(&self) -> Option<u32> {
        self.given(self.launcher.alone.iter()).map(|_| 1).or(self.number(&self.launcher.nodes))
    }

    /// The processes on each node, if the command gives that as a number.
    pub fn each(&self) -> Option<u32> {
        self.number(&self.launcher.each)
    }

    pub fn all(&self) -> Option<u32> {
        self.number(&self.launcher.all)
    }

    /// The switch with which a program can be put in front of the command's script.
    pub fn switch_for_program(&self) -> Option<&'static str> {
        let switch = self.launcher.as_program.as_deref()?;
        let is_script = matches!(self.entry, Some(Entry::Script(_)));
        (is_script && self.given([&*split_option(switch).0]).is_none()).then_some(switch)
    }

    /// The option that would keep several nodes from meeting, as the command gives it.
    pub fn option_for_one_node(&self) -> Option<String> {
        let is_local = |(_, value): &&(String, String)| {
            ["localhost", "127.", "0.0.0.0"].iter().any(|start| value.starts_with(start))
        };
        let place = self.given(self.launcher.place.iter().chain(["node_rank"]));
        let is_static = self.given(["rdzv_backend"]).is_none_or(|(_, it)| it == "static");
        let fixed_place = place.filter(|(_, value)| is_static && value.parse::<u32>().is_ok());
        let found = self.given(self.launcher.address.iter()).filter(is_local).or(fixed_place);
        found.map(|(name, value)| format!("--{name}={value}"))
    }

    /// The option that a script's call of the launcher must give itself, to form one world of several nodes.
    pub fn option_for_scripts(&self) -> Option<&'static str> {
        self.launcher.place.iter().next().filter(|name| self.given([*name]).is_none())
    }

    /// The text of the launcher's configuration, if it has one. A relative path starts from `base`.
    /// The inner `None` stands for a file that cannot be read here.
    pub fn configuration(&self, base: &Path, environment: &Environment) -> Option<Option<String>> {
        let usual = self.launcher.configs.iter().map(|written| Word::parse(written));
        let mut usual = usual.filter(|file| file.unset_variable(environment).is_none());
        let file = match self.given(self.launcher.config.iter()) {
            Some((_, name)) => base.join(name),
            None => {
                Some(PathBuf::from(usual.next()?.expand(environment))).filter(|it| it.exists())?
            }
        };
        Some(files::read_text(&file, Document::SIZE_LIMIT).ok_or_log())
    }

    /// The options that the command lacks. `hosts` is the path of the file that lists the nodes.
    pub fn options(
        &self,
        workers: Workers,
        hosts: &Path,
        configuration: Option<Option<String>>,
    ) -> Vec<Word> {
        let is_configured = |patterns: &Patterns| {
            configuration
                .as_ref()
                .is_some_and(|text| text.as_ref().is_none_or(|it| patterns.is_match(it)))
        };
        let is_needed = |option: &&AddedOption| {
            let holds = option.when.is_none_or(|condition| match condition {
                Condition::SeveralNodes => workers.nodes > 1,
                Condition::SeveralEach => workers.each > 1,
            });
            let (own, _) = split_option(&option.add);
            holds
                && self.given(option.unless.iter().chain([&*own])).is_none()
                && !option.unless_configured.as_ref().is_some_and(is_configured)
        };
        let needed = self.launcher.options.iter().filter(is_needed);
        let hosts = Word::escape(&hosts.to_string_lossy());
        needed.map(|option| fill(&option.add.replace("{hosts}", &hosts), workers)).collect()
    }

    /// The assignments that stand for those options, where a script starts the launcher.
    pub fn variables(&self, workers: Workers) -> Vec<Word> {
        let variables = self.launcher.variables.iter();
        variables.map(|(name, value)| fill(&format!("{name}={value}"), workers)).collect()
    }
}

fn split_option(option: &str) -> (String, Option<&str>) {
    let (name, value) = option.split_once('=').map_or((option, None), |(a, b)| (a, Some(b)));
    (name.trim_start_matches('-').replace('-', "_"), value)
}

fn fill(text: &str, Workers { nodes, each }: Workers) -> Word {
    let counts = [("{nodes}", nodes), ("{each}", each), ("{all}", nodes.saturating_mul(each))];
    let replace =
        |text: String, (name, count): &(&str, u32)| text.replace(name, &count.to_string());
    Word::parse(&counts.iter().fold(text.to_owned(), replace))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn call(line: &str) -> LauncherCall {
        LauncherCall::of_command(&shlex::split(line).unwrap()).unwrap()
    }

    fn added(line: &str, nodes: u32) -> String {
        let workers = Workers { nodes, each: 4 };
        let options = call(line).options(workers, Path::new("/hosts"), None);
        Vec::from_iter(options.iter().map(|it| it.to_string().replace(['{', '}'], ""))).join(" ")
    }

    #[test]
    fn only_what_the_command_lacks_is_added() {
        assert_eq!(added("torchrun --standalone --nproc 2 a.py --nnodes 5", 1), "--nnodes=1");
        assert!(added("/v/bin/torchrun --rdzv-backend c10d a.py", 2).ends_with("$MASTER_PORT"));
        assert!(added("accelerate launch a.py", 2).contains("--num_processes=8"));
        assert!(!added("accelerate launch --use_fsdp a.py", 2).contains("--multi_gpu"));
        assert_eq!(added("deepspeed a.py", 1), "--master_port=$MASTER_PORT");
        assert!(
            added("deepspeed --no_ssh_check a.py", 2).starts_with("--hostfile=/hosts --no_ssh ")
        );
    }

    #[test]
    fn only_a_configuration_with_a_kind_of_its_own_keeps_multi_gpu_away() {
        let has_it = |text: &str| {
            let (workers, text) = (Workers { nodes: 1, each: 2 }, Some(Some(text.to_owned())));
            call("accelerate launch a.py")
                .options(workers, Path::new(""), text)
                .contains(&Word::literal("--multi_gpu"))
        };
        assert!(has_it("distributed_type: 'NO'") && !has_it("{\"distributed_type\": \"FSDP\"}"));
    }

    #[test]
    fn the_script_and_the_counts_are_found() {
        let own = call("torchrun --nnodes=2 --nproc-per-node 3 --new-switch a.py --nnodes=9");
        assert_eq!((own.nodes(), own.each()), (Some(2), Some(3)));
        assert_eq!(own.entry, Some(Entry::Script("a.py".into())));
        assert_eq!(call("accelerate launch -m a.b").entry, Some(Entry::Module("a.b".into())));
        assert_eq!(call("torchrun --nproc_per_node=gpu a.py").each(), None);
        assert!(call("torchrun --rdzv_endpoint localhost:0 a.py").option_for_one_node().is_some());
        assert!(LauncherCall::of_command(&["accelerate".into(), "env".into()]).is_none());
    }
}
