//! Gives the script each signal that Slurm sends to the batch process, and gives it once.
//!
//! Slurm signals either the batch process alone, as for `--signal=B:USR1`, or all the job's processes.
//! The two look the same to the monitor, and a trap that runs twice may submit a job twice. So the
//! monitor has a second child, which tells whether it got the signal too.

use std::collections::HashMap;
use std::io::{self, PipeReader, Read};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use libc::c_int;
use signal_hook::iterator::Signals;

use super::log_copy::LogCopy;
use crate::diagnostic::{OkOrLog, Result};
use crate::record::AttemptNotes;
use crate::trace::Thread;

/// Slurm signals a job's processes one after another, which takes far less time than this.
const SAME_SIGNAL: Duration = Duration::from_millis(250);

/// Whether the script is sending TERM to its whole group, as `kill 0` does.
static IS_TERM_OWN: AtomicBool = AtomicBool::new(false);

/// Keeps the next TERM from counting as an interruption.
pub fn expect_own_term() {
    IS_TERM_OWN.store(true, Ordering::Relaxed);
}

fn passed_on() -> Vec<c_int> {
    use libc::*;
    let named = [
        SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGCONT, SIGTSTP,
        SIGURG, SIGXCPU, SIGXFSZ, SIGVTALRM, SIGPROF, SIGWINCH, SIGIO, SIGPWR,
    ];
    named.into_iter().chain(SIGRTMIN()..=SIGRTMAX()).collect()
}

/// The signals that this process has got, and those that its second child has.
pub struct SignalRelay {
    signals: Signals,
    of_child: PipeReader,
}

impl SignalRelay {
    /// Must be called while this process has one thread.
    pub fn start() -> Result<Self> {
        let ((of_child, writer), numbers) = (io::pipe()?, passed_on());
        rustix::io::ioctl_fionbio(&of_child, true).map_err(io::Error::from)?;
        // SAFETY: this process has one thread, and the child makes only plain system calls on memory
        // of its own.
        unsafe {
            if libc::fork() == 0 {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                let (mut set, mut signal) = (std::mem::zeroed(), 0);
                numbers.iter().for_each(|number| _ = libc::sigaddset(&mut set, *number));
                libc::sigprocmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
                while libc::sigwait(&set, &mut signal) == 0 {
                    libc::write(writer.as_raw_fd(), [signal as u8].as_ptr().cast(), 1);
                }
                libc::_exit(0);
            }
        }
        Ok(Self { signals: Signals::new(numbers)?, of_child })
    }

    pub fn pass_on(mut self, script: Thread, log: Arc<LogCopy>, notes: AttemptNotes) {
        std::thread::spawn(move || {
            let mut also_of_child: HashMap<c_int, u32> = HashMap::new();
            for signal in self.signals.forever() {
                // KILL may follow, so what is known is written at once.
                if signal == libc::SIGTERM && !IS_TERM_OWN.swap(false, Ordering::Relaxed) {
                    notes.append("signalled", "");
                    log.hurry();
                }
                // Slurm sends CONT just before TERM, which must not wait for it.
                if signal != libc::SIGCONT {
                    std::thread::sleep(SAME_SIGNAL);
                }
                let mut numbers = [0; 256];
                let length = self.of_child.read(&mut numbers).ok_or_log().unwrap_or(0);
                numbers[..length]
                    .iter()
                    .for_each(|it| *also_of_child.entry((*it).into()).or_default() += 1);
                match also_of_child.get_mut(&signal).filter(|count| **count > 0) {
                    Some(count) => *count -= 1,
                    // SAFETY: this sends a signal, and touches no memory.
                    None => _ = unsafe { libc::kill(script.0, signal) },
                }
            }
        });
    }
}
