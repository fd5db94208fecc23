//! Reads what the kernel tells of a process. Any process may end meanwhile, so a failure is no error.

use std::io::Read;
use std::os::unix::fs::DirEntryExt;

use super::{Environment, words_ended_by_nul};

/// The flags of `stat` for a kernel thread, and for a process that has forked and started no program.
const KERNEL_THREAD: u64 = 0x0020_0000;
const FORKED_ONLY: u64 = 0x40;

/// A process's line of `/proc/PID/stat`. The times are in ticks of the kernel's clock.
#[derive(Debug, Clone, Default)]
pub struct Stat {
    /// Its program's name, cut to 15 bytes.
    pub name: String,
    pub state: char,
    pub parent: i32,
    pub session: i32,
    flags: u64,
    pub own_time: u64,
    /// The time of the children that it has waited for, and of theirs.
    pub childrens_time: u64,
    /// The parts of those two times that were spent in the kernel.
    pub system_times: [u64; 2],
    pub started: u64,
}

impl Stat {
    pub fn of(pid: i32) -> Option<Self> {
        let text = read(pid, "stat")?;
        // The name may hold anything, brackets included.
        let (name, rest) = text.split_once('(')?.1.rsplit_once(") ")?;
        let fields = Vec::from_iter(rest.split(' ').take(20));
        let number = |at: usize| fields.get(at)?.parse::<u64>().ok();
        Some(Self {
            name: name.to_owned(),
            state: rest.chars().next()?,
            parent: number(1)? as i32,
            session: number(3)? as i32,
            flags: number(6)?,
            own_time: number(11)? + number(12)?,
            childrens_time: number(13)? + number(14)?,
            system_times: [number(12)?, number(14)?],
            started: number(19)?,
        })
    }

    pub fn is_kernel_thread(&self) -> bool {
        self.flags & KERNEL_THREAD != 0
    }

    /// Whether it may share pages with its parent.
    pub fn is_forked_only(&self) -> bool {
        self.flags & FORKED_ONLY != 0
    }
}

/// The id of each process, with the number of its folder, which differs once the id is reused.
pub fn processes() -> impl Iterator<Item = (i32, u64)> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.ino())))
}

fn read_bytes(path: impl AsRef<std::path::Path>) -> Option<Vec<u8>> {
    // These files give no size, and with this much room most take one call.
    let mut bytes = Vec::with_capacity(4096);
    std::fs::File::open(path).ok()?.take(16 << 20).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// A file of `/proc` or `/sys`.
pub fn read_file(path: impl AsRef<std::path::Path>) -> Option<String> {
    Some(String::from_utf8_lossy(&read_bytes(path)?).into_owned())
}

pub fn read(pid: i32, file: &str) -> Option<String> {
    read_file(format!("/proc/{pid}/{file}"))
}

/// The number at the start of a file.
pub fn read_number(path: impl AsRef<std::path::Path>) -> Option<u64> {
    read_file(path)?.split_whitespace().next()?.parse().ok()
}

/// The number after `key` in a file with a key and a value on each line.
pub fn value(text: &str, key: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix([':', ' ']))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// The variables that its program was started with. Only those of the user's own processes can be read.
pub fn environment(pid: i32) -> Option<Environment> {
    Some(Environment::from_entries(words_ended_by_nul(&read_bytes(format!(
        "/proc/{pid}/environ"
    ))?)))
}

/// Whether it has this process's host name. That fails only where several nodes are emulated on one machine.
pub fn is_on_this_host(pid: i32) -> bool {
    let namespace = |process: &str| std::fs::read_link(format!("/proc/{process}/ns/uts")).ok();
    namespace(&pid.to_string()).is_none_or(|other| Some(other) == namespace("self"))
}

pub fn seconds(ticks: u64) -> f64 {
    ticks as f64 / rustix::param::clock_ticks_per_second() as f64
}
