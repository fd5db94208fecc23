//! Asks a real OpenMP runtime where it puts its threads.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::Mutex;

use libloading::Library;

use super::kernel;
use crate::diagnostic::{Error, OkOrLog, Result};
use crate::host::{Environment, Sorting};
use crate::node::CpuSet;

/// The OpenMP runtimes of GCC, LLVM and Intel, which all have GCC's entry points.
const RUNTIMES: [&str; 4] = ["libgomp.so.1", "libomp.so", "libomp.so.5", "libiomp5.so"];

type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
type ThreadNumber = unsafe extern "C" fn() -> c_int;

struct Team {
    thread_number: ThreadNumber,
    found: Mutex<Vec<(c_int, CpuSet)>>,
}

/// The threads that the outermost parallel region is set to have.
pub fn threads(environment: &Environment) -> Option<u32> {
    environment.get("OMP_NUM_THREADS")?.split(',').next()?.trim().parse().ok()
}

/// Returns the affinity of each thread of a parallel region. The runtime may narrow the calling thread's.
pub fn thread_cpus(runtime: Option<&str>) -> Result<Vec<CpuSet>> {
    let names = runtime.map_or(RUNTIMES.to_vec(), |name| vec![name]);
    let missing = |problem: String| {
        Error::new(problem)
            .hint("load your compiler's module, or name its library with --threads=LIBRARY")
    };
    // SAFETY: an OpenMP runtime is made to be loaded into any program.
    let library = names.iter().find_map(|name| unsafe { Library::new(*name) }.ok_or_log());
    let library = library.ok_or_else(|| missing(format!("cannot load {}", names.join(" or "))))?;
    // The runtime's threads outlive the region, so the library is never unloaded.
    let library: &Library = Box::leak(Box::new(library));
    // SAFETY: the types are those of the libgomp ABI and of the OpenMP standard.
    let (parallel, thread_number) =
        unsafe { (library.get::<Parallel>(b"GOMP_parallel"), library.get(b"omp_get_thread_num")) };
    let (Ok(parallel), Ok(thread_number)) = (parallel, thread_number) else {
        return Err(missing("the library is not an OpenMP runtime that sortie can call".into()));
    };
    let team = Team { thread_number: *thread_number, found: Mutex::default() };
    // SAFETY: the call returns when every thread has left `report`, which only shares `team`.
    unsafe { parallel(report, (&raw const team).cast_mut().cast(), 0, 0) };
    let mut found = team.found.into_inner().unwrap_or_default();
    found.order_by_key(|(number, _)| *number);
    Ok(found.into_iter().map(|(_, cpus)| cpus).collect())
}

extern "C" fn report(team: *mut c_void) {
    // SAFETY: `thread_cpus` passes a `Team` that outlives the region.
    let team = unsafe { &*team.cast::<Team>() };
    // SAFETY: it takes no arguments, and this thread is in the runtime's team.
    let number = unsafe { (team.thread_number)() };
    if let (Ok(cpus), Ok(mut found)) = (kernel::affinity(None), team.found.lock()) {
        found.push((number, cpus));
    }
}
