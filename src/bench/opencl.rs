//! The few calls of OpenCL 1.2 that the benchmarks need, bound at run time.

use std::ffi::{CString, c_char, c_void};
use std::ptr::{null, null_mut};

use crate::diagnostic::{Error, Result};

const LIBRARY: &str = "libOpenCL.so.1";

const ALL_DEVICE_TYPES: u64 = 0xFFFF_FFFF;
const MEM_READ_WRITE: u64 = 1;
const MEM_ALLOC_HOST_PTR: u64 = 1 << 4;
const MAP_READ_AND_WRITE: u64 = 0b11;
const PROGRAM_BUILD_LOG: u32 = 0x1183;
const BUILD_PROGRAM_FAILURE: i32 = -11;
const BLOCKING: u32 = 1;
const NOT_BLOCKING: u32 = 0;

type Handle = *mut c_void;
/// Callbacks, their data, properties and events, none of which is ever given.
type Unused = *const c_void;
type Release = unsafe extern "C" fn(Handle) -> i32;

macro_rules! functions {
    ($($field:ident = $symbol:literal ($($parameter:ty),*) -> $result:ty;)+) => {
        pub struct Api {
            $($field: unsafe extern "C" fn($($parameter),*) -> $result,)+
        }

        impl Api {
            fn bind() -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of CL/cl.h, and the library is never unloaded.
                unsafe {
                    let library = Box::leak(Box::new(libloading::Library::new(LIBRARY)?));
                    Ok(Self { $($field: *library.get($symbol)?,)+ })
                }
            }
        }
    };
}

functions! {
    platforms = "clGetPlatformIDs" (u32, *mut Handle, *mut u32) -> i32;
    devices = "clGetDeviceIDs" (Handle, u64, u32, *mut Handle, *mut u32) -> i32;
    device_info = "clGetDeviceInfo" (Handle, u32, usize, *mut u8, *mut usize) -> i32;
    create_context = "clCreateContext"
        (Unused, u32, *const Handle, Unused, Unused, *mut i32) -> Handle;
    create_queue = "clCreateCommandQueue" (Handle, Handle, u64, *mut i32) -> Handle;
    create_buffer = "clCreateBuffer" (Handle, u64, usize, Unused, *mut i32) -> Handle;
    create_program = "clCreateProgramWithSource"
        (Handle, u32, *const *const u8, *const usize, *mut i32) -> Handle;
    build_program = "clBuildProgram"
        (Handle, u32, *const Handle, *const c_char, Unused, Unused) -> i32;
    build_info = "clGetProgramBuildInfo" (Handle, Handle, u32, usize, *mut u8, *mut usize) -> i32;
    create_kernel = "clCreateKernel" (Handle, *const c_char, *mut i32) -> Handle;
    set_argument = "clSetKernelArg" (Handle, u32, usize, *const Handle) -> i32;
    launch = "clEnqueueNDRangeKernel"
        (Handle, Handle, u32, Unused, *const usize, *const usize, u32, Unused, Unused) -> i32;
    write = "clEnqueueWriteBuffer"
        (Handle, Handle, u32, usize, usize, *const u8, u32, Unused, Unused) -> i32;
    read = "clEnqueueReadBuffer"
        (Handle, Handle, u32, usize, usize, *mut u8, u32, Unused, Unused) -> i32;
    map = "clEnqueueMapBuffer"
        (Handle, Handle, u32, u64, usize, usize, u32, Unused, Unused, *mut i32) -> *mut u8;
    unmap = "clEnqueueUnmapMemObject" (Handle, Handle, *mut u8, u32, Unused, Unused) -> i32;
    flush = "clFlush" (Handle) -> i32;
    finish = "clFinish" (Handle) -> i32;
    release_context = "clReleaseContext" (Handle) -> i32;
    release_queue = "clReleaseCommandQueue" (Handle) -> i32;
    release_buffer = "clReleaseMemObject" (Handle) -> i32;
    release_program = "clReleaseProgram" (Handle) -> i32;
    release_kernel = "clReleaseKernel" (Handle) -> i32;
}

impl Api {
    pub fn load() -> Result<Self> {
        Self::bind().map_err(|error| {
            let reason = std::error::Error::source(&error).unwrap_or(&error);
            Error::new(format!("OpenCL cannot be loaded on this machine: {reason}"))
                .hint("the library comes with the GPU's driver or toolkit; load that module, or name a `--toolchain` that does")
        })
    }

    /// Those of all platforms. OpenCL reports having none as an error.
    pub fn devices(&self) -> Vec<Device<'_>> {
        // SAFETY: each call is given as much room as it is told of.
        let platforms = list(|room, items, count| unsafe { (self.platforms)(room, items, count) });
        let of_platform = |platform| {
            // SAFETY: as above.
            list(|room, items, count| unsafe {
                (self.devices)(platform, ALL_DEVICE_TYPES, room, items, count)
            })
        };
        platforms.into_iter().flat_map(of_platform).map(|id| Device { api: self, id }).collect()
    }
}

fn list(ask: impl Fn(u32, *mut Handle, *mut u32) -> i32) -> Vec<Handle> {
    let mut count = 0;
    ask(0, null_mut(), &mut count);
    let mut items = vec![null_mut(); count as usize];
    if count == 0 || ask(count, items.as_mut_ptr(), null_mut()) != 0 { Vec::new() } else { items }
}

fn answer(ask: impl Fn(usize, *mut u8, *mut usize) -> i32) -> Option<Vec<u8>> {
    let mut size = 0;
    (ask(0, null_mut(), &mut size) == 0).then_some(())?;
    let mut bytes = vec![0; size];
    (ask(size, bytes.as_mut_ptr(), null_mut()) == 0).then_some(bytes)
}

fn text(bytes: Option<Vec<u8>>) -> String {
    String::from_utf8_lossy(&bytes.unwrap_or_default()).trim_end_matches('\0').trim().to_owned()
}

fn check(attempt: &str, status: i32) -> Result<()> {
    let failure = || Error::new(format!("OpenCL could not {attempt} (error {status})"));
    match status {
        0 => Ok(()),
        -2 | -4 | -5 => Err(failure().hint("the device may be in use, or short of memory")),
        -6 => Err(failure().hint("the host may be short of memory; ask for more with `--memory`")),
        _ => Err(failure()),
    }
}

#[derive(Clone, Copy)]
pub struct Device<'a> {
    api: &'a Api,
    id: Handle,
}

impl<'a> Device<'a> {
    /// `None` where the driver does not know the question.
    pub fn bytes(self, question: u32) -> Option<Vec<u8>> {
        // SAFETY: the call is given as much room as it is told of.
        answer(|room, bytes, size| unsafe {
            (self.api.device_info)(self.id, question, room, bytes, size)
        })
    }

    pub fn text(self, question: u32) -> String {
        text(self.bytes(question))
    }

    pub fn number(self, question: u32) -> Option<usize> {
        let bytes = self.bytes(question)?;
        let narrow = bytes[..].try_into().map(|bytes| u32::from_ne_bytes(bytes) as usize);
        narrow.or(bytes[..].try_into().map(usize::from_ne_bytes)).ok()
    }

    pub fn open(self) -> Result<Session<'a>> {
        let Self { api, id } = self;
        // SAFETY: the list of devices has one item, and the context outlives the call.
        let context = Object::create("open the device", api.release_context, |status| unsafe {
            (api.create_context)(null(), 1, &id, null(), null(), status)
        })?;
        let queue = || {
            // SAFETY: both handles are live.
            Object::create("make a queue", api.release_queue, |status| unsafe {
                (api.create_queue)(context.handle, id, 0, status)
            })
        };
        Ok(Session { api, device: id, queue: queue()?, second_queue: queue()?, context })
    }
}

/// Something of OpenCL's, released when it is dropped.
struct Object {
    handle: Handle,
    release: Release,
}

impl Object {
    fn create(attempt: &str, release: Release, make: impl Fn(*mut i32) -> Handle) -> Result<Self> {
        let mut status = 0;
        let handle = make(&mut status);
        check(attempt, status).map(|()| Self { handle, release })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: this holds one reference, and OpenCL keeps what is still in use.
        unsafe { (self.release)(self.handle) };
    }
}

pub struct Buffer(Object);
pub struct Program(Object);

/// A kernel with its arguments and its size.
pub struct Kernel<'a> {
    object: Object,
    _arguments: [&'a Buffer; 2],
    items: usize,
    group: usize,
}

/// Host memory that the driver has pinned, so that the device reaches it directly.
pub struct Pinned<'a> {
    session: &'a Session<'a>,
    buffer: Buffer,
    start: *mut u8,
    size: usize,
}

impl Pinned<'_> {
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: this much is mapped until the drop.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.size) }
    }
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        let Session { api, queue, .. } = self.session;
        // SAFETY: `start` came from mapping this buffer, and nothing borrows it now.
        unsafe {
            (api.unmap)(queue.handle, self.buffer.0.handle, self.start, 0, null(), null());
            (api.finish)(queue.handle);
        }
    }
}

/// An open device. Every method returns only when the device has finished.
pub struct Session<'a> {
    api: &'a Api,
    device: Handle,
    queue: Object,
    /// Lets a transfer in each direction run at once.
    second_queue: Object,
    context: Object,
}

impl Session<'_> {
    pub fn buffer(&self, size: usize) -> Result<Buffer> {
        self.allocate(MEM_READ_WRITE, size)
    }

    pub fn buffer_of(&self, contents: &[u8]) -> Result<Buffer> {
        let buffer = self.buffer(contents.len())?;
        self.exchange(1, Some((contents, &buffer)), None).map(|()| buffer)
    }

    fn allocate(&self, flags: u64, size: usize) -> Result<Buffer> {
        // SAFETY: the context is live.
        let make = |status| unsafe {
            (self.api.create_buffer)(self.context.handle, flags, size, null(), status)
        };
        Object::create("allocate memory", self.api.release_buffer, make).map(Buffer)
    }

    pub fn pinned(&self, size: usize) -> Result<Pinned<'_>> {
        let buffer = self.allocate(MEM_READ_WRITE | MEM_ALLOC_HOST_PTR, size)?;
        let (queue, memory, access) = (self.queue.handle, buffer.0.handle, MAP_READ_AND_WRITE);
        let mut status = 0;
        // SAFETY: both handles are live, and the call blocks.
        let start = unsafe {
            (self.api.map)(queue, memory, BLOCKING, access, 0, size, 0, null(), null(), &mut status)
        };
        check("pin memory", status)?;
        // SAFETY: this much was just mapped. It must be written before Rust may read it.
        unsafe { start.write_bytes(0, size) };
        Ok(Pinned { session: self, buffer, start, size })
    }

    /// The inner error is the compiler's refusal of this source, which some callers expect.
    pub fn compile(&self, source: &str, options: &str) -> Result<Result<Program>> {
        let Self { api, device, context, .. } = self;
        // SAFETY: there is one string, with its length.
        let program = Object::create("take a kernel", api.release_program, |status| unsafe {
            (api.create_program)(context.handle, 1, &source.as_ptr(), &source.len(), status)
        })?;
        // Some drivers print a count of their warnings.
        let options = CString::new(format!("-w {options}")).unwrap_or_default();
        // SAFETY: the list of devices has one item, and without a callback the call blocks.
        let status = unsafe {
            (api.build_program)(program.handle, 1, device, options.as_ptr(), null(), null())
        };
        if status != BUILD_PROGRAM_FAILURE {
            return check("compile a kernel", status).map(|()| Ok(Program(program)));
        }
        // SAFETY: the call is given as much room as it is told of.
        let log = answer(|room, bytes, size| unsafe {
            (api.build_info)(program.handle, *device, PROGRAM_BUILD_LOG, room, bytes, size)
        });
        Ok(Err(Error::new("the driver cannot compile the kernel").quoting(text(log))))
    }

    /// # Safety
    /// `items` work-items of this kernel must stay inside the buffers, which on a CPU device are
    /// this process's own memory.
    pub unsafe fn kernel<'b>(
        &self,
        program: &Program,
        name: &std::ffi::CStr,
        arguments: [&'b Buffer; 2],
        items: usize,
        group: usize,
    ) -> Result<Kernel<'b>> {
        // SAFETY: the program is live.
        let object = Object::create("find a kernel", self.api.release_kernel, |status| unsafe {
            (self.api.create_kernel)(program.0.handle, name.as_ptr(), status)
        })?;
        for (index, Buffer(buffer)) in (0..).zip(arguments) {
            // SAFETY: the value is one handle, which the call copies.
            check("set an argument", unsafe {
                (self.api.set_argument)(object.handle, index, size_of::<Handle>(), &buffer.handle)
            })?;
        }
        Ok(Kernel { object, _arguments: arguments, items, group })
    }

    pub fn launch(&self, kernel: &Kernel, times: usize) -> Result<()> {
        let (queue, Kernel { object, items, group, .. }) = (self.queue.handle, kernel);
        self.repeat("run a kernel", times, || {
            // SAFETY: whoever made the kernel vouched for its size, and its buffers are borrowed.
            [unsafe {
                (self.api.launch)(queue, object.handle, 1, null(), items, group, 0, null(), null())
            }]
        })
    }

    pub fn read(&self, Buffer(from): &Buffer, offset: usize, size: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; size];
        let (queue, to) = (self.queue.handle, bytes.as_mut_ptr());
        // SAFETY: there is room for `size` bytes, and the call blocks.
        let status = unsafe {
            (self.api.read)(queue, from.handle, BLOCKING, offset, size, to, 0, null(), null())
        };
        check("read the results", status).map(|()| bytes)
    }

    /// Copies to the device, from it, or both at once, `times` over.
    pub fn exchange(
        &self,
        times: usize,
        send: Option<(&[u8], &Buffer)>,
        receive: Option<(&Buffer, &mut [u8])>,
    ) -> Result<()> {
        let Api { write, read, .. } = self.api;
        let (out, back) = (self.queue.handle, self.second_queue.handle);
        let receive = receive.map(|(from, to)| (from.0.handle, to.len(), to.as_mut_ptr()));
        // SAFETY: `repeat` waits for the copies, even after an error, while the slices are borrowed.
        self.repeat("copy memory", times, || unsafe {
            [
                send.map_or(0, |(from, Buffer(to))| {
                    let (size, from) = (from.len(), from.as_ptr());
                    write(out, to.handle, NOT_BLOCKING, 0, size, from, 0, null(), null())
                }),
                receive.map_or(0, |(from, size, to)| {
                    read(back, from, NOT_BLOCKING, 0, size, to, 0, null(), null())
                }),
            ]
        })
    }

    fn repeat<const N: usize>(
        &self,
        attempt: &str,
        times: usize,
        enqueue: impl Fn() -> [i32; N],
    ) -> Result<()> {
        let refusal = (0..times).flat_map(|_| enqueue()).find(|status| *status != 0);
        let queues = [self.queue.handle, self.second_queue.handle];
        // SAFETY: the queues are live. Both are started before either is waited for.
        let ends = [self.api.flush, self.api.finish].map(|call| queues.map(|q| unsafe { call(q) }));
        refusal.into_iter().chain(ends.concat()).try_for_each(|status| check(attempt, status))
    }
}
