//! The few calls of MPICH's ABI that are needed, found at run time.

#![expect(unsafe_code, reason = "foreign calls")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;

use jumar_graph::{Error, Result};
use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_NOW};

use crate::rank::lock;

/// Debian's name, and the one that all libraries with this ABI share. Open MPI's has another
/// number.
pub const NAMES: [&str; 2] = ["libmpich.so.12", "libmpi.so.12"];

// In this ABI every handle is an `int`.
const WORLD: c_int = 0x4400_0000;
const UINT32: c_int = 0x4c00_043d;
const NO_REQUEST: c_int = 0x2c00_0000;
const ERRORS_RETURN: c_int = 0x5400_0001;
const NO_INFO: c_int = 0x1c00_0000;
const SHARED_MEMORY: c_int = 1;
const ANY_TAG: c_int = -1;
const THREAD_SERIALIZED: c_int = 2;
const MAX_ERROR_STRING: usize = 512;

#[repr(C)]
#[derive(Default)]
struct Status {
    count: [c_int; 2],
    source: c_int,
    tag: c_int,
    error: c_int,
}

type Transfer =
    unsafe extern "C" fn(*mut c_void, c_int, c_int, c_int, c_int, c_int, *mut c_int) -> c_int;

pub struct Calls {
    init_thread: unsafe extern "C" fn(*mut c_int, *mut c_void, c_int, *mut c_int) -> c_int,
    rank: unsafe extern "C" fn(c_int, *mut c_int) -> c_int,
    size: unsafe extern "C" fn(c_int, *mut c_int) -> c_int,
    duplicate: unsafe extern "C" fn(c_int, *mut c_int) -> c_int,
    split: unsafe extern "C" fn(c_int, c_int, c_int, c_int, *mut c_int) -> c_int,
    broadcast: unsafe extern "C" fn(*mut c_void, c_int, c_int, c_int, c_int) -> c_int,
    on_error: unsafe extern "C" fn(c_int, c_int) -> c_int,
    send: Transfer,
    receive: Transfer,
    test: unsafe extern "C" fn(*mut c_int, *mut c_int, *mut Status) -> c_int,
    count: unsafe extern "C" fn(*const Status, c_int, *mut c_int) -> c_int,
    explain: unsafe extern "C" fn(c_int, *mut c_char, *mut c_int) -> c_int,
    abort: unsafe extern "C" fn(c_int, c_int) -> c_int,
    finalize: unsafe extern "C" fn() -> c_int,
}

/// MPI, initialised. Nothing here blocks once the job has begun, so that no lost rank can hold a
/// thread for good.
pub struct Mpi {
    /// Two threads take turns at it. It is `None` once MPI is finalised.
    calls: Mutex<Option<Calls>>,
    pub rank: usize,
    pub ranks: usize,
    /// The first of the ranks that share memory with this one. It tells hosts apart where their
    /// names do not, as with containers.
    pub first_on_host: usize,
    pub work: Channel,
    pub pulse: Channel,
}

/// A communicator of all ranks. Messages in one never meet those in another.
#[derive(Clone, Copy)]
pub struct Channel(c_int);

/// A buffer for one message at a time, to or from one rank.
pub struct Slot {
    mpi: &'static Mpi,
    channel: Channel,
    peer: usize,
    /// MPI's to use until `request` completes.
    buffer: Vec<u32>,
    request: c_int,
}

impl Calls {
    /// Loads the first of `names` that the system has.
    pub fn load(names: &[&str]) -> Result<Self> {
        // Its transports are further libraries, which look for its symbols.
        // SAFETY: these names belong to MPI, whose initialisers are fit to run at any time.
        let open =
            |name: &&str| unsafe { unix::Library::open(Some(*name), RTLD_NOW | RTLD_GLOBAL) };
        let Some(library) = names.iter().find_map(|name| open(name).ok()) else {
            let problem = format!(
                "jumar needs MPICH's library, and cannot load {}; install it (apt install mpich), \
                 or add its folder to LD_LIBRARY_PATH",
                names.join(" or ")
            );
            return Err(Error::at("mpiexec", problem));
        };
        // It is never unloaded, since it has threads and handlers of its own.
        let library = Box::leak(Box::new(library));
        // SAFETY: each field has the type that the MPI standard gives that function.
        unsafe {
            Ok(Self {
                init_thread: find(library, "MPI_Init_thread")?,
                rank: find(library, "MPI_Comm_rank")?,
                size: find(library, "MPI_Comm_size")?,
                duplicate: find(library, "MPI_Comm_dup")?,
                split: find(library, "MPI_Comm_split_type")?,
                broadcast: find(library, "MPI_Bcast")?,
                on_error: find(library, "MPI_Comm_set_errhandler")?,
                send: find(library, "MPI_Isend")?,
                receive: find(library, "MPI_Irecv")?,
                test: find(library, "MPI_Test")?,
                count: find(library, "MPI_Get_count")?,
                explain: find(library, "MPI_Error_string")?,
                abort: find(library, "MPI_Abort")?,
                finalize: find(library, "MPI_Finalize")?,
            })
        }
    }

    /// What the result of a call means.
    fn check(&self, code: c_int) -> Result<(), String> {
        if code == 0 {
            return Ok(());
        }
        let (mut text, mut len) = ([0u8; MAX_ERROR_STRING + 1], 0);
        // SAFETY: the buffer is as long as the ABI requires.
        unsafe { (self.explain)(code, text.as_mut_ptr().cast(), &raw mut len) };
        let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
        // It is a stack of calls, with the cause at the end.
        let cause = text.lines().last().unwrap_or_default();
        Err(cause.split_once(": ").map_or(cause, |(_, cause)| cause).trim().to_owned())
    }
}

/// # Safety
///
/// `T` must be the type of a pointer to the function `name`.
unsafe fn find<T: Copy>(library: &unix::Library, name: &str) -> Result<T> {
    // SAFETY: the caller vouches for the type.
    let symbol = unsafe { library.get::<T>(name) };
    symbol.map(|symbol| *symbol).map_err(|_| Error::at("MPI", format!("its library lacks {name}")))
}

impl Mpi {
    /// Waits for all the ranks to start. A process can do this once.
    pub fn start(calls: Calls) -> Result<Self> {
        let check = |code| calls.check(code).map_err(|problem| Error::at("MPI", problem));
        let (mut granted, mut rank, mut ranks, mut pulse) = (0, 0, 0, 0);
        let (mut host, mut first) = (0, 0);
        // SAFETY: the standard allows null for the arguments, and each result is one `int`.
        unsafe {
            check((calls.init_thread)(
                null_mut(),
                null_mut(),
                THREAD_SERIALIZED,
                &raw mut granted,
            ))?;
            check((calls.on_error)(WORLD, ERRORS_RETURN))?;
            check((calls.rank)(WORLD, &raw mut rank))?;
            check((calls.size)(WORLD, &raw mut ranks))?;
            check((calls.duplicate)(WORLD, &raw mut pulse))?;
            check((calls.split)(WORLD, SHARED_MEMORY, rank, NO_INFO, &raw mut host))?;
            check((calls.rank)(WORLD, &raw mut first))?;
            check((calls.broadcast)((&raw mut first).cast(), 1, UINT32, 0, host))?;
        }
        if granted < THREAD_SERIALIZED {
            return Err(Error::at("MPI", "its library was built without support for threads"));
        }
        let (rank, ranks, calls) = (rank as usize, ranks as usize, Mutex::new(Some(calls)));
        let (work, pulse) = (Channel(WORLD), Channel(pulse));
        Ok(Self { calls, rank, ranks, first_on_host: first as usize, work, pulse })
    }

    /// Leaves a job that is ending well. Every later call fails.
    pub fn finalize(&self) {
        if let Some(calls) = lock(&self.calls).take() {
            // SAFETY: MPI is initialised, and nobody can call it again.
            unsafe { (calls.finalize)() };
        }
    }

    /// Has the launcher end every rank.
    pub fn abort(&self, status: c_int) {
        if let Some(calls) = &*lock(&self.calls) {
            // SAFETY: MPI is initialised, and we hold the lock.
            unsafe { (calls.abort)(WORLD, status) };
        }
    }
}

impl Slot {
    pub fn new(mpi: &'static Mpi, channel: Channel, peer: usize) -> Self {
        Self { mpi, channel, peer, buffer: Vec::new(), request: NO_REQUEST }
    }

    /// Whether [`poll`](Self::poll) has yet to see the end of its message.
    pub fn is_busy(&self) -> bool {
        self.request != NO_REQUEST
    }

    /// Starts sending a copy of `words`.
    pub fn send(&mut self, tag: c_int, words: &[u32]) -> Result<(), String> {
        assert!(!self.is_busy());
        words.clone_into(&mut self.buffer);
        self.begin(|calls| calls.send, tag)
    }

    /// Starts receiving a message of at most `len` words, unless it is busy.
    pub fn listen(&mut self, len: usize) -> Result<(), String> {
        if self.is_busy() {
            return Ok(());
        }
        self.buffer.resize(len, 0);
        self.begin(|calls| calls.receive, ANY_TAG)
    }

    fn begin(&mut self, which: fn(&Calls) -> Transfer, tag: c_int) -> Result<(), String> {
        let calls = lock(&self.mpi.calls);
        let calls = calls.as_ref().ok_or("the job has ended")?;
        let (start, len) = (self.buffer.as_mut_ptr().cast(), self.buffer.len() as c_int);
        let (peer, channel) = (self.peer as c_int, self.channel.0);
        // SAFETY: the buffer is neither touched nor freed while the slot is busy.
        calls.check(unsafe {
            which(calls)(start, len, UINT32, peer, tag, channel, &raw mut self.request)
        })
    }

    /// Lets MPI get on with its work. If that has ended a message, or there was none, gives the
    /// tag and the words, which mean something only for one that was received.
    pub fn poll(&mut self) -> Result<Option<(c_int, &[u32])>, String> {
        let calls = lock(&self.mpi.calls);
        let calls = calls.as_ref().ok_or("the job has ended")?;
        let (mut done, mut status, mut len) = (0, Status::default(), 0);
        // SAFETY: the request is live or null, and each result has the type that the ABI gives it.
        unsafe {
            calls.check((calls.test)(&raw mut self.request, &raw mut done, &raw mut status))?;
            if done == 0 {
                return Ok(None);
            }
            calls.check((calls.count)(&raw const status, UINT32, &raw mut len))?;
        }
        Ok(Some((status.tag, self.buffer.get(..len as usize).unwrap_or_default())))
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.is_busy() {
            std::mem::forget(std::mem::take(&mut self.buffer));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_says_what_to_install() {
        let error = Calls::load(&["libjumar-absent.so.12"]).err().unwrap().to_string();
        assert!(error.contains("libjumar-absent.so.12") && error.contains("apt install mpich"));
    }
}
