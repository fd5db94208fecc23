//! Replaces the C library's `statx` in the whole program.
//!
//! Rust's standard library asks for a file's time of birth with all its other facts. Some builds of
//! squashfuse, which mounts container images without setuid, never answer that question.

use std::ffi::{c_char, c_int, c_uint, c_void};

#[unsafe(no_mangle)]
unsafe extern "C" fn statx(
    folder: c_int,
    path: *const c_char,
    flags: c_int,
    wanted: c_uint,
    facts: *mut c_void,
) -> c_int {
    let wanted = wanted & !rustix::fs::StatxFlags::BTIME.bits();
    // SAFETY: the caller's pointers go to the kernel as they came, which is all that libc does.
    unsafe { libc::syscall(libc::SYS_statx, folder, path, flags, wanted, facts) as c_int }
}
