//! Where a job's script and output files are, or may be, by what Slurm has kept of it.

use std::path::PathBuf;

use super::directives::Directives;
use super::file_pattern::{PatternValues, output_files};
use super::options::{OptionMeaning, Tool};
use super::{JobFacts, JobId, JobPart};

/// A stored command line has lost its quotes, so a path may be this many of its words.
const MOST_WORDS: usize = 8;

/// One of the two streams that a job's script writes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum JobStream {
    Output,
    Error,
}

/// A file that a job may have written.
#[derive(Debug, Clone, PartialEq)]
pub struct OutputCandidate {
    pub path: PathBuf,
    /// What a guess rests on. This is `None` for a path that Slurm has kept.
    pub guessed_from: Option<&'static str>,
    /// Whether the name holds the job's number, so that no other job writes it.
    pub is_unique: bool,
}

impl OutputCandidate {
    pub const COMMAND_LINE: &str = "its command line";
}

/// The job and the stream of a file with Slurm's default name, or with that name ending in `.err`.
pub fn job_of_default_name(name: &str) -> Option<(JobId, JobStream)> {
    let (id, stream) = match name.strip_prefix("slurm-")?.split_once('.')? {
        (id, "out") => (id, JobStream::Output),
        (id, "err") => (id, JobStream::Error),
        _ => return None,
    };
    Some((JobId::parse(id)?, stream))
}

/// The first word of `words`, then the first two, and so on.
fn beginnings(words: &[&str]) -> impl DoubleEndedIterator<Item = String> {
    (1..=words.len().min(MOST_WORDS)).map(|count| words[..count].join(" "))
}

/// Each value of sbatch's option `wanted`, with the index of the word after it. The last comes first.
fn values_of(wanted: &str, words: &[impl AsRef<str>]) -> Vec<(String, usize)> {
    let (mut values, mut at) = (Vec::new(), 0);
    while at < words.len() {
        let arguments = Tool::Sbatch.read(words, at);
        at = arguments.last().map_or(at + 1, |last| last.words.end);
        for argument in arguments {
            match argument.meaning {
                OptionMeaning::Option { name, value } if name == wanted => {
                    values.insert(0, (value, at))
                }
                _ => {}
            }
        }
    }
    values
}

impl JobFacts {
    /// The job whose script this one runs under.
    pub fn with_the_script(&self) -> &Self {
        self.first_component.as_deref().unwrap_or(self)
    }

    fn submitted_words(&self) -> Vec<&str> {
        self.submit_line.iter().flat_map(|line| line.split(' ').skip(1)).collect()
    }

    /// The options that `sbatch` was given before the script, where the accounts have its command line.
    pub fn submitted_options(&self) -> Vec<String> {
        let (words, mut at) = (self.submitted_words(), 0);
        while at < words.len()
            && let Some(last) = Tool::Sbatch.read(&words, at).pop()
            && last.meaning != OptionMeaning::Plain
        {
            at = last.words.end;
        }
        words.into_iter().take(at).map(String::from).collect()
    }

    /// The paths that the script may have had as it was submitted, the likeliest first.
    pub fn script_candidates(&self) -> Vec<PathBuf> {
        if let Some(command) = &self.command {
            let words = Vec::from_iter(command.split(' '));
            let paths = [command.clone()].into_iter().chain(beginnings(&words).rev());
            return paths.map(|path| self.folder.join(path)).collect();
        }
        let words = self.submitted_words();
        if self.is_in_queue || !values_of("wrap", &words).is_empty() {
            return Vec::new();
        }
        let (mut paths, mut at) = (Vec::new(), 0);
        while at < words.len() && paths.len() < MOST_WORDS * MOST_WORDS {
            let Some(last) = Tool::Sbatch.read(&words, at).pop() else { break };
            if last.meaning == OptionMeaning::Plain {
                paths.extend(beginnings(&words[at..]).rev().map(|path| self.folder.join(path)));
            }
            at = last.words.end;
        }
        paths
    }

    /// Whether Slurm has kept the names of the job's files, so that its script need not be read for them.
    pub fn has_kept_output_names(&self) -> bool {
        self.output.is_some()
    }

    /// The files that may hold `stream`, the likeliest first. There are none for an error stream that
    /// goes with the output, nor for a name that depends on what Slurm has not decided yet.
    pub fn output_candidates(
        &self,
        stream: JobStream,
        script: Option<&str>,
    ) -> Vec<OutputCandidate> {
        let (option, kept) = match stream {
            JobStream::Output => ("output", &self.output),
            JobStream::Error => ("error", &self.error),
        };
        let mut patterns: Vec<(Option<String>, Option<&'static str>)> = Vec::new();
        if self.has_kept_output_names() {
            // Slurm 22.05 repeats the output's name for an error stream that has none.
            let kept =
                kept.as_ref().filter(|_| stream == JobStream::Output || self.error != self.output);
            patterns.extend(kept.filter(|it| self.stands_for_default(it)).map(|_| (None, None)));
            patterns.extend(kept.map(|pattern| (Some(pattern.clone()), None)));
        } else {
            let words = self.submitted_words();
            for (first, next) in values_of(option, &words) {
                let value = [&[first.as_str()], &words[next..]].concat();
                patterns.extend(
                    beginnings(&value).map(|it| (Some(it), Some(OutputCandidate::COMMAND_LINE))),
                );
            }
            let directives = Directives::read(script.unwrap_or_default()).groups.swap_remove(0);
            let in_script = values_of(option, &directives).into_iter().next();
            patterns.extend(in_script.map(|(pattern, _)| (Some(pattern), Some("its script"))));
            if stream == JobStream::Output {
                patterns.push((None, Some("Slurm's default name")));
            }
        }
        let mut candidates = Vec::new();
        for (pattern, guessed_from) in patterns {
            let files = |job: &PatternValues| output_files(pattern.as_deref(), &self.folder, job);
            let Some(values) = self.pattern_values() else { break };
            // The nearest other jobs are a later one, and another task of the same array.
            let job_id = values.job_id + 1;
            let others = [(1, 0), (0, 1)].map(|(later, next)| {
                let array = values.array.map(|(array, task)| (array + later, task + next));
                files(&PatternValues { job_id, array, unique_id: Some(""), ..values })
            });
            for path in files(&values) {
                let is_unique = others.iter().all(|other| !other.contains(&path));
                candidates.push(OutputCandidate { path, guessed_from, is_unique });
            }
        }
        candidates
    }

    /// Each version has its own way to show that no name was given. That of 22.05 is wrong for a task.
    fn stands_for_default(&self, pattern: &str) -> bool {
        let usual = if self.id.is_of_array() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        let names = [usual.to_owned(), format!("slurm-{}.out", self.number)];
        names.iter().any(|name| self.folder.join(name) == self.folder.join(pattern))
    }

    fn pattern_values(&self) -> Option<PatternValues<'_>> {
        Some(PatternValues {
            job_id: self.number.min(u32::MAX - 1),
            array: match self.id.part {
                JobPart::Task(task) => Some((self.id.number, task)),
                JobPart::Tasks(_) => return None,
                JobPart::Whole | JobPart::Component(_) => None,
            },
            name: &self.name,
            user: &self.user,
            node: self.first_node.as_deref(),
            restarts: self.restarts,
            unique_id: self.unique_id.as_deref(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn task() -> JobFacts {
        let id = JobId::parse("7_2").unwrap();
        JobFacts { id, number: 9, folder: "/w".into(), name: "a".into(), ..JobFacts::default() }
    }

    fn names(job: &JobFacts, stream: JobStream, script: &str) -> Vec<(String, bool)> {
        let candidates = job.output_candidates(stream, Some(script)).into_iter();
        candidates.map(|it| (it.path.display().to_string(), it.is_unique)).collect()
    }

    #[test]
    fn the_default_name_is_known_in_the_form_of_each_version() {
        for kept in ["/w/slurm-9.out", "/w/slurm-%A_%a.out", "slurm-%A_%a.out"] {
            let job = JobFacts { output: Some(kept.into()), error: Some(kept.into()), ..task() };
            assert_eq!(names(&job, JobStream::Output, "")[0], ("/w/slurm-7_2.out".into(), true));
            assert_eq!(names(&job, JobStream::Error, ""), []);
        }
    }

    #[test]
    fn a_guess_tries_the_command_line_then_the_script_then_the_default() {
        let job = JobFacts { submit_line: Some("sbatch -J x y -Qo %A my.sh".into()), ..task() };
        let script = "#!/bin/sh\n#SBATCH -o old --output=%x-%a -e %j.err\n";
        let expected = [("7", false), ("7 my.sh", false), ("a-2", false), ("slurm-7_2.out", true)];
        let expected = expected.map(|(name, is_unique)| (format!("/w/{name}"), is_unique));
        assert_eq!(names(&job, JobStream::Output, script), expected);
        assert_eq!(names(&job, JobStream::Error, script), [("/w/9.err".into(), true)]);
        assert!(job.script_candidates().contains(&"/w/my.sh".into()));
    }
}
