//! One of ggml's devices.

use std::ffi::c_int;
use std::fmt;
use std::sync::{Mutex, OnceLock, PoisonError};

use jumar_graph::{Error, Result};
use serde::{Deserialize, Serialize};

use super::api::{Api, Handle, string};
use super::fatal;
use crate::net::ALIGNMENT;

/// The kinds of device that can be asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// ggml's own CPU kernels.
    Cpu,
    /// Ascend.
    Cann,
    /// NVIDIA.
    Cuda,
    /// Any GPU with a Vulkan driver.
    Vulkan,
}

/// A device. It lives as long as the process.
pub struct Device {
    /// Its kind.
    pub kind: Kind,
    /// Its number among those.
    pub index: usize,
    /// What `--device` calls it.
    pub name: String,
    /// Its maker's name for it, such as `Ascend310P3`.
    pub model: String,
    pub(super) api: &'static Api,
    pub(super) handle: Shared,
    title: &'static str,
    memory: OnceLock<[u64; 2]>,
    /// Backends are used again and never freed, because freeing CANN's resets the card, and ggml
    /// does not set it up a second time.
    idle: Mutex<Vec<Shared>>,
}

/// A handle that any thread may use.
#[derive(Clone, Copy)]
pub(super) struct Shared(pub Handle);

// SAFETY: ggml's objects belong to no thread; each call selects its device for itself.
unsafe impl Send for Shared {}
// SAFETY: a device answers questions from many threads at once. All else is used through `&mut`.
unsafe impl Sync for Shared {}

/// The use of one of a device's backends, which is what runs a graph.
pub(super) struct Stream {
    device: &'static Device,
    pub handle: Shared,
}

impl Kind {
    /// What `--device` calls number `index`.
    pub fn name(self, index: usize) -> String {
        match self {
            Self::Cpu => "ggml-cpu".into(),
            Self::Cann => format!("cann:{index}"),
            Self::Cuda => format!("cuda:{index}"),
            Self::Vulkan => format!("vulkan:{index}"),
        }
    }

    /// What to check when there is none.
    pub(super) fn advice(self) -> &'static str {
        match self {
            Self::Cpu => "Check that libggml-cpu is beside libggml",
            Self::Cann => {
                "It needs a ggml built with -DGGML_CANN=ON, CANN's set_env.sh sourced, and a card \
                 that `npu-smi info` shows"
            }
            Self::Cuda => {
                "It needs a ggml built with -DGGML_CUDA=ON, and a card that `nvidia-smi` shows"
            }
            Self::Vulkan => {
                "It needs a ggml built with -DGGML_VULKAN=ON and a Vulkan driver; one in software \
                 also needs GGML_VK_VISIBLE_DEVICES=0"
            }
        }
    }
}

impl Device {
    /// The major and the minor version of the ggml that runs it.
    pub(crate) fn library_version(&self) -> [u32; 2] {
        self.api.version
    }

    /// `None` for a kind that we do not offer.
    ///
    /// # Safety
    /// `handle` must be a device of the library that `api` is from.
    pub(super) unsafe fn new(api: &'static Api, handle: Handle) -> Option<Self> {
        // SAFETY: it is a device, and both give C strings.
        let [name, model] = [api.backend_dev_name, api.backend_dev_description]
            .map(|ask| unsafe { string(ask(handle)) });
        let (kind, index) = name.split_at(name.trim_end_matches(char::is_numeric).len());
        let kind = match kind {
            "CPU" => Kind::Cpu,
            "CANN" => Kind::Cann,
            "CUDA" => Kind::Cuda,
            "Vulkan" => Kind::Vulkan,
            _ => return None,
        };
        let (index, model) = (index.parse().unwrap_or(0), model.trim().to_owned());
        let name = kind.name(index);
        let title = format!("{name} ({model})").leak();
        let (handle, memory, idle) = (Shared(handle), OnceLock::new(), Mutex::default());
        Some(Self { kind, index, name, model, api, handle, title, memory, idle })
    }

    /// Its free bytes and all its bytes, as they were when first asked: before anything is loaded.
    pub fn memory(&self) -> [u64; 2] {
        *self.memory.get_or_init(|| {
            let (mut free, mut total) = (0, 0);
            // SAFETY: it is a device, and both pointers are to a `size_t`.
            self.watch(|| unsafe {
                (self.api.backend_dev_memory)(self.handle.0, &raw mut free, &raw mut total);
            });
            [free as u64, total as u64]
        })
    }

    /// Whether it is an Ascend 910 of the first generation, which ggml does not list. Those are
    /// the 910, 910A, 910B, 910ProA and so on; later ones are 910B1 to 910B4, and 910_93xx.
    pub fn is_first_910(&self) -> bool {
        let rest = self.model.strip_prefix("Ascend910");
        rest.is_some_and(|rest| !rest.contains(char::is_numeric))
    }

    /// Whether its ggml is one whose delta rule takes each sequence's states as one row.
    pub(crate) fn has_flat_states(&self) -> bool {
        self.api.has_flat_states()
    }

    pub(super) fn watch<T>(&self, calls: impl FnOnce() -> T) -> T {
        fatal::watch(self.title, calls)
    }

    /// An error here, with whatever ggml has logged about it.
    pub(super) fn error(&self, problem: impl fmt::Display) -> Error {
        match fatal::take_errors() {
            logged if logged.is_empty() => Error::at(self, problem),
            logged => Error::at(self, format!("{problem} ({logged})")),
        }
    }

    pub(super) fn buffer_type(&self) -> Handle {
        // SAFETY: it is a device.
        self.watch(|| unsafe { (self.api.backend_dev_buffer_type)(self.handle.0) })
    }

    /// A backend, which on the CPU has `threads`.
    pub(super) fn stream(&'static self, threads: usize) -> Result<Stream> {
        let (api, device) = (self.api, self.handle.0);
        let idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop();
        // SAFETY: each handle is of the kind that its call takes, and the backend is not null when
        // it is used. A function of that name takes a backend and an int.
        self.watch(|| unsafe {
            let handle =
                idle.unwrap_or_else(|| Shared((api.backend_dev_init)(device, std::ptr::null())));
            if handle.0.is_null() {
                return Err(self.error("it could not be started"));
            }
            let stream = Stream { device: self, handle };
            let alignment = (api.backend_buft_get_alignment)(self.buffer_type());
            if !ALIGNMENT.is_multiple_of(alignment) {
                return Err(self.error(format!("it needs an alignment of {alignment} bytes")));
            }
            let (registry, name) =
                ((api.backend_dev_backend_reg)(device), c"ggml_backend_set_n_threads");
            if let Some(set) = (api.backend_reg_get_proc_address)(registry, name.as_ptr()) {
                set(handle.0, threads.clamp(1, 512) as c_int);
            }
            Ok(stream)
        })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.title)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.device.idle.lock().unwrap_or_else(PoisonError::into_inner).push(self.handle);
    }
}
