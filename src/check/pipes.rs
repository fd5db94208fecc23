//! Makes a pipe in a recipe's bash fail with any of its parts, but not because its reader left early.
//!
//! `set -o pipefail` would fail `ls | head -1`, turn `! cat log | grep -q NaN` into a success, and
//! change the scripts that the recipe sources. So each of the recipe's own pipes is checked by itself.

use super::COMMANDS;
use super::bash::{Pipe, Script, Source};
use crate::host::Word;

/// `sortie_pass` is inserted before a reader that may exit early, and returns 241 when it does. That
/// excuses the writer, which need not die of SIGPIPE: Python ends with status 1 or 120.
const FUNCTIONS: &str = r#"sortie_pass() { cat 2>/dev/null || return 241; }
sortie_piped() { # fails with any part of the pipe before it, unless that part's reader had left
    set -- "${PIPESTATUS[@]}"
    while (($# > 1)); do
        [[ $1 == 0 || $1 == 141 || $1 == 241 || $2 == 241 ]] || return "$1"
        shift
    done
    return "$1"
}
"#;

/// Returns `bash` with a check after each pipe, up to where the recipe itself names `pipefail`.
pub fn with_checked_pipes(bash: &str) -> String {
    if bash.lines().all(|line| line.trim().is_empty() || line.trim_start().starts_with('#')) {
        return format!("{bash}:\n");
    }
    check_pipes(&with_checked_negations(bash), |_| true)
}

/// Makes a line such as `! grep -q NaN log` stop the script, as its author means. `set -e` ignores it.
fn with_checked_negations(bash: &str) -> String {
    let mut checked = bash.to_owned();
    if bash.contains('!') && bash.contains("grep") {
        let mut negations = Script::parse(Source::file("", bash.to_owned())).marks.negations;
        negations.retain(|it| bash[it.clone()].split_whitespace().any(|word| word == "grep"));
        let ends: std::collections::BTreeSet<usize> = negations.iter().map(|it| it.end).collect();
        ends.into_iter().rev().for_each(|end| checked.insert_str(end, " || false "));
    }
    checked
}

/// Returns `command` with a check after each pipe in its `bash -c` that filters or logs a program's
/// output.
pub fn command_with_checked_pipes(command: &[Word]) -> Vec<Word> {
    let is_of_program = |parts: &[&str]| {
        let program = |part: &&str| part.split_whitespace().next().unwrap_or_default().to_owned();
        parts.last().map(program).as_deref() == Some("tee")
            || !COMMANDS.utilities.has(&program(&parts[0]))
    };
    let mut checked = command.to_vec();
    for (at, three) in command.windows(3).enumerate() {
        if let [Some(shell), Some(option), Some(bash)] = [0, 1, 2].map(|at| three[at].as_literal())
            && shell.rsplit('/').next() == Some("bash")
            && option.starts_with('-')
            && option.ends_with('c')
        {
            checked[at + 2] = Word::literal(check_pipes(bash, is_of_program));
        }
    }
    checked
}

/// `is_chosen` is given the text of each part of a pipe.
fn check_pipes(bash: &str, is_chosen: impl Fn(&[&str]) -> bool) -> String {
    if !bash.contains('|') {
        return bash.to_owned();
    }
    let script = Script::parse(Source::file("", bash.to_owned()));
    let is_code = |at: &usize| !script.marks.comments.iter().any(|comment| comment.contains(at));
    let pipefail = bash.match_indices("pipefail").map(|(at, _)| at).find(is_code);
    let end = pipefail.or(script.unparsed).unwrap_or(bash.len());
    let pipes = script.marks.pipes.iter().filter(|pipe| {
        pipe.parts[0].start < end
            && is_chosen(&Vec::from_iter(pipe.parts.iter().map(|part| &bash[part.clone()])))
    });
    let mut insertions: Vec<(usize, &str)> =
        pipes.flat_map(|pipe| insertions(pipe, bash)).collect();
    if let (None, Some(unparsed)) = (pipefail, script.unparsed) {
        insertions.push((unparsed, "set -o pipefail; "));
    }
    // The parser may backtrack and so report one pipe twice.
    insertions.sort_unstable();
    insertions.dedup();
    let mut checked = if insertions.is_empty() { String::new() } else { FUNCTIONS.to_owned() };
    let mut copied = 0;
    for (at, text) in insertions {
        checked.extend([&bash[copied..at], text]);
        copied = at;
    }
    checked + &bash[copied..]
}

fn insertions(pipe: &Pipe, bash: &str) -> Vec<(usize, &'static str)> {
    let words: Vec<Vec<&str>> =
        pipe.parts.iter().map(|part| bash[part.clone()].split_whitespace().collect()).collect();
    let runs = |words: &Vec<&str>, program: &str| words.first() == Some(&program);
    let (start, end) = (pipe.parts[0].start, pipe.parts[pipe.parts.len() - 1].end);
    // A condition that greps the text must not depend on the exit status of the text's writer.
    let is_question = pipe.is_condition && words.last().is_some_and(|last| runs(last, "grep"));
    let reads_statuses = bash[end..].lines().take(2).any(|line| line.contains("PIPESTATUS"));
    if is_question || reads_statuses || pipe.is_in_background {
        return Vec::new();
    }
    let leaves_early = |words: &Vec<&str>| {
        let stops = |word: &&str| word.starts_with('-') && word.contains(['q', 'm']);
        runs(words, "head") || (runs(words, "grep") && words.iter().any(stops))
    };
    // `tail -f` ends only when it sees that its own reader has left.
    let follows = words.iter().any(|words| runs(words, "tail"));
    let readers =
        pipe.parts.iter().zip(&words).skip(1).filter(|(_, words)| !follows && leaves_early(words));
    let passes = readers.map(|(part, _)| (part.start, "sortie_pass | "));
    passes.chain([(start, "{ "), (end, "; sortie_piped; } ")]).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::host::{Command, Environment};

    fn run(bash: &str) -> (i32, String) {
        let script = format!("set -e\n{}", with_checked_pipes(&format!("{bash}\n")));
        let shell = Command::new("bash", &Environment::of_this_process()).args(["-c", &script]);
        let output = shell.output(Duration::from_secs(60)).unwrap();
        (output.status, output.stdout)
    }

    #[test]
    fn any_part_of_a_pipe_fails_it() {
        for bash in [
            "(exit 3) | cat; true",
            "echo | (exit 3) | cat # a comment\ntrue",
            "(exit 3) | head -1",
            "(seq 999999; exit 3) | sort | head -1",
            "(echo a; exit 3) |& grep -q a",
            "x=$( (exit 3) | cat); true",
            "x=\"`sh -c 'exit 3' | cat`\"; true",
            "true && time (exit 3) |\n  cat",
            "sh <<E | cat\nexit 3\nE\ntrue",
            "f() { for i in 1; do (exit 3) | cat; done; }; f",
            "if ! false | tee /dev/null; then exit 3; fi",
            "case a in a | b) (exit 3) | cat ;; esac",
            "{ (exit 3) | cat; } | cat",
        ] {
            assert_eq!(run(bash).0, 3, "{bash}");
        }
        assert_eq!(run("! seq 999999 | grep -q 1 # none\ntrue").0, 1);
    }

    #[test]
    fn a_reader_may_leave_early_and_a_recipe_may_handle_its_own_pipes() {
        for bash in [
            "yes 1 | head -1",
            "yes 1 | cat | sed 1q",
            "echo \"$(seq 999999 | head -1)\"",
            "x=$(seq 999999 | head -1); echo $x",
            "python3 -c 'while True: print(1)' | head -n 1",
            "seq 999999 | grep -q 1 && echo 1",
            "if ! echo a | grep -q a; then :; fi; ! grep -q a /dev/null; echo 1",
            "false | cat || echo 1",
            "false | cat\necho ${PIPESTATUS[0]}",
            "set +o pipefail; false | cat; echo 1",
            "false | cat & wait; echo 1",
            "echo 'a | 1' | cut -c5",
            "source <(echo 'false | true; echo 1')",
        ] {
            assert_eq!(run(bash), (0, "1\n".into()), "{bash}");
        }
        assert_eq!(run("# nothing"), (0, String::new()));
    }
}
