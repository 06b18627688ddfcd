//! Inside a worker.
//!
//! The executable may be jumar, a test, or any program that uses the Rust API. So the worker is
//! entered from the executable's list of initializers, and its `main` never runs.

#![expect(unsafe_code, reason = "an initializer, and foreign calls")]

use std::ffi::{CStr, OsStr, c_void};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::panic::{self, UnwindSafe};
use std::process::{self, Command};
use std::{env, fs};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{DecodeRequest, GREETING, Task, read_line, write_line};
use crate::error::brief;
use crate::still::decode;

/// The environment variable that makes a process a worker.
const MARK: &str = "JUMAR_IMAGE_DECODER";

// SAFETY: the section holds pointers to C functions that the loader calls before `main`. This one
// ignores their arguments, and uses nothing that Rust's runtime sets up.
#[used]
#[unsafe(link_section = ".init_array")]
static ENTRY: extern "C" fn() = enter;

extern "C" fn enter() {
    if env::var_os(MARK).is_some() {
        // It stops serving when the server closes the socket.
        serve().ok();
        // SAFETY: it ends the process, without the exit handlers of a program that never began.
        unsafe { libc::_exit(0) }
    }
}

/// The command that starts a worker.
pub(super) fn command() -> Command {
    // This path works even after the executable has been replaced on disk.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("jumar").arg("--image-decoder").env(MARK, "1");
    if let Some(library) = shared_library() {
        command.env("LD_PRELOAD", library);
    }
    command
}

/// The shared library that this code is in, if it is not in the executable. A worker must then load
/// that library for its initializer to run.
fn shared_library() -> Option<&'static OsStr> {
    let object_at = |address: *const c_void| {
        // SAFETY: all zeros is a valid `Dl_info`, and `dladdr` accepts any address.
        unsafe {
            let mut info = std::mem::zeroed::<libc::Dl_info>();
            (libc::dladdr(address, &raw mut info) != 0).then_some(info)
        }
    };
    // SAFETY: it only reads the vector that the kernel gave to the process.
    let executable = object_at(unsafe { libc::getauxval(libc::AT_PHDR) } as *const c_void)?;
    let ours = object_at(ENTRY as *const c_void)?;
    // SAFETY: the name is a C string that lasts as long as the code that is running here.
    let name = || OsStr::from_bytes(unsafe { CStr::from_ptr(ours.dli_fname) }.to_bytes());
    (ours.dli_fbase != executable.dli_fbase).then(name)
}

fn serve() -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut input, mut output) = (BufReader::new(&socket), &socket);
    // The kernel would otherwise call the process `exe`.
    fs::write("/proc/self/comm", "jumar-decoder").ok();
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    // Printing a panic could load the executable's symbols, which are large.
    panic::set_hook(Box::new(|_| {}));
    let (at_rest, Rlimit { maximum, .. }) = (data_bytes()?, getrlimit(Resource::Data));
    write_line(&mut output, &GREETING)?;
    loop {
        let DecodeRequest { task, file_bytes, memory, seconds } = read_line(&mut input)?;
        let current = at_rest.saturating_add(memory).min(maximum.unwrap_or(u64::MAX));
        setrlimit(Resource::Data, Rlimit { current: Some(current), maximum })?;
        set_alarm(seconds);
        let mut file = vec![0; file_bytes];
        input.read_exact(&mut file)?;
        match task {
            Task::Measure => write_line(&mut output, &contained(|| decode::header(file)))?,
            Task::Decode { orientation, resize: (size, filter) } => {
                let frame =
                    contained(|| Ok(decode::frame(file, orientation)?.resized(size, filter)));
                write_line(&mut output, &frame.as_ref().map(drop))?;
                output.write_all(frame.as_ref().map_or(&[], |frame| frame.pixels()))?;
            }
        }
        set_alarm(0);
        release_memory();
    }
}

/// Runs a decoder, turning its panic into a refusal of the file that caused it.
fn contained<T>(decoder: impl FnOnce() -> Result<T, String> + UnwindSafe) -> Result<T, String> {
    let result = panic::catch_unwind(decoder).unwrap_or_else(|_| Err("it is malformed".into()));
    // Most decoders abort when an allocation fails. One that reports it instead ends the same way.
    if result.is_err() && io::Error::last_os_error().kind() == io::ErrorKind::OutOfMemory {
        process::abort();
    }
    result.map_err(brief)
}

/// What this process already has of the memory that `Resource::Data` limits.
fn data_bytes() -> io::Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmData:")?.strip_suffix("kB"));
    let kib = field.and_then(|kib| kib.trim().parse::<u64>().ok());
    kib.map(|kib| kib << 10).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// Ends the process after so many seconds, or with zero never.
fn set_alarm(seconds: u32) {
    // SAFETY: it only sets a timer.
    unsafe { libc::alarm(seconds) };
}

/// Gives freed memory back to the kernel, and keeps glibc from holding on to large blocks later.
fn release_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the process has one thread, and the setting is valid.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
        libc::malloc_trim(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decoders_panic_becomes_the_files_error() {
        let result = contained::<()>(|| panic!("index out of range"));
        assert_eq!(result.unwrap_err(), "it is malformed");
    }
}
