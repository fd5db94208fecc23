//! Names for this machine and its processes that stay true in a file on shared storage.

use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

pub fn hostname() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The path of sortie's own program. `current_exe` would name the loader when started as `ld.so sortie`.
pub fn own_program() -> std::io::Result<PathBuf> {
    let here = own_program as *const () as usize;
    let file_of = |mapping: &[u8]| {
        let (start, file) = mapping.split_at(memchr::memchr(b'/', mapping)?);
        let (from, to) = str::from_utf8(start).ok()?.split_once(' ')?.0.split_once('-')?;
        let range = usize::from_str_radix(from, 16).ok()?..usize::from_str_radix(to, 16).ok()?;
        range.contains(&here).then(|| PathBuf::from(OsStr::from_bytes(file)))
    };
    let found = fs_err::read("/proc/self/maps")?.split(|byte| *byte == b'\n').find_map(file_of);
    found.ok_or_else(|| std::io::Error::other("/proc/self/maps does not name sortie's own file"))
}

/// The login name of the user with this id.
pub fn user_name(uid: u32) -> Option<String> {
    let (mut entry, mut buffer) =
        (std::mem::MaybeUninit::<libc::passwd>::uninit(), vec![0; 1 << 16]);
    let mut found = std::ptr::null_mut();
    // SAFETY: the pointers are valid for the call, and a result that is not null points into them.
    unsafe {
        libc::getpwuid_r(uid, entry.as_mut_ptr(), buffer.as_mut_ptr(), buffer.len(), &mut found);
        Some(std::ffi::CStr::from_ptr(found.as_ref()?.pw_name).to_string_lossy().into_owned())
    }
}

/// Sixteen hexadecimal digits that no other call returns, on any machine.
pub fn unique_token() -> String {
    format!("{:016x}", RandomState::new().hash_one(std::time::SystemTime::now()))
}

/// Whether `name` has the form of a `unique_token`.
pub fn is_token(name: &str) -> bool {
    name.len() == 16 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Identifies one process, and tells it from a later one with the same number.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    pub host: String,
    pub pid: u32,
    boot: String,
    namespace: String,
    started: Option<u64>,
}

static BOOT: LazyLock<String> = LazyLock::new(|| {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
});

static NAMESPACE: LazyLock<String> = LazyLock::new(|| {
    std::fs::read_link("/proc/self/ns/pid").unwrap_or_default().to_string_lossy().into_owned()
});

impl ProcessId {
    pub fn of(pid: u32) -> Self {
        let (boot, namespace) = (BOOT.clone(), NAMESPACE.clone());
        Self { host: hostname(), pid, boot, namespace, started: start_time(pid) }
    }

    pub fn current() -> Self {
        Self::of(std::process::id())
    }

    /// Returns `None` when the process is on a machine, or in a container, that cannot be seen from here.
    pub fn is_alive(&self) -> Option<bool> {
        if self.boot != *BOOT {
            return (self.host == hostname()).then_some(false);
        }
        (self.namespace == *NAMESPACE)
            .then(|| self.started.is_some() && start_time(self.pid) == self.started)
    }
}

/// The start time in clock ticks since boot, or `None` for a process that has ended. See
/// proc_pid_stat(5).
fn start_time(pid: u32) -> Option<u64> {
    let stat = super::procfs::Stat::of(pid as i32)?;
    (!matches!(stat.state, 'Z' | 'X')).then_some(stat.started)
}
