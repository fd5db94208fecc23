//! The OpenCL calls that the benchmarks need, with sortie's errors. `opencl3` loads the library at run time.

use std::ptr::{null, null_mut};

use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, Device};
use opencl3::error_codes::{self as codes, ClError};
use opencl3::kernel::Kernel;
use opencl3::memory::{self, Buffer, ClMem};
use opencl3::program::Program;
use opencl3::types::{CL_BLOCKING, CL_NON_BLOCKING};

use crate::diagnostic::{Error, OkOrLog, Result};

/// Lists the devices of all platforms. OpenCL reports an empty list as an error, so errors are skipped.
pub fn devices() -> Result<Vec<Device>> {
    let platforms = match opencl3::platform::get_platforms() {
        Err(ClError(codes::DLOPEN_RUNTIME_LOAD_FAILED | codes::DLOPEN_FUNCTION_NOT_AVAILABLE)) => {
            return Err(load_error());
        }
        listed => listed.ok_or_log().unwrap_or_default(),
    };
    let ids = platforms.iter().filter_map(|own| own.get_devices(CL_DEVICE_TYPE_ALL).ok_or_log());
    Ok(ids.flatten().map(Device::new).collect())
}

/// Loads the library again to learn why that fails, since `opencl3` discards the loader's message.
fn load_error() -> Error {
    // SAFETY: `opencl3` has already tried to load this library, and nothing in it is called here.
    let loaded = unsafe { libloading::Library::new("libOpenCL.so.1") };
    let reason = loaded.err().map_or("it lacks clGetPlatformIDs".into(), |error| {
        std::error::Error::source(&error).unwrap_or(&error).to_string()
    });
    error!("OpenCL cannot be loaded on this machine: {reason}")
        .hint("the library comes with the GPU's driver or toolkit; load that module, or name a `--toolchain` that does")
}

fn check<T>(attempt: &str, result: opencl3::Result<T>) -> Result<T> {
    result.map_err(|ClError(status)| {
        let error = error!("OpenCL could not {attempt} (error {status})");
        match status {
            codes::CL_DEVICE_NOT_AVAILABLE
            | codes::CL_MEM_OBJECT_ALLOCATION_FAILURE
            | codes::CL_OUT_OF_RESOURCES => {
                error.hint("the device may be in use, or short of memory")
            }
            codes::CL_OUT_OF_HOST_MEMORY => {
                error.hint("the host may be short of memory; ask for more with `--memory`")
            }
            _ => error,
        }
    })
}

/// A kernel with its arguments set, and the number of work-items to start in all and in each group.
pub struct BoundKernel<'a> {
    kernel: Kernel,
    _arguments: [&'a Buffer<u8>; 2],
    items: usize,
    group: usize,
}

/// Host memory that the driver has pinned, so that the device reaches it directly.
pub struct PinnedMemory<'a> {
    queue: &'a CommandQueue,
    buffer: Buffer<u8>,
    bytes: &'a mut [u8],
}

impl PinnedMemory<'_> {
    pub fn bytes(&mut self) -> &mut [u8] {
        self.bytes
    }
}

impl Drop for PinnedMemory<'_> {
    fn drop(&mut self) {
        let start = std::mem::take(&mut self.bytes).as_mut_ptr().cast();
        // SAFETY: `start` came from mapping this buffer, and nothing borrows the memory now.
        unsafe { self.queue.enqueue_unmap_mem_object(self.buffer.get(), start, &[]) }.ok_or_log();
        self.queue.finish().ok_or_log();
    }
}

/// An open device. Every method returns only when the device has finished.
pub struct Session {
    queue: CommandQueue,
    /// A second queue lets a transfer in each direction run at once.
    receive_queue: CommandQueue,
    context: Context,
}

impl Session {
    pub fn open(device: Device) -> Result<Self> {
        let context = check("open the device", Context::from_device(&device))?;
        let queue = || check("make a queue", CommandQueue::create_default(&context, 0));
        Ok(Self { queue: queue()?, receive_queue: queue()?, context })
    }

    pub fn buffer(&self, size: usize) -> Result<Buffer<u8>> {
        self.allocate(memory::CL_MEM_READ_WRITE, size)
    }

    pub fn buffer_of(&self, contents: &[u8]) -> Result<Buffer<u8>> {
        let mut buffer = self.buffer(contents.len())?;
        self.exchange(1, Some((contents, &mut buffer)), None).map(|()| buffer)
    }

    fn allocate(&self, flags: u64, size: usize) -> Result<Buffer<u8>> {
        // SAFETY: no caller's flags make the driver use the host pointer.
        check("allocate memory", unsafe { Buffer::create(&self.context, flags, size, null_mut()) })
    }

    pub fn pinned(&self, size: usize) -> Result<PinnedMemory<'_>> {
        let buffer =
            self.allocate(memory::CL_MEM_READ_WRITE | memory::CL_MEM_ALLOC_HOST_PTR, size)?;
        let (queue, access) = (&self.queue, memory::CL_MAP_READ | memory::CL_MAP_WRITE);
        let mut start = null_mut();
        // SAFETY: the blocking call maps `size` bytes, which are zeroed before Rust may read them.
        let bytes = unsafe {
            let mapped =
                queue.enqueue_map_buffer(&buffer, CL_BLOCKING, access, 0, size, &mut start, &[]);
            check("pin memory", mapped)?;
            start.cast::<u8>().write_bytes(0, size);
            std::slice::from_raw_parts_mut(start.cast(), size)
        };
        Ok(PinnedMemory { queue, buffer, bytes })
    }

    /// The inner error is the compiler's refusal of this source, which some callers expect.
    pub fn compile(&self, source: &str, options: &str) -> Result<Result<Program>> {
        let mut program =
            check("take a kernel", Program::create_from_source(&self.context, source))?;
        let device = self.context.default_device();
        // Without `-w`, some drivers print a count of their warnings.
        let built = program.build(&[device], &format!("-w {options}"));
        if let Err(ClError(codes::CL_BUILD_PROGRAM_FAILURE)) = built {
            let log = program.get_build_log(device).ok_or_log().unwrap_or_default();
            return Ok(Err(Error::new("the driver cannot compile the kernel").quoting(log.trim())));
        }
        check("compile a kernel", built).map(|()| Ok(program))
    }

    pub fn launch(&self, bound: &BoundKernel, times: usize) -> Result<()> {
        let BoundKernel { kernel, items, group, .. } = bound;
        // SAFETY: the caller of `BoundKernel::new` has checked the size, and the buffers are borrowed.
        self.repeat("run a kernel", times, || unsafe {
            self.queue.enqueue_nd_range_kernel(kernel.get(), 1, null(), items, group, &[]).map(drop)
        })
    }

    pub fn read(&self, from: &Buffer<u8>, offset: usize, size: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; size];
        // SAFETY: the call blocks, so `bytes` outlives the copy.
        let read =
            unsafe { self.queue.enqueue_read_buffer(from, CL_BLOCKING, offset, &mut bytes, &[]) };
        check("read the results", read).map(|_| bytes)
    }

    /// Copies to the device, from it, or both at once, `times` over.
    pub fn exchange(
        &self,
        times: usize,
        mut send: Option<(&[u8], &mut Buffer<u8>)>,
        mut receive: Option<(&Buffer<u8>, &mut [u8])>,
    ) -> Result<()> {
        // SAFETY: `repeat` waits for the copies, even after an error, while the slices are borrowed.
        self.repeat("copy memory", times, || unsafe {
            if let Some((from, to)) = &mut send {
                self.queue.enqueue_write_buffer(to, CL_NON_BLOCKING, 0, from, &[])?;
            }
            if let Some((from, to)) = &mut receive {
                self.receive_queue.enqueue_read_buffer(from, CL_NON_BLOCKING, 0, to, &[])?;
            }
            Ok(())
        })
    }

    fn repeat(
        &self,
        attempt: &str,
        times: usize,
        mut enqueue: impl FnMut() -> opencl3::Result<()>,
    ) -> Result<()> {
        let enqueued = (0..times).try_for_each(|_| enqueue());
        // Both queues are started before either is waited for.
        let queues = [&self.queue, &self.receive_queue];
        let (flushed, finished) =
            (queues.map(CommandQueue::flush), queues.map(CommandQueue::finish));
        check(attempt, [enqueued].into_iter().chain(flushed).chain(finished).collect())
    }
}

impl<'a> BoundKernel<'a> {
    /// # Safety
    /// `items` work-items of this kernel must stay inside the buffers, which on a CPU device are
    /// this process's own memory.
    pub unsafe fn new(
        program: &Program,
        name: &str,
        arguments: [&'a Buffer<u8>; 2],
        items: usize,
        group: usize,
    ) -> Result<Self> {
        let kernel = check("find a kernel", Kernel::create(program, name))?;
        for (index, buffer) in (0..).zip(arguments) {
            // SAFETY: the value is the handle of a live buffer, which the call copies.
            check("set an argument", unsafe { kernel.set_arg(index, &buffer.get()) })?;
        }
        Ok(Self { kernel, _arguments: arguments, items, group })
    }
}
