//! Reads a script that is running, to tell which of its lines started a process, and whether the
//! script deals with that one's failure.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::bash::{
    Call, Certainty, Handling, SOMETHING, ScriptEnvironment, ScriptReader, Source, State, Text,
    UNKNOWN, is_known,
};
use super::commands::COMMANDS;
use super::launch::{mpi_options, srun_options};
use super::outside::LARGEST_WRAPPER;
use super::rank::Rank;
use crate::host::{Environment, files, look};
use crate::slurm::SRUN;

/// Finding a call's line reads the script up to it, so only so many are compared with a message.
const MOST_COMPARED: usize = 500;

/// The commands that a script may run, each with what becomes of its status.
pub struct RunningScript {
    source: Rc<Source>,
    calls: Vec<Call>,
    /// The indices of the calls by their program's name. Those of an unknown program are under "".
    by_name: HashMap<String, Vec<usize>>,
}

/// The place in a script that a process was started from.
#[derive(Debug, Clone, PartialEq)]
pub struct Origin {
    pub file: String,
    pub line: usize,
    /// The command as the script itself has it, before any value is put in.
    pub written: Option<String>,
    /// The script tests the status, or ignores it on purpose.
    pub is_handled: bool,
    /// The script ignores also what fails inside the command.
    pub is_ignored: bool,
    /// A later success from the same line makes up for a failure.
    pub is_retried: bool,
    pub is_in_background: bool,
    pub is_piped: bool,
    /// Its output goes to a command such as `head`.
    pub is_read_in_part: bool,
}

/// The folders whose scripts count as the user's own.
#[derive(Debug, Clone)]
pub struct OwnFolders(pub Vec<PathBuf>);

impl OwnFolders {
    /// A file of the user's elsewhere counts too. Installed software does not, although a job may be
    /// submitted from a home, which also holds conda, Spack and their like.
    pub fn hold(&self, file: &Path) -> bool {
        let Ok(file) = file.canonicalize() else { return false };
        let is_installed = |part: &std::ffi::OsStr| {
            let part = part.to_string_lossy();
            part.starts_with('.') || COMMANDS.launches.installed.has(&part)
        };
        let is_mine =
            file.metadata().is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw())
                && !look::is_of_the_system(&file)
                && !file.iter().any(|part| part == "bin");
        let below = self.0.iter().filter_map(|folder| file.strip_prefix(folder).ok());
        below
            .chain(is_mine.then_some(&*file))
            .any(|path| !path.parent().is_some_and(|folders| folders.iter().any(is_installed)))
    }
}

/// Gives the reader the user's own sourced files.
struct SourcedFiles<'a> {
    start: &'a Path,
    own: &'a OwnFolders,
}

impl ScriptEnvironment for SourcedFiles<'_> {
    fn script(&self, path: &str) -> Option<Rc<Source>> {
        let file = Some(self.start.join(path)).filter(|file| self.own.hold(file))?;
        Some(Source::file(path, files::read_text(&file, LARGEST_WRAPPER).ok()?))
    }

    fn after_module(&self, _: &Call) -> Option<Environment> {
        None
    }
}

/// How a shell was started on a script.
#[derive(Default)]
pub struct ScriptStart {
    /// What messages call the script.
    pub name: String,
    pub text: String,
    pub arguments: Vec<String>,
    pub environment: Environment,
    pub folder: PathBuf,
}

impl RunningScript {
    pub fn read(start: &ScriptStart, own: &OwnFolders) -> Self {
        let sourced = SourcedFiles { start: &start.folder, own };
        let reader = ScriptReader::new(&sourced);
        let mut state = State::default();
        for name in start.environment.names() {
            state.export(name, Text::new(start.environment.raw(name).unwrap_or_default()));
        }
        let state = state.child(&Vec::from_iter(start.arguments.iter().map(Text::new)));
        let source = Source::file(&start.name, start.text.clone());
        let calls = reader.run(&reader.parse(source.clone()), state, Certainty::Sure).calls;
        let mut by_name: HashMap<String, Vec<usize>> = HashMap::new();
        for (index, call) in calls.iter().enumerate() {
            let name = Some(call.words[0].file_name()).filter(|name| is_known(name));
            by_name.entry(name.unwrap_or_default().to_owned()).or_default().push(index);
        }
        Self { source, calls, by_name }
    }

    /// The origin of a process with these `words`, which `earlier` processes had before it.
    pub fn origin_of(&self, words: &[String], earlier: usize) -> Option<Origin> {
        let name = words.first()?.rsplit('/').next()?;
        let named = [name, ""].into_iter().filter_map(|name| self.by_name.get(name)).flatten();
        let scored =
            Vec::from_iter(named.filter_map(|at| Some((fit(&self.calls[*at], words)?, *at))));
        let best = scored.iter().map(|(score, _)| *score).max()?;
        let mut equals = Vec::from_iter(scored.iter().filter(|it| it.0 == best).map(|it| it.1));
        equals.sort_unstable();
        let (chosen, later) = equals[earlier.min(equals.len() - 1)..].split_first()?;
        let origin = self.origin(*chosen);
        // A line that may not have run proves nothing of one like it that is not handled.
        let is_in_doubt = origin.is_handled && self.calls[*chosen].certainty != Certainty::Sure;
        let mut others = later.iter().filter(|_| is_in_doubt).map(|at| self.origin(*at));
        Some(others.find(|other| !other.is_handled).unwrap_or(origin))
    }

    /// The call of the program `name` that is nearest to `line`, or a call on that line whose program is
    /// unknown. Shells count lines loosely inside `eval`, a substitution or a sourced file.
    pub fn origin_of_program(&self, name: &str, line: Option<usize>) -> Option<Origin> {
        let of =
            |key: &str| self.by_name.get(key).into_iter().flatten().copied().take(MOST_COMPARED);
        let named = of(name.rsplit('/').next()?)
            .filter(|at| self.calls[*at].words[0].value == name && does_work(&self.calls[*at]));
        let nearest =
            named.map(|at| self.origin(at)).min_by_key(|it| it.line.abs_diff(line.unwrap_or(0)));
        nearest
            .or_else(|| of("").map(|at| self.origin(at)).find(|origin| Some(origin.line) == line))
    }

    /// The launch on `line` that the shell could not start. `subject` is what the shell's message
    /// names: the program, or the file of a redirection.
    pub fn unstarted_on(&self, line: usize, subject: &str) -> Option<Origin> {
        let text = &self.source.text;
        let start: usize =
            text.split_inclusive('\n').take(line.checked_sub(1)?).map(str::len).sum();
        let span = self.source.line_around(start.min(text.len()));
        let may_be_file = text[span.clone()].contains(['<', '>'])
            && !subject.contains(' ')
            && !COMMANDS.utilities.has(subject);
        let is_meant = |call: &Call| {
            let (own, program) = (&call.place.span, &call.words[0].value);
            // A redirection may stand on a line of its own, after the command's last word.
            let end = own.end + text.get(own.end..).map_or(0, length_of_logical_line);
            Rc::ptr_eq(&call.place.source, &self.source)
                && own.start <= span.end
                && span.start <= end
                && (program == subject || !is_known(program) || may_be_file)
                && does_work(call)
        };
        self.calls.iter().position(is_meant).map(|at| self.origin(at))
    }

    /// Whether `name` stands in the script as a word, or as the end of a path.
    pub fn mentions(&self, name: &str) -> bool {
        let code = self.source.text.lines().filter(|line| !line.trim_start().starts_with('#'));
        let is_apart = |c: char| c.is_whitespace() || "/;&|()`'\"=".contains(c);
        code.flat_map(|line| line.split(is_apart)).any(|word| word == name)
    }

    fn origin(&self, index: usize) -> Origin {
        let call = &self.calls[index];
        let location = call.place.location();
        let is_handled = match call.handling {
            Handling::None | Handling::Retried | Handling::IfReaderLeaves => false,
            Handling::IfAwaited(job) => self.calls[index..].iter().any(|it| tests_job(it, job)),
            Handling::Tested | Handling::PartsTested | Handling::Ignored => true,
        };
        Origin {
            written: Rc::ptr_eq(&call.place.source, &self.source)
                .then(|| call.place.text().to_owned()),
            is_read_in_part: call.handling == Handling::IfReaderLeaves,
            file: location.file,
            line: location.line,
            is_handled,
            is_ignored: call.handling == Handling::Ignored,
            is_retried: call.handling == Handling::Retried,
            is_in_background: call.background,
            is_piped: call.piped,
        }
    }
}

fn does_work(call: &Call) -> bool {
    is_launch(&Vec::from_iter(call.words.iter().map(|word| word.value.clone())))
}

/// The bytes up to the first line break that no backslash continues.
fn length_of_logical_line(text: &str) -> usize {
    let mut breaks = text.match_indices('\n').map(|(at, _)| at);
    breaks.find(|at| !text[..*at].ends_with('\\')).unwrap_or(text.len())
}

/// Whether `call` is a `wait` that tests the status of the background job `job`, or may do so. Of several
/// jobs, `wait` gives only the status of the last, unless it has `-n`.
fn tests_job(call: &Call, job: usize) -> bool {
    let operands = &call.words[1..];
    let takes_any = operands.iter().any(|word| word.value == "-n");
    let is_list = || ["[@]", "[*]", "$(", "`"].iter().any(|sign| call.place.text().contains(sign));
    let names_job = |word: &Text| match word.value.strip_prefix(SOMETHING).map(str::parse::<usize>)
    {
        Some(Ok(number)) => number == job,
        _ => takes_any || !is_list(),
    };
    call.words[0].value == "wait"
        && !matches!(call.handling, Handling::None | Handling::IfAwaited(_))
        && if takes_any {
            operands.iter().any(names_job)
        } else {
            operands.last().is_some_and(names_job)
        }
}

/// How well `call` fits a process with `words`: whether it can be just that, and how many words
/// the two share. A call of an unknown program fits only in the first way.
fn fit(call: &Call, words: &[String]) -> Option<(bool, usize)> {
    let written = Vec::from_iter(call.words.iter().map(|word| word.value.as_str())).join(" ");
    let (actual, mut pieces) = (words.join(" "), written.split([UNKNOWN, SOMETHING]));
    let first = pieces.next().unwrap_or_default();
    let is_whole = match pieces.next_back() {
        None => actual == first,
        // Unknown text may be empty, and then takes a space along. A star before it is a pattern.
        Some(last) => (actual.strip_prefix(first.trim_end_matches([' ', '*'])))
            .and_then(|rest| rest.strip_suffix(last.trim_start()))
            .and_then(|rest| {
                let mut pieces = pieces.map(|piece| piece.trim_matches([' ', '*']));
                pieces.try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1))
            })
            .is_some(),
    };
    let shared = call.words.iter().filter(|word| words.contains(&word.value)).count();
    (is_whole || is_known(call.words[0].file_name())).then_some((is_whole, shared))
}

fn without_prefixes(words: &[Text]) -> Rank {
    let mut rank = Rank::new(words, State::default());
    rank.strip_prefixes();
    rank
}

fn texts(words: &[String]) -> Vec<Text> {
    words.iter().map(Text::new).collect()
}

/// Whether a command does the job's work, so that its failure matters. Housekeeping does not.
pub fn is_launch(words: &[String]) -> bool {
    let known = &COMMANDS.launches;
    let command = without_prefixes(&texts(words));
    let Some((_, arguments)) = command.words.split_first() else { return false };
    let is_minor = command.is_utility() || known.minor.has(command.name());
    let line =
        arguments.iter().take(8).fold(command.name().to_owned(), |line, it| line + " " + &it.value);
    (!is_minor || known.runners.is_match(&line)) && !known.questions.is_match(&line)
}

/// The name of the launcher that a command starts with, after prefixes such as `time`.
pub fn launcher_of(words: &[String]) -> Option<String> {
    let command = without_prefixes(&texts(words));
    COMMANDS.is_launcher(command.name()).then(|| command.name().to_owned())
}

/// The words of a command from its program on, and whether that program is in a container.
pub fn program_words(words: &[String]) -> (Vec<String>, bool) {
    let mut command = without_prefixes(&texts(words));
    let mut in_container = command.in_container;
    if COMMANDS.is_launcher(command.name()) {
        let read = if command.name() == SRUN { srun_options } else { mpi_options };
        command = without_prefixes(read(&command.words[1..], &mut State::default()).1);
        in_container |= command.in_container;
    }
    (command.words.into_iter().map(|word| word.value).collect(), in_container)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The origin of the process `command`, which the script has started `earlier` times before.
    fn origin(script: &str, command: &str, earlier: usize) -> Option<Origin> {
        let start = ScriptStart {
            name: "job.sh".into(),
            text: script.into(),
            arguments: vec!["in".into()],
            environment: Environment::from_iter([("APP", "./a")]),
            folder: "/".into(),
        };
        let words = Vec::from_iter(command.split(' ').map(str::to_owned));
        RunningScript::read(&start, &OwnFolders(Vec::new())).origin_of(&words, earlier)
    }

    #[test]
    fn a_failure_is_handled_only_where_its_status_decides_something() {
        let handled = [
            "srun ./a in || true",
            "srun ./a in\nstatus=$?\necho \"exit code $status\"\ndate\ncase $status in 3) echo fine;; esac",
            "srun ./a in; status=$?; echo \"exit code $status\"; date; case $status in 3) echo fine;; esac",
            "have=$(srun ./a in)\nif [ -z \"$have\" ]; then echo none; fi",
            "if [ -n \"$(srun ./a in)\" ]; then echo some; fi",
            "check() { local rc=$2; echo; if ((rc > 0)); then echo failed; fi; }\nsrun ./a in\nrc=$?\ncheck a $rc",
            "srun ./a in || srun ./b",
            "srun $APP $1 && srun ./b || echo failed",
            "if srun ./a in; then echo ok; fi",
            "if ! srun ./a in; then echo again; fi",
            "while srun ./a in; do sleep 1; done",
            "try() { for i in 1 2; do \"$@\" && return; done; return 1; }\ntry srun ./a in || echo failed",
            "srun ./a in || exit 1",
            "go() { srun ./a in || return 1; echo more; }\ngo || echo failed",
            "(srun ./a in || exit 0)",
            "srun ./a in\nif [ $? -ne 0 ]; then echo failed; fi",
            "srun ./a in\n(( $? )) && echo failed",
            "srun ./a in\ncase $? in 3) echo more;; esac",
            "srun ./a in\nrc=$?\necho \"it gave $rc\"\nif [[ $rc -eq 3 ]]; then echo more; fi",
            "srun ./a in; rc=$?; ((rc == 3)) && echo more",
            "check() { [ $? = 0 ] || echo failed; }\nsrun ./a in\ncheck",
            "check() { [ $1 = 0 ] || echo failed; }\nsrun ./a in\ncheck $?",
            "go() { srun \"$@\"; }\ngo ./b\ngo ./a in || echo failed",
            "go() { srun ./a in; local rc=$?; rm -f x; return $rc; }\ngo || echo failed",
            "go() { srun ./a in; echo done; }\ngo || true",
            "(cd x && srun ./a in) || echo failed",
            "out=$(srun ./a in) || echo failed",
            "set -o pipefail\nsrun ./a in | tee log || echo failed",
            "srun ./a in | tee log\n[ ${PIPESTATUS[0]} = 0 ] || echo failed",
            "if srun ./a in | grep -q ok; then echo ok; fi",
            "srun ./a in & pid=$!\nwait $pid || echo failed",
            "srun ./a in &\nfor pid in $(jobs -p); do wait $pid || echo failed; done",
            "for x in in out; do srun ./a $x & pids+=($!); done\nfor p in ${pids[@]}; do wait $p || bad=1; done",
            "srun ./a $(ls) || true\nsrun ./b $(ls)",
        ];
        let unhandled = [
            "srun ./a in\necho done",
            "export E=$(srun ./a in) || exit 1",
            "f() { local e=$(srun ./a in); if [ $? -ne 0 ]; then echo failed; fi; }\nf",
            "echo \"$(srun ./a in)\" >>table || exit 1",
            "for i in 1 2 3; do srun ./a in && break; done",
            "go() { srun ./a in || return 1; }\ngo",
            "go() { srun ./a in || exit 1; }\ngo & wait",
            "die() { echo \"$1\"; exit 1; }\n(srun ./a in || die no)",
            "{ if ! srun ./a in; then echo failed; exit 1; fi; } | tee log",
            "go() { srun ./a in; rc=$?; echo; if [ $rc != 0 ]; then return $rc; fi; echo; }\ngo",
            "log() { echo \"$1\"; }\nsrun ./a in\nlog \"status $?\"",
            "log() { [ -z \"$1\" ] || echo \"$2\"; }\nsrun ./a in\nlog x $?",
            "log() { echo \"$*\"; }\nsrun ./a in\nrc=$?\nlog \"status $rc\"",
            "srun ./a in && echo ok\necho done",
            "srun ./a in\necho \"status $?\"",
            "srun ./a in\nrc=$?\necho \"status $rc\"",
            "srun ./a in\nrc=$?\nsrun ./b\nrc=$?\n[ $rc = 0 ] || exit 1",
            "srun ./a in\necho done\n[ $? = 0 ] || exit 1",
            "srun ./b || srun ./a in\necho done",
            "if [ -e x ]; then srun ./a in; fi\necho done",
            "while read x; do srun ./a $x; done <list || exit 1",
            "go() { srun ./a in; echo done; }\ngo || exit 1",
            "go() { srun \"$@\"; }\ngo ./b || true\ngo ./a in\necho done",
            "srun ./a in | tee log || exit 1",
            "srun ./a in | tee log\n[ $? = 0 ] || exit 1",
            "srun ./a in &\nwait || exit 1",
            "srun ./a in & a=$!\nsrun ./b & b=$!\nwait $a $b || exit 1",
            "for x in in out; do srun ./a $x & pids+=($!); done\nwait \"${pids[@]}\" || exit 1",
            "for x in in out; do srun ./a $x & pids=\"$pids $!\"; done\nwait $pids || exit 1",
            "srun ./a in &\nsrun ./b &\nwait $(jobs -p) || exit 1",
            "srun ./a in &\nsrun ./b &\nwait $! || exit 1\nwait",
            "trap 'echo failed' ERR\nsrun ./a in\necho done",
            "if [ -e x ]; then srun ./a in || true; else srun ./a in; fi\necho done",
            "eval \"$(sed -n 1p list)\"\necho done",
        ];
        for (scripts, expected) in [(&handled[..], true), (&unhandled[..], false)] {
            for script in scripts {
                let found = origin(script, "srun ./a in", 0).map(|it| it.is_handled);
                assert_eq!(found, Some(expected), "{script}");
            }
        }
    }

    #[test]
    fn equal_commands_are_told_apart_by_their_order() {
        let script = "./a || true\n./a || ./a\necho done";
        let found = [0, 1, 2, 9].map(|earlier| origin(script, "./a", earlier).unwrap());
        assert_eq!(
            found.map(|it| (it.line, it.is_handled)),
            [(1, true), (2, true), (2, false), (2, false)]
        );
        assert_eq!(origin(script, "./b", 0), None);
    }

    #[test]
    fn housekeeping_is_no_launch() {
        let is_launch = |line: &str| is_launch(&Vec::from_iter(line.split(' ').map(str::to_owned)));
        for line in ["./a", "timeout 5 python x.py", "srun hostname", "perl x.pl"] {
            assert!(is_launch(line), "{line}");
        }
        for line in
            ["grep -q x log", "env X=1 mkdir a", "nvcc --version", "python3 -m pip list", "lfs df"]
        {
            assert!(!is_launch(line), "{line}");
        }
    }
}
