//! The one view of a job: its request, its commands and its launches, each with its place.

use std::collections::HashSet;
use std::rc::Rc;

use super::bash::{
    Call, Certainty, Place, Reached, Script, ScriptEnvironment, ScriptReader, Source, State, Text,
    UNKNOWN,
};
use super::commands::COMMANDS;
use super::job::SlurmRequest;
use super::launch::{Launch, Launcher};
use super::options::Options;
use super::rank::{DEEPEST, Rank, is_shell_script};
use super::{CheckContext, placeholder};
use crate::job::names::PER_RANK;
use crate::slurm::directives::{Directives, Word as DirectiveWord};
use crate::slurm::options::{OPTION_VARIABLES, Tool};
use crate::slurm::{self, SALLOC, SRUN, variable};

/// The launches of a parameter sweep beyond this are like those before.
const MOST_LAUNCHES: usize = 200;
/// The limits for all the directives together.
const MOST_DIRECTIVE_WORDS: usize = 2000;
const MOST_DIRECTIVE_BYTES: usize = 64 << 10;

/// What the rules know of a job. It is made from a person's script, or from a plan.
pub struct JobView<'a> {
    /// The script as it is on disk.
    pub original: &'a str,
    /// The script without a byte-order mark and carriage returns.
    pub source: Rc<Source>,
    pub directives: Directives,
    has_directives: bool,
    /// The request, or one for each component of a heterogeneous job.
    pub jobs: Vec<SlurmRequest<'a>>,
    /// Directives that hold a template's blank or a shell variable, whose values are unknown.
    pub blanks: Vec<Place>,
    pub unexpanded: Vec<(&'static str, Text)>,
    /// The script itself, unless it is in another language.
    pub script: Option<Rc<Script>>,
    /// That script and all that it reads or writes.
    pub scripts: Vec<Rc<Script>>,
    /// What the batch shell and its scripts run, in order, without builtins or prefixes such as `env`.
    pub calls: Vec<Call>,
    pub launches: Vec<Launch>,
    pub reached: Reached,
    /// The batch shell's variables after its last command.
    pub last_state: State,
    /// The sourced files that could not be read.
    pub unread: Vec<Text>,
    /// Whether the script leaves before the text that could not be parsed.
    pub exits: bool,
    pub is_cut_short: bool,
}

impl<'a> JobView<'a> {
    pub fn read(
        name: &str,
        original: &'a str,
        context: &CheckContext<'a>,
        host: &dyn ScriptEnvironment,
    ) -> Self {
        let text = original.trim_start_matches('\u{feff}');
        let text =
            if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") };
        let blanks = placeholder::in_brackets(&text);
        let source = Source::with_blanks(name, placeholder::hide(&text, &blanks), text);
        let mut directives = Directives::read(&source.text);
        let is_cut_short = drop_excess(&mut directives);
        let word = |it: &DirectiveWord| Text {
            place: Some(source.place(it.span.clone())),
            ..Text::new(&it.text)
        };
        let groups =
            directives.groups.iter().map(|group| group.iter().map(word).collect()).collect();
        let mut view = Self::of_request(original, source, groups, is_cut_short, context);
        view.directives = directives;
        if is_shell_script(&view.source.text) {
            view.read_commands(context, &ScriptReader::new(host));
            let in_command = |blank: &std::ops::Range<usize>| {
                let commands = view.script.iter().flat_map(|script| &script.marks.simple_commands);
                commands.into_iter().any(|command| {
                    command.contains(&blank.start)
                        && !is_message(&view.source.text[command.clone()])
                })
            };
            let found = blanks.into_iter().take(64).filter(in_command);
            let found = Vec::from_iter(found.map(|it| view.source.place(it)));
            view.blanks.extend(found);
        }
        view
    }

    /// The job that launches run in, unless it is heterogeneous.
    pub fn job(&self) -> Option<&SlurmRequest<'a>> {
        self.jobs.first().filter(|_| self.jobs.len() == 1)
    }

    pub fn has_directives(&self) -> bool {
        self.has_directives
    }

    /// Whether a command of the job, or a variable that it sets, holds `word` in any letter case.
    pub fn mentions(&self, word: &str) -> bool {
        let in_scripts = self.scripts.iter().flat_map(|script| {
            script.marks.simple_commands.iter().map(|span| &script.source.text[span.clone()])
        });
        let calls = self.calls.iter();
        let texts = calls.flat_map(|it| it.words.iter().chain(it.state.exports().map(|it| it.1)));
        let own = texts.filter_map(|text| Some(text.place.as_ref()?.text()));
        in_scripts.chain(own).any(|text| text.to_lowercase().contains(word))
    }

    /// The first command of Slurm's in the script, or else a variable of Slurm's that has no default.
    pub fn use_of_slurm(&self) -> Option<Place> {
        let is_slurms = |call: &&Call| slurm::is_command(call.words[0].file_name());
        let sure = self.calls.iter().filter(|call| call.certainty != Certainty::Alternative);
        let of_variable = || {
            self.scripts.iter().find_map(|script| {
                let (text, comments) = (&script.source.text, &script.marks.comments);
                let mut uses = variable::uses_without_default(text);
                let span = uses.find(|span| !comments.iter().any(|it| it.contains(&span.start)))?;
                Some(script.source.place(span))
            })
        };
        sure.into_iter().find(is_slurms).map(|call| call.place.clone()).or_else(of_variable)
    }

    /// A path in a directive, as seen from where the job is submitted.
    pub fn resolve(&self, path: &str) -> String {
        let mut state = State::default();
        let folder = self.jobs.first().and_then(|job| job.options.get("chdir"));
        state.folder = folder.map_or(String::new(), |it| state.resolve(&it.value));
        state.resolve(path)
    }

    /// The launches that have a launcher.
    pub fn steps(&self) -> impl Iterator<Item = &Launch> {
        self.launches.iter().filter(|launch| launch.launcher != Launcher::None)
    }

    /// The names on the `module` commands before `launch`.
    pub fn modules_before(&self, launch: &Launch) -> impl Iterator<Item = &str> {
        let commands = self.calls[..launch.position].iter().filter(|call| is_module(call));
        commands.flat_map(|call| &call.words[1..]).map(|word| word.value.as_str())
    }

    /// A view with no commands yet. `groups` hold the options for `sbatch`, and `source` their places.
    pub fn of_request(
        original: &'a str,
        source: Rc<Source>,
        groups: Vec<Vec<Text>>,
        is_cut_short: bool,
        context: &CheckContext<'a>,
    ) -> Self {
        let mut view = Self {
            original,
            directives: Directives { end: source.text.len(), ..Directives::read("") },
            source,
            has_directives: groups.iter().any(|group| !group.is_empty()),
            jobs: Vec::new(),
            blanks: Vec::new(),
            unexpanded: Vec::new(),
            script: None,
            scripts: Vec::new(),
            calls: Vec::new(),
            launches: Vec::new(),
            reached: Reached::default(),
            last_state: State::default(),
            unread: Vec::new(),
            exits: false,
            is_cut_short,
        };
        view.read_request(groups, context);
        view
    }

    fn read_request(&mut self, groups: Vec<Vec<Text>>, context: &CheckContext<'a>) {
        for words in groups {
            let (mut options, _) = Options::read(Tool::Sbatch, &words);
            if self.is_cut_short {
                // The last word may have lost its value.
                options.faults.pop();
                options.open = true;
            }
            for given in &mut options.given {
                if holds_variable(&given.value.value) && given.name != "wrap" {
                    self.unexpanded.push((given.name, given.value.clone()));
                } else if placeholder::is_blank(given.name, &given.value.value) {
                    self.blanks.extend(given.value.place.clone());
                } else {
                    continue;
                }
                given.value.value = UNKNOWN.into();
            }
            // The words after a blank or a variable are the rest of it.
            let line_of = |place: &Place| self.source.line_around(place.span.start).start;
            let unexpanded = options.faults.iter().find(|(word, _)| holds_variable(&word.value));
            self.unexpanded.extend(unexpanded.map(|(word, _)| ("", word.clone())));
            let open = self.unexpanded.iter().filter_map(|(_, value)| value.place.as_ref());
            let open: HashSet<usize> = open.chain(&self.blanks).map(line_of).collect();
            options.faults.retain(|(word, _)| {
                word.place.as_ref().is_none_or(|it| !open.contains(&line_of(it)))
            });
            for (source, name) in OPTION_VARIABLES {
                if let Some(value) = context.submitted_from().and_then(|it| it.raw(source)) {
                    options.add(name, Text::new(value));
                }
            }
            let flags: Vec<Text> = context.flags().map(Text::new).collect();
            let (flags, _) = Options::read(Tool::Sbatch, &flags);
            options.given.extend(flags.given);
            options.faults.extend(flags.faults);
            self.jobs.push(SlurmRequest::new(options, context.site));
        }
    }

    /// The variables and the folder with which the job's script starts.
    pub fn initial_state(&self, context: &CheckContext) -> State {
        let mut state = State::default();
        state.per_rank = &PER_RANK;
        if let Some(environment) = context.submitted_from() {
            let is_passed = |name: &&str| {
                (!name.starts_with(variable::PREFIX) || *name == variable::MPI_TYPE)
                    && !name.ends_with("_VISIBLE_DEVICES")
                    && !name.starts_with("BASH_FUNC_")
            };
            for name in environment.names().filter(is_passed) {
                state.export(name, Text::new(environment.raw(name).unwrap_or_default()));
            }
        }
        if let Some(job) = self.job().filter(|job| !job.options.given.is_empty()) {
            job.export_to(&mut state);
            state.folder =
                job.options.get("chdir").map_or(String::new(), |it| state.resolve(&it.value));
        }
        state
    }

    fn read_commands(&mut self, context: &CheckContext<'a>, reader: &ScriptReader) {
        let script = reader.parse(self.source.clone());
        let mut state = self.initial_state(context);
        if self.has_directives {
            state.start_from_spool();
        }
        let trace = reader.run(&script, state, Certainty::Sure);
        (self.script, self.exits, self.unread) = (Some(script), trace.exits, trace.unread);
        self.last_state = trace.state;
        self.add_calls(trace.calls, reader, context);
    }

    /// Follows the batch shell's `calls` into the scripts that they start, and finds the launches.
    pub fn add_calls(
        &mut self,
        calls: Vec<Call>,
        reader: &ScriptReader,
        context: &CheckContext<'a>,
    ) {
        self.read_calls(calls, reader, context, &mut HashSet::new(), 0);
        (self.scripts, self.reached) = (reader.scripts(), reader.reached.take());
        self.is_cut_short |= reader.is_exhausted() || self.scripts.iter().any(|it| it.is_too_long);
    }

    fn read_calls(
        &mut self,
        calls: Vec<Call>,
        reader: &ScriptReader,
        context: &CheckContext<'a>,
        seen: &mut HashSet<String>,
        depth: usize,
    ) {
        for mut call in calls {
            let mut start = Rank::new(&call.words, call.state.clone());
            start.strip_prefixes();
            if depth < DEEPEST
                && !start.in_container
                && !COMMANDS.is_launcher(start.name())
                && let Some((mut inner, _)) = start.run_script(reader, call.certainty)
            {
                for inner in &mut inner.calls {
                    inner.background |= call.background;
                    inner.polls |= call.polls;
                }
                self.unread.append(&mut inner.unread);
                self.read_calls(inner.calls, reader, context, seen, depth + 1);
                continue;
            }
            call.words.clone_from(&start.words);
            let position = self.calls.len();
            let values: Vec<&str> = call.words.iter().map(|word| word.value.as_str()).collect();
            let own = start.state.exports().filter(|(_, it)| it.place.is_some());
            let settings = Vec::from_iter(own.map(|(_, it)| it.value.as_str()));
            let is_contained = start.in_container && COMMANDS.is_launcher(start.name());
            let is_launch = !start.is_utility() && !is_contained;
            if is_launch
                && self.launches.len() < MOST_LAUNCHES
                && seen.insert(format!("{:?} {values:?} {settings:?}", call.place.span))
            {
                self.adopt_request(&start, context);
                let launch = Launch::read(start, &call, position, self.job(), reader);
                self.launches.push(launch);
            }
            self.calls.push(call);
        }
    }

    /// Without directives, an `srun` or `salloc` that names a partition makes the request itself.
    fn adopt_request(&mut self, start: &Rank, context: &CheckContext<'a>) {
        if [SRUN, SALLOC].contains(&start.name())
            && self.jobs.iter().all(|job| job.options.given.is_empty())
            && self.steps().next().is_none()
        {
            let (mut options, _) = Options::read(Tool::Srun, &start.words[1..]);
            if options.has_any(&["partition", "constraint", "qos"]) {
                options.faults.clear();
                self.jobs = vec![SlurmRequest::new(options, context.site)];
            }
        }
    }
}

/// Drops the directives beyond the limits. Returns whether there were any.
fn drop_excess(directives: &mut Directives) -> bool {
    let (mut words, mut bytes) = (0, 0);
    let mut fits = |length: usize| {
        (words, bytes) = (words + 1, bytes + length);
        words <= MOST_DIRECTIVE_WORDS && bytes <= MOST_DIRECTIVE_BYTES
    };
    directives.groups.retain_mut(|group| {
        let is_kept = fits(0);
        group.retain(|word| fits(word.text.len()));
        is_kept
    });
    words > MOST_DIRECTIVE_WORDS || bytes > MOST_DIRECTIVE_BYTES
}

pub fn is_module(call: &Call) -> bool {
    ["module", "ml"].contains(&call.words[0].value.as_str())
}

/// Whether a command only prints its words.
pub fn is_message(command: &str) -> bool {
    matches!(command.split_whitespace().next(), Some("echo" | "printf" | ":"))
}

fn holds_variable(value: &str) -> bool {
    let starts_expansion =
        |rest: &str| rest.starts_with(|c: char| c.is_alphanumeric() || "_{(".contains(c));
    value.split('$').skip(1).any(starts_expansion) || value.contains('`') || value.starts_with("~/")
}
