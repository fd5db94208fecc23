//! The names that Slurm gives a batch job's output files, from the patterns of `--output` and `--error`.

use std::path::{Path, PathBuf};

/// What `%a` stands for in a job that is no task of an array.
const NO_TASK: u32 = 4_294_967_294;
/// Slurm pads a number to at most this many digits.
const WIDEST: usize = 10;

/// What the letters of a pattern stand for in one batch job.
#[derive(Debug, Clone, Copy, Default)]
pub struct PatternValues<'a> {
    /// The job's own number. Each task of an array has one.
    pub job_id: u32,
    /// The number of the array, and the task's index in it.
    pub array: Option<(u32, u32)>,
    pub name: &'a str,
    pub user: &'a str,
    /// The node that runs the script, once it is known.
    pub node: Option<&'a str>,
    pub restarts: u32,
    /// The id that recent versions give each attempt, such as `s8F5MB6350CG00`.
    pub unique_id: Option<&'a str>,
}

/// The versions of Slurm that read patterns differently, as they were observed.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Release {
    V22_05,
    V24_11,
    V26_05,
}

/// The file that a job in `folder` writes for `pattern`, or for no pattern at all.
///
/// Nearly always that is one path. Where Slurm's versions differ, each one's path is given, the newest
/// first. A path that needs an unknown node or unique id is left out.
pub fn output_files(pattern: Option<&str>, folder: &Path, job: &PatternValues) -> Vec<PathBuf> {
    let Some(pattern) = pattern else {
        return vec![folder.join(match job.array {
            Some((array, task)) => format!("slurm-{array}_{task}.out"),
            None => format!("slurm-{}.out", job.job_id),
        })];
    };
    if pattern.eq_ignore_ascii_case("none") {
        return vec!["/dev/null".into()];
    }
    // Slurm joins the two before it reads the pattern, so a `%` in the folder's name counts too.
    let whole = folder.join(pattern);
    let whole = whole.to_string_lossy();
    let releases = [Release::V26_05, Release::V24_11, Release::V22_05];
    let mut paths = Vec::from_iter(releases.iter().filter_map(|it| expand(&whole, job, *it)));
    paths.dedup();
    paths.into_iter().map(PathBuf::from).collect()
}

fn expand(pattern: &str, job: &PatternValues, release: Release) -> Option<String> {
    // One backslash anywhere switches every `%` off.
    if pattern.contains('\\') {
        let kept = if release < Release::V26_05 { "\\" } else { "" };
        return Some(
            Vec::from_iter(pattern.split(r"\\").map(|it| it.replace('\\', ""))).join(kept),
        );
    }
    let (mut path, mut rest) = (String::new(), pattern);
    while let Some((before, after)) = rest.split_once('%') {
        path += before;
        if let Some(after) = after.strip_prefix('%') {
            path.push('%');
            rest = after;
            continue;
        }
        rest = after.trim_start_matches(|c: char| c.is_ascii_digit());
        let digits = &after[..after.len() - rest.len()];
        let width = if digits.is_empty() { 0 } else { digits.parse().unwrap_or(WIDEST) };
        let number = |number: u32| format!("{number:00$}", width.min(WIDEST));
        let task = job.array.map_or(NO_TASK, |(_, task)| task);
        let letter = rest.chars().next();
        let value = match letter {
            Some('j' | 'J') => number(job.job_id),
            Some('A') => number(job.array.map_or(job.job_id, |(array, _)| array)),
            Some('a') => number(task),
            Some('b') if release >= Release::V24_11 => number(task % 10),
            Some('r') if release >= Release::V26_05 => number(job.restarts),
            Some('S') if release >= Release::V26_05 => job.unique_id?.to_owned(),
            Some('n' | 't') => number(0),
            Some('s') => "batch".to_owned(),
            Some('N') => job.node?.to_owned(),
            Some('u') => job.user.to_owned(),
            Some('x') => job.name.to_owned(),
            None if release >= Release::V26_05 && digits.is_empty() => break,
            Some(other) if release >= Release::V26_05 => format!("%{digits}{other}"),
            _ => {
                // Of a width with no known letter, the older versions keep only the last digit.
                let last = digits.chars().last().filter(|_| release < Release::V26_05);
                path += &last.map_or(format!("%{digits}"), String::from);
                continue;
            }
        };
        path += &value;
        rest = &rest[letter.map_or(0, char::len_utf8)..];
    }
    Some(path + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    const JOB: PatternValues = PatternValues {
        job_id: 5,
        array: None,
        name: "n%j",
        user: "ada",
        node: Some("n3001"),
        restarts: 0,
        unique_id: None,
    };
    const TASK: PatternValues = PatternValues { job_id: 6, array: Some((2, 13)), ..JOB };

    fn names(pattern: &str, job: &PatternValues) -> Vec<String> {
        let paths = output_files(Some(pattern), Path::new("/w"), job);
        paths.iter().map(|it| it.strip_prefix("/w").unwrap().display().to_string()).collect()
    }

    /// These are the files that Slurm 26.05, 24.11 and 22.05 made.
    #[test]
    fn patterns_give_the_files_that_slurm_makes() {
        assert_eq!(names("%j_%J_%A_%a", &JOB), ["5_5_5_4294967294"]);
        assert_eq!(names("%j_%A_%a_%b", &TASK), ["6_2_13_3", "6_2_13_%b"]);
        assert_eq!(names("%x_%u_%N_%n_%t_%s", &JOB), ["n%j_ada_n3001_0_0_batch"]);
        assert_eq!(names("%4j_%12j_%3u_%2n_%03A_%3a", &TASK), ["0006_0000000006_ada_00_002_013"]);
        assert_eq!(
            names("%%j_%%%j_%z_%3z_%%3j_%", &JOB),
            ["%j_%5_%z_%3z_%3j_", "%j_%5_%z_3z_%3j_%"]
        );
        assert_eq!(names("%3%j_%3%%j", &JOB), ["%3%j_%3%5", "35_3%j"]);
        assert_eq!(names("%r_%3", &JOB), ["0_%3", "%r_3"]);
        assert_eq!(names(r"a\%j_\\%j", &JOB), ["a%j_%j", r"a%j_\%j"]);
        assert_eq!(names(r"%j\", &JOB), ["%j"]);
        assert!(names("%N", &PatternValues { node: None, ..JOB }).is_empty());
    }

    #[test]
    fn the_folder_is_part_of_a_pattern_but_not_of_the_default() {
        let file = |pattern, job| output_files(pattern, Path::new("/w%j"), job).remove(0);
        assert_eq!(file(Some("o%j"), &JOB), Path::new("/w5/o5"));
        assert_eq!(file(Some("/o%j"), &JOB), Path::new("/o5"));
        assert_eq!(file(Some("none"), &JOB), Path::new("/dev/null"));
        assert_eq!(file(None, &JOB), Path::new("/w%j/slurm-5.out"));
        assert_eq!(file(None, &TASK), Path::new("/w%j/slurm-2_13.out"));
    }
}
