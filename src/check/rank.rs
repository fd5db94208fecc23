//! Follows a command through prefixes and wrapper scripts to the program that it ends in.

use super::bash::{
    Call, Certainty, Place, ScriptReader, ScriptTrace, Source, State, Text, UNKNOWN,
};
use super::commands::COMMANDS;
use crate::host::shell::is_variable_name;

/// The most wrappers within wrappers that are followed.
pub const DEEPEST: usize = 8;

/// A process of the job, as it starts.
#[derive(Debug, Clone, Default)]
pub struct Rank {
    /// The program and its arguments. This is empty where there is no program.
    pub words: Vec<Text>,
    pub state: State,
    pub pin: Option<Pin>,
    pub in_container: bool,
    /// The first use of a per-rank variable that the batch shell had already expanded.
    pub early: Option<Place>,
    /// Whether the command went through a script, so that ranks may differ.
    pub is_scripted: bool,
    /// Whether a wrapper could not be read to its end.
    pub is_lost: bool,
}

/// A binding that a rank gives itself.
#[derive(Debug, Clone)]
pub enum Pin {
    Cpus(Text),
    Mask(Text),
    Domains(Text),
    /// The binding of `sortie bind`, which adapts to the node that it finds.
    Automatic,
    /// The binding of `sortie bind --cores`, with a list for each rank.
    Listed {
        lists: Text,
        gpus_per_rank: u32,
    },
}

impl Rank {
    pub fn new(words: &[Text], state: State) -> Self {
        Self { words: words.to_vec(), state, ..Self::default() }
    }

    pub fn name(&self) -> &str {
        self.words.first().map_or("", Text::file_name)
    }

    pub fn is_utility(&self) -> bool {
        COMMANDS.utilities.has(self.name())
    }

    /// Goes on to the program, through every wrapper that can be read.
    pub fn follow(mut self, reader: &ScriptReader) -> Self {
        for _ in 0..DEEPEST {
            self.strip_prefixes();
            let Some((trace, is_whole)) = self.run_script(reader, Default::default()) else {
                return self;
            };
            self.is_scripted = true;
            self.is_lost |= !is_whole;
            let is_program = |call: &&Call| {
                let mut rank = Self::new(&call.words, State::default());
                rank.strip_prefixes();
                !rank.is_utility()
            };
            let programs: Vec<&Call> = trace.calls.iter().filter(is_program).collect();
            // A wrapper's own helpers matter less than the command that it was handed.
            let is_handed = |call: &&&Call| {
                self.words.last().filter(|_| self.words.len() > 1).map(|it| &it.value)
                    == call.words.last().map(|it| &it.value)
            };
            let program = programs.iter().rfind(is_handed).or(programs.last());
            let Some(call) = program.copied().or(trace.calls.last()) else {
                self.words = vec![Text::new("true")];
                return self;
            };
            // Something unknown may choose among several ways to start the program.
            self.is_lost |= call.certainty != Default::default() && programs.len() > 1;
            (self.words, self.state) = (call.words.clone(), call.state.clone());
        }
        Self { is_lost: true, ..self }
    }

    /// Reads the script that the words run, if they run one. Also says whether all of it was read.
    pub fn run_script(
        &mut self,
        reader: &ScriptReader,
        certainty: Certainty,
    ) -> Option<(ScriptTrace, bool)> {
        let (first, mut rest) = self.words.split_first()?;
        let (path, source) = if COMMANDS.shells.has(first.file_name()) {
            let mut inline = false;
            while let [flag, after @ ..] = rest
                && flag.value.starts_with('-')
            {
                let is_short = !flag.value.starts_with("--");
                inline |= is_short && flag.value.contains('c');
                rest = after.get(usize::from(is_short && flag.value.ends_with('o'))..)?;
            }
            let operand = rest.split_off_first()?;
            if inline {
                rest.split_off_first();
                (None, Source::made_at(operand.place.clone()?, operand.value.clone()))
            } else {
                (Some(operand), reader.file(&self.state, &operand.value)?)
            }
        } else {
            let source = reader.file(&self.state, &first.value).filter(|_| !self.is_utility())?;
            (Some(first), is_shell_script(&source.text).then_some(source)?)
        };
        let written = path.and_then(|path| self.state.written(&path.value));
        self.early = self.early.take().or(written.and_then(|text| text.early.clone()));
        let script = reader.parse(source);
        let trace = reader.run(&script, self.state.child(rest), certainty);
        let is_whole = (script.unparsed.is_none() || trace.exits) && !reader.is_exhausted();
        Some((trace, is_whole))
    }

    /// Takes off `time`, `env`, `numactl` and their like, and keeps what they do.
    pub fn strip_prefixes(&mut self) {
        while let Some(length) = self.prefix_length().filter(|length| *length < self.words.len()) {
            let prefix: Vec<Text> = self.words.drain(..length).collect();
            self.apply(&prefix);
        }
    }

    fn prefix_length(&self) -> Option<usize> {
        let word = |at: usize| self.words.get(at).map(|word| word.value.as_str());
        let is_own_prefix = word(1) == Some("bind") || word(2) == Some("attach");
        if self.name().starts_with("sortie") && is_own_prefix {
            return self.words.iter().position(|word| word.value == "--").map(|at| at + 1);
        }
        COMMANDS.prefix_length(self.name(), word)
    }

    fn apply(&mut self, prefix: &[Text]) {
        let value_of = |names: [&str; 2]| {
            prefix.iter().enumerate().find_map(|(at, word @ Text { value, .. })| {
                let attached = value.strip_prefix(names[1]).or(value.strip_prefix(names[0]))?;
                match attached {
                    _ if attached.starts_with('-') => None,
                    "" => prefix.get(at + 1).cloned(),
                    value => Some(word.with(value.trim_start_matches('='))),
                }
            })
        };
        match prefix[0].file_name() {
            "env" => {
                for pair in prefix.windows(2).filter(|it| matches!(&*it[0].value, "-u" | "--unset"))
                {
                    self.state.unset(&pair[1].value);
                }
                for word in prefix {
                    let assignment = word.value.split_once('=').filter(|it| is_variable_name(it.0));
                    assignment.inspect(|(name, value)| self.state.export(name, word.with(*value)));
                }
            }
            "numactl" => {
                let cpus = value_of(["-C", "--physcpubind"]).map(Pin::Cpus);
                let domains = value_of(["-N", "--cpunodebind"]).map(Pin::Domains);
                self.pin = cpus.or(domains).or(self.pin.take());
            }
            "taskset" => {
                let operand = prefix.last().cloned().unwrap_or(Text::new(UNKNOWN));
                let is_list =
                    prefix.iter().any(|it| it.value.starts_with('-') && it.value.contains('c'));
                self.pin = Some(if is_list { Pin::Cpus(operand) } else { Pin::Mask(operand) });
            }
            name => match COMMANDS.prefixes.get(name) {
                Some(known) => self.in_container |= known.container,
                None if prefix[1].value != "bind" => {}
                None => {
                    let gpus =
                        value_of(["--gpus-per-rank"; 2]).and_then(|it| it.value.parse().ok());
                    let lists = value_of(["--cores"; 2])
                        .filter(|it| it.value.starts_with(char::is_numeric));
                    let listed = |lists| Pin::Listed { lists, gpus_per_rank: gpus.unwrap_or(1) };
                    self.pin = Some(lists.map_or(Pin::Automatic, listed));
                }
            },
        }
    }
}

/// The interpreter that a `#!` line names.
pub fn interpreter(script: &str) -> Option<&str> {
    let words = script.strip_prefix("#!")?.lines().next()?.split_whitespace();
    let mut names = words.filter_map(|word| word.rsplit('/').next());
    names.find(|name| *name != "env" && !name.starts_with('-'))
}

pub fn is_shell_script(script: &str) -> bool {
    interpreter(script).is_none_or(|name| COMMANDS.shells.has(name))
}
