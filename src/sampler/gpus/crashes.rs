//! Keeps a crash in a driver's library from ending the sampler, which also measures the CPU and the memory.

use std::ffi::c_int;

/// From now on, any thread but the first stops for good where it crashes, as if the library hung.
pub fn confine_to_threads() {
    for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT] {
        // SAFETY: zeroes are a valid action, and the handler makes only calls that a handler may.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = stop_thread as extern "C" fn(c_int) as usize;
            action.sa_flags = libc::SA_ONSTACK;
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
}

extern "C" fn stop_thread(signal: c_int) {
    // SAFETY: these calls are safe in a handler, and touch no memory.
    unsafe {
        while rustix::thread::gettid() != rustix::process::getpid() {
            libc::pause();
        }
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
