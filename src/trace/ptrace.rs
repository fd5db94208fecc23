//! Tracing through ptrace(2), for kernels whose seccomp has no listener that can let a call go on.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::time::Instant;

use super::calls::{Thread, report};
use super::{Observer, TICK, filter};
use crate::diagnostic::Result;
use crate::host::{Command, shell_status};

const OPTIONS: i32 = libc::PTRACE_O_TRACESECCOMP
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEEXEC;
/// The sets of registers, from linux/elf.h.
const NT_PRSTATUS: usize = 1;
const NT_ARM_SYSTEM_CALL: usize = 0x404;
const IS_X86: bool = cfg!(target_arch = "x86_64");
/// The length of `user_regs_struct`, and the indexes there of a call's number, result and arguments.
const REGISTERS: usize = if IS_X86 { 27 } else { 34 };
const NUMBER: usize = if IS_X86 { 15 } else { 8 };
const RESULT: usize = if IS_X86 { 10 } else { 0 };
const ARGUMENTS: [usize; 6] = if IS_X86 { [14, 13, 12, 7, 9, 8] } else { [0, 1, 2, 3, 4, 5] };

pub fn run(
    command: Command,
    started: impl FnOnce(&mut Child) + Send,
    observer: &mut impl Observer,
) -> Result<Option<i32>> {
    // The new process says its id, and takes the filter once the tracer has it.
    let ((ids, id_writer), (gate, gate_writer)) = (io::pipe()?, io::pipe()?);
    let program = filter::program(libc::SECCOMP_RET_TRACE);
    let descriptors = [id_writer.as_raw_fd(), gate.as_raw_fd()];
    let prepare = move || {
        // SAFETY: the parent keeps both open until the process has started.
        let [id_writer, gate] = descriptors.map(|it| unsafe { BorrowedFd::borrow_raw(it) });
        rustix::io::write(id_writer, &rustix::process::getpid().as_raw_pid().to_ne_bytes())?;
        let mut is_traced = [0];
        rustix::io::read(gate, &mut is_traced)?;
        if is_traced != [1] || filter::install(&program, 0).is_err() {
            // SAFETY: it ends this process, which has started nothing.
            unsafe { libc::_exit(1) }
        }
        Ok(())
    };
    // SAFETY: `prepare` makes plain system calls, and its program was allocated before.
    let command = unsafe { command.prepared_by(prepare) };
    std::thread::scope(|scope| {
        // When this thread ends, the kernel lets go of whatever the command has left running.
        let tracer = scope.spawn(move || {
            let mut id = [0; 4];
            io::Read::read_exact(&mut &ids, &mut id).ok()?;
            let id = i32::from_ne_bytes(id);
            let is_traced = request(libc::PTRACE_SEIZE, id, 0, OPTIONS as usize);
            rustix::io::write(&gate_writer, &[u8::from(is_traced)]).ok()?;
            is_traced.then(|| follow(id, observer)).flatten()
        });
        let mut child = command.spawn();
        drop((id_writer, gate));
        child.iter_mut().take(1).zip([started]).for_each(|(child, started)| started(child));
        let status = tracer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let mut child = child?;
        // The tracer has mostly taken the status already.
        let _ = child.try_wait();
        Ok(status)
    })
}

fn request(request: libc::c_uint, id: i32, address: usize, data: usize) -> bool {
    // SAFETY: the callers give a pointer only where the request takes one, and of its type.
    unsafe { libc::syscall(libc::SYS_ptrace, request, id, address, data) == 0 }
}

/// Returns the status of the process `root`, or `None` if it could not take the filter.
fn follow(root: i32, observer: &mut impl Observer) -> Option<i32> {
    let (mut ticked, mut has_filter) = (Instant::now(), false);
    loop {
        let mut status = 0;
        // SAFETY: `status` is a number for the kernel to write.
        let id = unsafe { libc::waitpid(-1, &mut status, libc::__WALL | libc::__WNOTHREAD) };
        match id {
            -1 if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => continue,
            -1 => return has_filter.then_some(128 + libc::SIGKILL),
            _ if libc::WIFSTOPPED(status) => {}
            _ if id == root => {
                return has_filter.then(|| shell_status(ExitStatus::from_raw(status)));
            }
            _ => continue,
        }
        let (signal, event) = (libc::WSTOPSIG(status), status >> 16);
        if event == libc::PTRACE_EVENT_SECCOMP {
            has_filter = true;
            examine(id, observer);
        }
        match event {
            // Ctrl-Z has stopped the process, which must stay stopped.
            libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => {
                request(libc::PTRACE_LISTEN, id, 0, 0)
            }
            0 => request(libc::PTRACE_CONT, id, 0, signal as usize),
            _ => request(libc::PTRACE_CONT, id, 0, 0),
        };
        if ticked.elapsed() >= TICK {
            ticked = Instant::now();
            if !observer.tick() {
                // SAFETY: the process has not been waited for, so the id is still its own.
                unsafe { libc::kill(root, libc::SIGKILL) };
            }
        }
    }
}

fn examine(id: i32, observer: &mut impl Observer) {
    fn transfer<T>(direction: libc::c_uint, id: i32, set: usize, values: &mut [T]) -> bool {
        let mut place =
            libc::iovec { iov_base: values.as_mut_ptr().cast(), iov_len: size_of_val(values) };
        request(direction, id, set, &raw mut place as usize)
    }
    let mut registers = [0u64; REGISTERS];
    if !transfer(libc::PTRACE_GETREGSET, id, NT_PRSTATUS, &mut registers) {
        return;
    }
    let (number, arguments) =
        (registers[NUMBER] as libc::c_long, ARGUMENTS.map(|at| registers[at]));
    if report(observer, Thread(id), number, arguments) {
        return;
    }
    // The kernel skips the call -1, and returns what the register of the result holds.
    registers[RESULT] = -i64::from(libc::EROFS) as u64;
    match IS_X86 {
        true => registers[NUMBER] = u64::MAX,
        false => drop(transfer(libc::PTRACE_SETREGSET, id, NT_ARM_SYSTEM_CALL, &mut [-1i32])),
    }
    transfer(libc::PTRACE_SETREGSET, id, NT_PRSTATUS, &mut registers);
}
