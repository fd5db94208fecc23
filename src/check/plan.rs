//! Makes the view that the rules read from a `JobPlan`. Only `before` and `after` are read as bash.

use std::collections::HashMap;
use std::rc::Rc;

use super::bash::{
    Call, Certainty, Place, ScriptEnvironment, ScriptReader, Source, State, Text, UNKNOWN,
};
use super::view::JobView;
use super::{CheckContext, Facts, Outside, ScriptSummary, allow, rules};
use crate::diagnostic::Finding;
use crate::host::{Word, WordPart};
use crate::job::names::PER_RANK;
use crate::job::{JobPlan, Setup};
use crate::slurm::directives;

/// The part of a plan that a finding is about.
#[derive(Debug, Clone, PartialEq)]
pub enum PlanPart {
    /// One of the options for `sbatch`.
    Option(String),
    Variable(String),
    /// A line of `before` or `after`, counted from 1.
    Bash {
        key: &'static str,
        line: usize,
    },
    /// The command, its launch, or the job as a whole.
    Whole,
    /// A file that the job uses, which the finding names.
    OtherFile,
}

/// What the rules find in `plan`, each with the part that it is about.
pub fn plan(plan: &JobPlan, context: &CheckContext) -> (Vec<(Finding, PlanPart)>, ScriptSummary) {
    let outside = Outside::new(context);
    let mut reading = PlanReader {
        context,
        reader: ScriptReader::new(&outside),
        parts: HashMap::new(),
        calls: Vec::new(),
        bash: Vec::new(),
    };
    let view = reading.view(plan, &outside);
    let PlanReader { parts, bash, .. } = reading;
    let facts = Facts::gather(&view, context, outside);
    let mut findings = rules::apply(&view, context.site, &facts);
    bash.iter().for_each(|source| allow::by_comments(source, &mut findings));
    let with_part = |finding: Finding| {
        let line = finding.line.unwrap_or_default();
        let part = match finding.file.as_ref().map(|name| parts.get(name)) {
            None => PlanPart::Whole,
            Some(None) => PlanPart::OtherFile,
            Some(Some(PlanPart::Bash { key, .. })) => PlanPart::Bash { key, line },
            Some(Some(PlanPart::Option(_))) => {
                let option = line.checked_sub(2).and_then(|index| plan.options.get(index));
                option.cloned().map_or(PlanPart::Whole, PlanPart::Option)
            }
            Some(Some(part)) => part.clone(),
        };
        (finding, part)
    };
    (findings.into_iter().map(with_part).collect(), ScriptSummary::of(&view))
}

struct PlanReader<'a, 'r> {
    context: &'a CheckContext<'a>,
    reader: ScriptReader<'r>,
    /// The rules place their findings in sources, so each part gets a source. The key is that source's name.
    parts: HashMap<String, PlanPart>,
    calls: Vec<Call>,
    bash: Vec<Rc<Source>>,
}

impl<'a> PlanReader<'a, '_> {
    fn place(&mut self, part: PlanPart, text: String) -> Place {
        let (name, length) = (format!("<part {}>", self.parts.len()), text.len());
        self.parts.insert(name.clone(), part);
        Source::file(&name, text).place(0..length)
    }

    fn view(&mut self, plan: &JobPlan, host: &dyn ScriptEnvironment) -> JobView<'a> {
        let options = if plan.host.is_batch() { &plan.options[..] } else { &[] };
        // Slurm is shown this header when it is asked whether it would accept the job.
        let text = format!("#!/bin/bash\n{}", directives(options));
        let header = self.place(PlanPart::Option(String::new()), text).source;
        let line_ends = header.text.match_indices('\n').map(|(end, _)| end);
        let lines = line_ends.map(|end| Some(header.place(header.line_around(end + 1))));
        let words = options.iter().zip(lines).map(|(it, place)| Text { place, ..Text::new(it) });
        let mut view =
            JobView::of_request("", Rc::clone(&header), vec![words.collect()], false, self.context);
        let mut state = view.initial_state(self.context);
        state.folder = plan.dir.to_string_lossy().into_owned();
        self.apply(&plan.setup, &mut state, host);
        if let Some(before) = &plan.before {
            let folder = state.folder.clone();
            state = self.run("before", before, state, &mut view);
            state.folder = folder;
        }
        let restart = plan.launch.restart.as_ref().filter(|_| plan.inputs.checkpoint.is_some());
        let certainty = restart.map_or(Certainty::Sure, |_| Certainty::Alternative);
        for command in restart.into_iter().chain([&plan.launch.command]) {
            self.call(&plan.words_to_check(command), &state, certainty);
        }
        if let Some(after) = &plan.after {
            self.run("after", after, state, &mut view);
        }
        view.script = Some(self.reader.parse(header));
        view.add_calls(std::mem::take(&mut self.calls), &self.reader, self.context);
        view
    }

    /// Loads the modules and sets the variables of `setup`. The context's environment has the modules' effects.
    fn apply(&mut self, setup: &Setup, state: &mut State, host: &dyn ScriptEnvironment) {
        for name in setup.modules.inherited.iter().chain(&setup.modules.names) {
            let unload = name.strip_prefix('-').map(|name| ["module", "unload", name]);
            let words = unload.unwrap_or(["module", "load", name]);
            host.after_module(self.call(&words.map(Word::literal), state, Certainty::Sure));
        }
        let search_path = |(name, folders): (&str, &[std::path::PathBuf])| {
            let mut words = Vec::from_iter(folders.iter().map(|folder| Word::path(folder)));
            words.extend(state.get(name).map(|_| Word::parse(&format!("${name}"))));
            (name.to_owned(), Word::join(&words, ":"))
        };
        let paths = Vec::from_iter(setup.search_paths().map(search_path));
        for (name, value) in paths.iter().chain(setup.assignments()) {
            let place = self.place(PlanPart::Variable(name.clone()), format!("{name}={value}"));
            state.export(name, expand(value, state, &place));
        }
    }

    fn call(&mut self, words: &[Word], state: &State, certainty: Certainty) -> &Call {
        let place = self.place(PlanPart::Whole, Word::command_line(words));
        let words = words.iter().map(|word| expand(word, state, &place)).collect();
        let (state, background, piped, polls) = (state.clone(), false, false, false);
        self.calls.push(Call {
            words,
            place,
            state,
            certainty,
            background,
            piped,
            polls,
            gets_loops_input: false,
            handling: Default::default(),
        });
        &self.calls[self.calls.len() - 1]
    }

    /// Follows the bash of the recipe's `key`, and returns the state that it leaves.
    fn run(&mut self, key: &'static str, bash: &str, state: State, view: &mut JobView) -> State {
        let source = self.place(PlanPart::Bash { key, line: 0 }, bash.to_owned()).source;
        let trace = self.reader.run(&self.reader.parse(Rc::clone(&source)), state, Certainty::Sure);
        self.bash.push(source);
        self.calls.extend(trace.calls);
        view.unread.extend(trace.unread);
        trace.state
    }
}

/// The value of `word` in the batch shell.
fn expand(word: &Word, state: &State, place: &Place) -> Text {
    let value = |part: &WordPart| match part {
        WordPart::Text(text) => text.clone(),
        WordPart::Variable { name, default } => {
            let known = state.get(name).map(|text| text.value.clone());
            let known = known.filter(|it| !it.is_empty() || default.is_none());
            known.or(default.clone().filter(|_| !state.open)).unwrap_or(UNKNOWN.into())
        }
    };
    let early = word.variables().find(|name| PER_RANK.contains(name)).map(|name| {
        let (text, name) = (place.text(), format!("${{{name}}}"));
        text.find(&name)
            .map_or(place.clone(), |start| place.source.place(start..start + name.len()))
    });
    Text { value: word.parts().iter().map(value).collect(), place: Some(place.clone()), early }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnostic::Severity;
    use crate::host::Environment;
    use crate::job::tests;

    #[test]
    fn a_plan_and_the_script_rendered_from_it_are_read_alike() {
        let (site, environment) = (tests::site("lumi"), Environment::default());
        let gpus = "nodes = 1; gpus_per_rank = 1";
        let far = r#"["1-7", "9-15", "17-23", "25-31", "33-39", "41-47", "49-55", "57-63"]"#;
        let mut found = Vec::new();
        for (shape, bind, variable, before) in [
            (gpus, "\"auto\"", "A=1", "true\n"),
            (gpus, far, "A=1", "true\n"),
            (gpus, "\"none\"", "ROCR_VISIBLE_DEVICES=$SLURM_LOCALID", "true\n"),
            ("ranks = 4; gpus_per_rank = 0", "\"slurm\"", "A=1", "true\nsrun -N 9 mesh\n"),
        ] {
            let mut job = tests::plan(&site, shape, bind, "heat $CASE", false);
            let (name, value) = variable.split_once('=').unwrap();
            let mut setup = Setup::clone(&job.setup);
            setup.set(name, Word::parse(value));
            job.setup = crate::job::SharedSetup::new(setup);
            job.before = Some(before.into());
            let context = CheckContext {
                site: &site,
                environment: &environment,
                folders: Vec::new(),
                sbatch: &[],
                is_here: false,
                run_folder: Some(&job.dir),
                tries_submission: false,
            };
            let (findings, summary) = plan(&job, &context);
            let read_back = crate::check::script("job.sh", &job.render(), &context);
            let gist = |all: Vec<&Finding>| {
                let serious = all.into_iter().filter(|it| it.severity > Severity::Note);
                std::collections::BTreeSet::from_iter(
                    serious.map(|it| (it.rule.clone(), it.message.clone())),
                )
            };
            assert_eq!(
                gist(findings.iter().map(|it| &it.0).collect()),
                gist(read_back.findings.iter().collect())
            );
            let requests = [&summary, &read_back.reading]
                .map(|it| serde_json::to_value(&it.requests).unwrap());
            assert_eq!(requests[0], requests[1]);
            let ranks = |of: &ScriptSummary| {
                of.launches.iter().find(|it| it.program == "heat").unwrap().ranks
            };
            assert_eq!(ranks(&summary), ranks(&read_back.reading));
            let serious = findings.iter().filter(|it| it.0.severity > Severity::Note);
            found.push(
                Vec::from_iter(serious.map(|(it, part)| format!("{} at {part:?}", it.rule)))
                    .join(", "),
            );
        }
        insta::assert_snapshot!(found.join("\n--\n"));
    }
}
