//! Job arrays: the value of `--array`, and the ids of their tasks.

use std::collections::BTreeSet;

use indexmap::IndexMap;

use super::variable;

/// The tasks of an array.
#[derive(Debug, Clone, PartialEq)]
pub struct Array {
    /// Their numbers, in rising order.
    pub tasks: Vec<u32>,
    /// The most that run at one time.
    pub at_once: Option<u32>,
}

/// Why the value of `--array` cannot be used.
#[derive(Debug, PartialEq)]
pub enum ArrayFault {
    Invalid,
    TooLarge,
}

impl Array {
    /// Reads a value such as `0-15:4,20%2`, which may name `most` tasks.
    pub fn parse(value: &str, most: usize) -> Result<Self, ArrayFault> {
        let number = |text: &str| text.trim().parse::<u32>().map_err(|_| ArrayFault::Invalid);
        let (list, at_once) = value.split_once('%').map_or((value, None), |(a, b)| (a, Some(b)));
        let mut tasks = BTreeSet::new();
        for item in list.split(',').filter(|item| !item.is_empty()) {
            let item = item.trim_matches(['[', ']']);
            let (range, step) = item.split_once(':').unwrap_or((item, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last, step) = (number(first)?, number(last)?, number(step)?);
            if last < first || step == 0 {
                return Err(ArrayFault::Invalid);
            }
            tasks.extend((first..=last).step_by(step as usize).take(most + 1));
            if tasks.len() > most {
                return Err(ArrayFault::TooLarge);
            }
        }
        // Slurm takes what it cannot read after the percent sign as no limit.
        let at_once = at_once.and_then(|limit| number(limit.trim_end_matches(']')).ok());
        match tasks.is_empty() {
            true => Err(ArrayFault::Invalid),
            false => Ok(Self { tasks: tasks.into_iter().collect(), at_once }),
        }
    }

    /// The option that asks for this array.
    pub fn option(&self) -> String {
        let limit = self.at_once.map(|most| format!("%{most}")).unwrap_or_default();
        format!("--array={}{limit}", self.ranges())
    }

    fn ranges(&self) -> String {
        let range = |tasks: &[u32]| match tasks {
            [first, .., last] => format!("{first}-{last}"),
            _ => tasks[0].to_string(),
        };
        Vec::from_iter(self.tasks.chunk_by(|a, b| a + 1 == *b).map(range)).join(",")
    }

    /// The variables by which a task finds its share of the work.
    pub fn variables(&self) -> [(&'static str, u32); 4] {
        let steps = BTreeSet::from_iter(self.tasks.windows(2).map(|pair| pair[1] - pair[0]));
        let [first, last] = [self.tasks.first(), self.tasks.last()].map(|it| *it.unwrap_or(&0));
        [
            (variable::ARRAY_TASK_COUNT, self.tasks.len() as u32),
            (variable::ARRAY_TASK_MIN, first),
            (variable::ARRAY_TASK_MAX, last),
            (variable::ARRAY_TASK_STEP, *steps.first().filter(|_| steps.len() == 1).unwrap_or(&1)),
        ]
    }
}

/// The id by which Slurm's commands know the task `number` of the array `job`.
pub fn task_id(job: &str, number: impl std::fmt::Display) -> String {
    format!("{job}_{number}")
}

/// `ids`, with the tasks of each array as one, such as `7_[1-3,9]`. Slurm takes those in one request.
pub(super) fn folded(ids: &[String]) -> Vec<String> {
    let mut jobs: IndexMap<&str, BTreeSet<u32>> = IndexMap::new();
    for id in ids {
        match id.split_once('_').and_then(|(job, task)| Some((job, task.parse().ok()?))) {
            Some((job, task)) => drop(jobs.entry(job).or_default().insert(task)),
            None => drop(jobs.entry(id).or_default()),
        }
    }
    let fold = |(job, tasks): (&str, BTreeSet<u32>)| match Vec::from_iter(tasks) {
        tasks if tasks.is_empty() => job.to_owned(),
        tasks if tasks.len() == 1 => task_id(job, tasks[0]),
        tasks => format!("{job}_[{}]", Array { tasks, at_once: None }.ranges()),
    };
    jobs.into_iter().map(fold).collect()
}

/// The id of the array that `id` is a task of, or else `id` itself.
pub fn job_of_task(id: &str) -> &str {
    id.split_once('_').map_or(id, |(job, _)| job)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_lists_ranges_steps_and_the_limit() {
        let array = Array::parse("7,0-6:3,3,8%2", 10).unwrap();
        assert_eq!((&array.tasks[..], array.at_once), (&[0, 3, 6, 7, 8][..], Some(2)));
        assert_eq!(array.option(), "--array=0,3,6-8%2");
        assert_eq!(Array::parse("0-4294967295", 10), Err(ArrayFault::TooLarge));
        for invalid in ["", "a", "3-1", "1-3:0", "1-", "$N"] {
            assert_eq!(Array::parse(invalid, 10), Err(ArrayFault::Invalid), "{invalid}");
        }
    }
}
