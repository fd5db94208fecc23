//! Waits for a job that sortie did not submit. Only Slurm can tell when that ends.

use std::time::{Duration, Instant};

use crate::diagnostic::{Result, console};
use crate::host::Environment;
use crate::slurm::{Client, JobFacts};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// Slurm's manual asks clients not to call it in a tight loop, and sites limit the rate.
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const MOMENT: Duration = Duration::from_millis(300);

/// Watches one foreign job, a moment at a time, so that its caller can copy the output.
pub struct ForeignFollower {
    client: Client,
    asked: Instant,
    pause: Duration,
}

impl ForeignFollower {
    pub fn new(environment: &Environment) -> Self {
        Self { client: Client::for_jobs(environment), asked: Instant::now(), pause: SHORTEST_PAUSE }
    }

    /// Waits a moment, and says whether the job has started, ended or been requeued since `known`.
    pub fn has_changed(&mut self, known: &JobFacts) -> bool {
        std::thread::sleep(MOMENT);
        if self.asked.elapsed() < self.pause {
            return false;
        }
        let answer: Result<_> = self.client.queued_job(&known.id);
        (self.asked, self.pause) = (Instant::now(), self.pause.mul_f32(1.3).min(LONGEST_PAUSE));
        let has_changed = match answer {
            Ok(Some(job)) => (&job.state, job.restarts) != (&known.state, known.restarts),
            Ok(None) => true,
            Err(_) => {
                console::note_once("Slurm does not answer; sortie keeps asking".into());
                false
            }
        };
        if has_changed {
            self.pause = SHORTEST_PAUSE;
        }
        has_changed
    }
}
