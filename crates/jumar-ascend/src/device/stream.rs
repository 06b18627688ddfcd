//! A queue of work on one device, with the memory that the work uses.
//!
//! Copies and launches return at once, and the device is waited for only by a download. A copy
//! overlaps with other work only if its host side is pinned, so all go through one staging buffer.

use std::ops::Range;
use std::ptr::null_mut;
use std::thread::{self, ThreadId};

use jumar_graph::conformance::Observer;

use super::operation::Context;
use super::operator::Operators;
use super::{Cann, Operation, Operator, Outcome, Region, Tensor};

use crate::ffi::{Handle, acl};

/// Enough for the inputs of a full step, so that staging them needs no wait.
pub const STAGING_BYTES: usize = 64 << 20;
/// A wait for longer than this loses the device. HCCL would wait half an hour for a dead rank.
const PATIENCE_MS: i32 = 120_000;

pub struct Stream {
    queue: Queue,
    /// `None` only while the stream is being opened.
    context: Option<Context>,
    operators: Operators,
    staging: Handle,
    /// The bytes at the start of `staging` that queued copies may still use.
    staged: usize,
    observer: Option<Observer>,
}

/// The stream itself and its allocations, which a launch may need while it borrows the context.
struct Queue {
    cann: &'static Cann,
    device: usize,
    handle: Handle,
    /// The latest thread to have selected the device.
    thread: ThreadId,
    allocations: Vec<Region>,
    workspace: Region,
    /// The calls that have been queued since the last wait.
    backlog: usize,
    is_lost: bool,
}

// SAFETY: the runtime lets any thread use a stream, one at a time, once it has selected the
// device. `Stream::enter` does that.
unsafe impl Send for Stream {}

impl Stream {
    /// Opens a stream on a chip that `cann` has found, with so many bytes of `workspace`.
    pub fn open(
        cann: &'static Cann,
        device: usize,
        workspace: usize,
        observer: Option<Observer>,
    ) -> Outcome<Self> {
        cann.select(device)?;
        let mut handle = null_mut();
        // SAFETY: it writes one pointer.
        cann.check("aclrtCreateStream", unsafe { (cann.acl.aclrtCreateStream)(&mut handle) })?;
        let (thread, (allocations, space, backlog, is_lost)) =
            (thread::current().id(), Default::default());
        let queue =
            Queue { cann, device, handle, thread, allocations, workspace: space, backlog, is_lost };
        let (context, operators, staging) = (None, Operators::default(), null_mut());
        let mut stream = Self { queue, context, operators, staging, staged: 0, observer };
        // SAFETY: it writes one pointer.
        let status = unsafe { (cann.acl.aclrtMallocHost)(&mut stream.staging, STAGING_BYTES) };
        cann.check("aclrtMallocHost", status)?;
        stream.context = Some(Context::new(cann, handle)?);
        stream.queue.workspace = stream.queue.malloc(workspace)?;
        Ok(stream)
    }

    /// Must come before any other call on a thread that did not make the latest one.
    pub fn enter(&mut self) -> Outcome {
        let (queue, thread) = (&mut self.queue, thread::current().id());
        if queue.thread != thread {
            queue.cann.select(queue.device).inspect_err(|_| queue.is_lost = true)?;
            queue.thread = thread;
        }
        Ok(())
    }

    pub fn cann(&self) -> &'static Cann {
        self.queue.cann
    }

    /// Whether nothing can run on it any more.
    pub fn is_lost(&self) -> bool {
        self.queue.is_lost
    }

    /// Whether all its work has ended well.
    pub fn is_idle(&self) -> bool {
        self.queue.backlog == 0 && !self.queue.is_lost
    }

    /// The launches that have been queued since the last wait.
    pub fn backlog(&self) -> usize {
        self.queue.backlog
    }

    /// Takes the stream to be lost from now on.
    pub fn give_up(&mut self) {
        self.queue.is_lost = true;
    }

    /// Memory that lasts as long as the stream does.
    pub fn allocate(&mut self, bytes: usize) -> Outcome<Region> {
        self.announce("aclrtMalloc");
        let region = self.queue.malloc(bytes)?;
        self.queue.allocations.push(region);
        Ok(region)
    }

    pub fn zero(&mut self, region: Region) -> Outcome {
        let (stream, bytes) = (self.announce("aclrtMemsetAsync"), region.bytes());
        if bytes == 0 {
            return Ok(());
        }
        let fill = self.queue.cann.acl.aclrtMemsetAsync;
        // SAFETY: the region has that many bytes.
        self.queue
            .check("aclrtMemsetAsync", unsafe { fill(region.pointer(), bytes, 0, bytes, stream) })
    }

    /// Copies all of `from` to the start of `to`.
    pub fn copy(&mut self, from: Region, to: Region) -> Outcome {
        let (to, kind) = (to.part(0..from.bytes()), acl::ACL_MEMCPY_DEVICE_TO_DEVICE);
        // SAFETY: both regions have that many bytes.
        unsafe { self.queue.memcpy(to.pointer(), from.pointer(), from.bytes(), kind) }
    }

    /// Copies `bytes` to the start of `to`. It waits only if the staging buffer is full.
    pub fn upload(&mut self, bytes: &[u8], to: Region) -> Outcome {
        for (piece, start) in bytes.chunks(STAGING_BYTES).zip((0..).step_by(STAGING_BYTES)) {
            let to = to.part(start..start + piece.len());
            let (staged, kind) = (self.stage_copy(piece)?, acl::ACL_MEMCPY_HOST_TO_DEVICE);
            // SAFETY: that part of the staging buffer is as long as the piece.
            unsafe { self.queue.memcpy(to.pointer(), staged, piece.len(), kind) }?;
        }
        Ok(())
    }

    /// Copies each `run` of `bytes` to the next multiple of `pitch` in `to`, all in one call.
    pub fn upload_runs(&mut self, bytes: &[u8], [run, pitch]: [usize; 2], to: Region) -> Outcome {
        if run == pitch {
            return self.upload(bytes, to);
        }
        let (count, kind) = (bytes.len() / run, acl::ACL_MEMCPY_HOST_TO_DEVICE);
        let (to, staged) = (to.part(0..(count - 1) * pitch + run), self.stage_copy(bytes)?);
        let (copy, stream) = (self.queue.cann.acl.aclrtMemcpy2dAsync, self.queue.handle);
        // SAFETY: the staged bytes are that many runs, and the region has room for them.
        let status = unsafe { copy(to.pointer(), pitch, staged, run, run, count, kind, stream) };
        self.queue.check("aclrtMemcpy2dAsync", status)
    }

    /// Waits for all queued work, and fills `out` with `regions`, one after another.
    pub fn download(
        &mut self,
        regions: impl IntoIterator<Item = Region>,
        out: &mut [u8],
    ) -> Outcome {
        let (mut pending, mut filled) = (Vec::new(), 0);
        for region in regions {
            for start in (0..region.bytes()).step_by(STAGING_BYTES) {
                let from = region.part(start..region.bytes().min(start + STAGING_BYTES));
                if self.staged + from.bytes() > STAGING_BYTES {
                    self.deliver(&mut pending, out)?;
                }
                let (staged, kind) = (self.stage(from.bytes()), acl::ACL_MEMCPY_DEVICE_TO_HOST);
                // SAFETY: that part of the staging buffer is as long as the region.
                unsafe { self.queue.memcpy(staged, from.pointer(), from.bytes(), kind) }?;
                pending.push((staged, filled..filled + from.bytes()));
                filled += from.bytes();
            }
        }
        self.deliver(&mut pending, out)
    }

    /// Waits for all queued work. A kernel's fault shows here, and not at its launch.
    pub fn wait(&mut self) -> Outcome {
        self.queue.wait().map(|()| self.staged = 0)
    }

    pub fn launch(
        &mut self,
        operation: Operation,
        inputs: &[Tensor],
        outputs: &[Tensor],
    ) -> Outcome {
        self.announce(operation.name());
        let (queue, context) =
            (&mut self.queue, self.context.as_mut().expect("the stream is open"));
        let launched = context.launch(operation, [inputs, outputs], |bytes| queue.workspace(bytes));
        self.after_launch(launched)
    }

    pub fn launch_operator(&mut self, operator: Operator) -> Outcome {
        let (stream, queue) = (self.announce(operator.name()), &mut self.queue);
        let launched =
            self.operators.launch((queue.cann, stream), operator, |it| queue.workspace(it));
        self.after_launch(launched)
    }

    /// Tells the observer what is about to be done, and gives the stream to do it on.
    pub(super) fn announce(&mut self, call: &str) -> Handle {
        self.queue.backlog += 1;
        self.observer.iter().for_each(|observer| observer(call));
        self.queue.handle
    }

    /// Under an observer each kernel is waited for, so that its last announcement names a fault.
    fn after_launch(&mut self, launched: Outcome) -> Outcome {
        launched.inspect_err(|fault| self.queue.is_lost |= fault.is_fatal())?;
        if self.observer.is_some() { self.wait() } else { Ok(()) }
    }

    /// The next `bytes` of the staging buffer, which must have room for them.
    fn stage(&mut self, bytes: usize) -> Handle {
        assert!(self.staged + bytes <= STAGING_BYTES, "the staging buffer is full");
        let start = self.staging.wrapping_byte_add(self.staged);
        self.staged = (self.staged + bytes).next_multiple_of(64);
        start
    }

    /// A copy of `bytes` in the staging buffer. It waits only if the buffer is full.
    fn stage_copy(&mut self, bytes: &[u8]) -> Outcome<Handle> {
        if self.staged + bytes.len() > STAGING_BYTES {
            self.wait()?;
        }
        let staged = self.stage(bytes.len());
        // SAFETY: that part of the staging buffer is long enough, and no copy uses it.
        unsafe { staged.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(staged)
    }

    fn deliver(&mut self, pending: &mut Vec<(Handle, Range<usize>)>, out: &mut [u8]) -> Outcome {
        self.wait()?;
        for (staged, bytes) in pending.drain(..) {
            // SAFETY: a copy has filled that many bytes there, and has ended.
            let staged = unsafe { std::slice::from_raw_parts(staged.cast::<u8>(), bytes.len()) };
            out[bytes].copy_from_slice(staged);
        }
        Ok(())
    }
}

impl Queue {
    fn check(&mut self, call: &str, status: i32) -> Outcome {
        self.cann.check(call, status).inspect_err(|fault| self.is_lost |= fault.is_fatal())
    }

    fn malloc(&mut self, bytes: usize) -> Outcome<Region> {
        let (mut address, policy) = (null_mut(), acl::ACL_MEM_MALLOC_HUGE_FIRST);
        // SAFETY: it writes one pointer. It refuses a size of 0.
        let status = unsafe { (self.cann.acl.aclrtMalloc)(&mut address, bytes.max(1), policy) };
        self.check("aclrtMalloc", status).map(|()| Region::new(address, bytes))
    }

    /// # Safety
    /// Both sides must have `bytes`, and a side on the host must last until the next wait.
    unsafe fn memcpy(&mut self, to: Handle, from: Handle, bytes: usize, kind: i32) -> Outcome {
        let copy = self.cann.acl.aclrtMemcpyAsync;
        // SAFETY: the caller vouches for both sides.
        self.check("aclrtMemcpyAsync", unsafe { copy(to, bytes, from, bytes, kind, self.handle) })
    }

    fn wait(&mut self) -> Outcome {
        // SAFETY: the handle is a stream.
        let status =
            unsafe { (self.cann.acl.aclrtSynchronizeStreamWithTimeout)(self.handle, PATIENCE_MS) };
        let waited = self.cann.check("a wait for the device", status);
        if waited.is_ok() {
            self.backlog = 0;
        }
        waited.inspect_err(|fault| self.is_lost |= !fault.is_out_of_memory())
    }

    /// The workspace, which launches share because they run in order. The plan only estimates its
    /// size, so it grows into the plan's reserve if a launch asks for more.
    fn workspace(&mut self, bytes: usize) -> Outcome<Handle> {
        if bytes > self.workspace.bytes() {
            self.wait()?;
            let smaller = std::mem::take(&mut self.workspace);
            self.free(smaller);
            match self.malloc(bytes) {
                Ok(larger) => self.workspace = larger,
                Err(fault) => {
                    self.workspace = self.malloc(smaller.bytes())?;
                    return Err(fault);
                }
            }
        }
        Ok(self.workspace.pointer())
    }

    fn free(&self, region: Region) {
        if !region.pointer().is_null() {
            // SAFETY: the region is a whole allocation, which no queued work uses.
            unsafe { (self.cann.acl.aclrtFree)(region.pointer()) };
        }
    }
}

impl Drop for Stream {
    /// A lost device may hang in any call, so what it holds is left for the driver to reclaim.
    fn drop(&mut self) {
        if self.is_lost() || self.enter().and_then(|()| self.wait()).is_err() {
            return;
        }
        self.context.iter_mut().for_each(Context::destroy);
        let queue = &self.queue;
        queue.allocations.iter().chain([&queue.workspace]).for_each(|&region| queue.free(region));
        // SAFETY: all queued work has ended, and neither is used again.
        unsafe {
            if !self.staging.is_null() {
                (queue.cann.acl.aclrtFreeHost)(self.staging);
            }
            (queue.cann.acl.aclrtDestroyStream)(queue.handle);
        }
    }
}
