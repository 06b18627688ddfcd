//! Ends the process with one message when a device takes it down.
//!
//! ggml cannot go on after an error in a device. Left alone, it prints the cause among other
//! lines, starts a debugger for a backtrace, and dumps core. Drivers also throw and crash.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::fmt::Arguments;
use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::api::{Handle, string};

const SIGNALS: [(c_int, &str); 4] = [
    (libc::SIGABRT, "SIGABRT"),
    (libc::SIGSEGV, "SIGSEGV"),
    (libc::SIGBUS, "SIGBUS"),
    (libc::SIGILL, "SIGILL, as when ggml was built for another CPU"),
];
/// Characters kept of ggml's account of an error. CANN's run to pages, and the start says most.
const MOST_TEXT: usize = 600;

/// What ggml has logged as errors, since they were last taken.
static ERRORS: Mutex<String> = Mutex::new(String::new());
/// The devices at work, for a failure on one of ggml's own threads.
static BUSY: Mutex<Vec<&'static str>> = Mutex::new(Vec::new());
static EARLIER_HANDLERS: OnceLock<[libc::sigaction; 4]> = OnceLock::new();

thread_local! {
    static CALLING: Cell<Option<&'static str>> = const { Cell::new(None) };
}

/// Runs `calls`, which are all into ggml, and blames `device` if they do not return.
pub fn watch<T>(device: &'static str, calls: impl FnOnce() -> T) -> T {
    struct Watch {
        device: &'static str,
        outer: Option<&'static str>,
        returned: bool,
    }
    impl Drop for Watch {
        fn drop(&mut self) {
            if !self.returned && !std::thread::panicking() {
                die(self.device, format_args!("it threw an exception. {}", take_errors()));
            }
            CALLING.set(self.outer);
            let mut busy = lock(&BUSY);
            if let Some(place) = busy.iter().position(|&device| device == self.device) {
                busy.remove(place);
            }
        }
    }
    lock(&BUSY).push(device);
    let mut watch = Watch { device, outer: CALLING.replace(Some(device)), returned: false };
    let result = calls();
    watch.returned = true;
    result
}

/// The errors that ggml has logged, on one line.
pub fn take_errors() -> String {
    let text = std::mem::take(&mut *lock(&ERRORS));
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

pub extern "C" fn on_log(level: c_int, text: *const c_char, _: Handle) {
    // SAFETY: ggml passes a C string.
    let text = unsafe { string(text) };
    match level {
        3 => tracing::warn!("ggml: {}", text.trim()),
        4 => {
            let mut errors = lock(&ERRORS);
            let room = MOST_TEXT.saturating_sub(errors.chars().count());
            errors.extend(text.chars().take(room));
        }
        _ => tracing::debug!("ggml: {}", text.trim()),
    }
}

pub extern "C" fn on_abort(message: *const c_char) {
    // SAFETY: ggml passes a C string.
    let message = unsafe { string(message) };
    // It starts with the whole path that a source file had when ggml was built.
    let folders = message.find(": ").and_then(|end| message[..end].rfind('/'));
    let message = message[folders.map_or(0, |last| last + 1)..].trim();
    let device = culprit().unwrap_or("ggml");
    match take_errors() {
        errors if errors.is_empty() => die(device, format_args!("{message}")),
        errors => die(device, format_args!("{errors} ({message})")),
    }
}

/// From now on, a crash while a device is at work gets the same ending.
pub fn catch_crashes() {
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the signature that its flags
    // imply. It allocates nothing and waits for no lock.
    let install = |(signal, _)| unsafe {
        let [mut action, mut earlier] = [std::mem::zeroed::<libc::sigaction>(); 2];
        action.sa_sigaction = on_signal as extern "C" fn(c_int) as usize;
        action.sa_flags = libc::SA_ONSTACK;
        libc::sigaction(signal, &raw const action, &raw mut earlier);
        earlier
    };
    EARLIER_HANDLERS.get_or_init(|| SIGNALS.map(install));
}

extern "C" fn on_signal(signal: c_int) {
    let place = SIGNALS.iter().position(|&(number, _)| number == signal).unwrap_or(0);
    if let Some(device) = culprit() {
        die(device, format_args!("it crashed with {}", SIGNALS[place].1));
    }
    // No device is to blame. On return the fault recurs, and meets the handler that was there.
    // SAFETY: that is an action which the system gave us, and the default is always valid.
    unsafe {
        match EARLIER_HANDLERS.get() {
            Some(earlier) => _ = libc::sigaction(signal, &earlier[place], std::ptr::null_mut()),
            None => _ = libc::signal(signal, libc::SIG_DFL),
        }
        if signal == libc::SIGABRT {
            libc::raise(signal);
        }
    }
}

fn culprit() -> Option<&'static str> {
    CALLING.get().or_else(|| BUSY.try_lock().ok()?.last().copied())
}

fn die(device: &str, cause: Arguments) -> ! {
    static DYING: AtomicBool = AtomicBool::new(false);
    // Each of a device's threads may meet the same fault. One speaks for all.
    while DYING.swap(true, Ordering::SeqCst) {
        std::thread::sleep(std::time::Duration::MAX);
    }
    let mut line = [b'\n'; 2048];
    let mut rest = &mut line[..2047];
    // A longer message is cut short.
    _ = write!(rest, "error: {device} aborted: {cause}");
    let length = 2048 - rest.len();
    // SAFETY: `line` has that many bytes. `_exit` runs no destructor, as one could hang in the
    // driver; the system frees the device's memory and closes the ports.
    unsafe {
        libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), length);
        libc::_exit(1)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
