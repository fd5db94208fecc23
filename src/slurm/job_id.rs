//! The ids by which people and Slurm name a job, a task of an array, or a part of a heterogeneous job.

use std::fmt;

/// Slurm keeps the numbers from here on for its own marks, and some versions read them as "all jobs".
const FIRST_RESERVED: u32 = 0xffff_fff0;

/// An id such as `123`, `123_4`, `123_[5-9%2]` or `123+1`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct JobId {
    pub number: u32,
    pub part: JobPart,
}

/// What follows the number in a job's id.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum JobPart {
    #[default]
    Whole,
    Task(u32),
    /// Tasks that have not started, which Slurm keeps as one job. The text is like `1,5-9:2%3`.
    Tasks(String),
    Component(u32),
}

fn number(text: &str) -> Option<u32> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_digit());
    text.parse().ok().filter(|number| is_plain && *number < FIRST_RESERVED)
}

/// The first index, the last one and the step of each range in `list`.
fn ranges(list: &str) -> Option<Vec<(u32, u32, u32)>> {
    let (list, at_once) = list.split_once('%').unwrap_or((list, "0"));
    number(at_once)?;
    let range = |text: &str| {
        let (bounds, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = bounds.split_once('-').unwrap_or((bounds, bounds));
        Some((number(first)?, number(last)?, number(step)?)).filter(|it| it.0 <= it.1 && it.2 > 0)
    };
    list.split(',').map(range).collect()
}

impl JobId {
    pub fn whole(number: u32) -> Self {
        Self { number, part: JobPart::Whole }
    }

    /// Reads an id. That of a step, such as `123.0` or `123.batch`, gives its job.
    pub fn parse(text: &str) -> Option<Self> {
        let (job, step) = text.split_once('.').unwrap_or((text, "0"));
        if number(step).is_none() && !["batch", "extern", "interactive"].contains(&step) {
            return None;
        }
        let (own, rest) = job.split_at(job.find(['_', '+']).unwrap_or(job.len()));
        let part = match rest.split_at(rest.len().min(1)) {
            ("", _) | ("_", "*") => JobPart::Whole,
            ("+", offset) => JobPart::Component(number(offset)?),
            (_, tasks) => match tasks.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
                Some(list) => ranges(list).map(|_| JobPart::Tasks(list.to_owned()))?,
                None => JobPart::Task(number(tasks)?),
            },
        };
        Some(Self { number: number(own).filter(|own| *own > 0)?, part })
    }

    fn task_ranges(&self) -> Vec<(u32, u32, u32)> {
        match &self.part {
            JobPart::Task(task) => vec![(*task, *task, 1)],
            JobPart::Tasks(list) => ranges(list).unwrap_or_default(),
            JobPart::Whole | JobPart::Component(_) => Vec::new(),
        }
    }

    pub fn is_of_array(&self) -> bool {
        matches!(self.part, JobPart::Task(_) | JobPart::Tasks(_))
    }

    /// Of the components of a heterogeneous job, only the first runs the script.
    pub fn has_a_script(&self) -> bool {
        !matches!(self.part, JobPart::Component(1..))
    }

    /// Whether this id names `job`, or at least one of its tasks.
    pub fn covers(&self, job: &Self) -> bool {
        // A stepped range is compared by its tasks, of which an array has at most a few million.
        let meet = |own: &(u32, u32, u32), other: &(u32, u32, u32)| {
            let mut shared = (own.0.max(other.0)..=own.1.min(other.1)).take(1 << 22);
            shared.any(|task| [own, other].iter().all(|it| (task - it.0).is_multiple_of(it.2)))
        };
        let shares_task = || {
            let others = job.task_ranges();
            self.task_ranges().iter().any(|own| others.iter().any(|other| meet(own, other)))
        };
        self.number == job.number && (self.part == JobPart::Whole || self == job || shares_task())
    }

    /// How many tasks of the array may run at once, where the id says.
    pub fn tasks_at_once(&self) -> Option<u32> {
        let JobPart::Tasks(list) = &self.part else { return None };
        number(list.split_once('%')?.1)
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.part {
            JobPart::Whole => write!(f, "{}", self.number),
            JobPart::Task(task) => write!(f, "{}_{task}", self.number),
            JobPart::Tasks(list) => write!(f, "{}_[{list}]", self.number),
            JobPart::Component(offset) => write!(f, "{}+{offset}", self.number),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_form_and_nothing_else() {
        for text in ["7", "7_0", "7_[1,5-9:2%3]", "7+1"] {
            assert_eq!(JobId::parse(text).unwrap().to_string(), text);
        }
        for text in ["007", "7.0", "7.batch", "7_*"] {
            assert_eq!(JobId::parse(text), Some(JobId::whole(7)), "{text}");
        }
        let others =
            "0 -7 +7 7_ 7+ 7_é 7_[] 7_[3-1] 7_[1-3:0] 7.out 7,8 4294967294 99999999999 a-7";
        for text in others.split(' ').chain([""]) {
            assert_eq!(JobId::parse(text), None, "{text}");
        }
    }

    #[test]
    fn an_id_covers_its_own_tasks_and_components() {
        let covers = |own, other| JobId::parse(own).unwrap().covers(&JobId::parse(other).unwrap());
        assert!(covers("7", "7_3") && covers("7", "7+1") && covers("7_5", "7_[1-9:2%1]"));
        assert!(covers("7_[2-4]", "7_3") && covers("7_[2-4]", "7_[4-8]"));
        assert!(!covers("7", "77") && !covers("7_4", "7_[1-9:2]") && !covers("7_1", "7+1"));
        assert!(!covers("7_1", "7") && !covers("7+0", "7+1"));
    }
}
