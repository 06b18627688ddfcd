//! Loads the libraries, and finds the chips.

use std::error::Error as _;
use std::ffi::{CStr, c_char};
use std::ptr::null;
use std::sync::OnceLock;

use jumar_graph::{Error, Result};
use libloading::Library;

use super::{Fault, Outcome};
use crate::chip::{Chip, Family};
use crate::ffi::acl::{self, Acl};
use crate::ffi::aclnn::Nnopbase;
use crate::ffi::hccl::Hccl;
use crate::ffi::symbol;

const TOOLKIT: &str = "Install the driver and the CANN toolkit, 8.1.RC1 or later, and source \
                       the toolkit's set_env.sh.";
const NNAL: &str = "Install CANN's NNAL package (Ascend-cann-nnal) at the toolkit's version, \
                    and source its atb/set_env.sh.";
/// The operators are in the first of these, or from CANN 8.5, may be spread over the others.
const OPERATORS: [&str; 4] =
    ["libopapi.so", "libopapi_nn.so", "libopapi_math.so", "libopapi_transformer.so"];
/// The runtime's account of an error runs to pages. The cause is at its start.
const DETAIL_BYTES: usize = 300;

/// Huawei's libraries. They have global state, so a process loads them once and never unloads them.
pub struct Cann {
    pub(super) acl: Acl,
    runtime: &'static Library,
    compute: OnceLock<Result<Compute, String>>,
    hccl: OnceLock<Outcome<Hccl>>,
}

/// The libraries that hold kernels.
pub(super) struct Compute {
    pub atb: &'static Library,
    pub nnopbase: Nnopbase,
    pub operators: Vec<&'static Library>,
}

impl Cann {
    /// Loads the runtime from the loader's path, which the toolkit's `set_env.sh` sets.
    pub fn open() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Cann, String>> = OnceLock::new();
        let loaded = LOADED.get_or_init(Self::load).as_ref();
        loaded.map_err(|problem| Error::at("CANN", format!("{problem}\n{TOOLKIT}")))
    }

    /// How many devices are visible.
    pub fn count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: it writes one number.
        let status = unsafe { (self.acl.aclrtGetDeviceCount)(&mut count) };
        self.check("aclrtGetDeviceCount", status).map_err(|fault| {
            Error::at("CANN", format!("{fault}\nCheck that `npu-smi info` lists the cards."))
        })?;
        Ok(count as usize)
    }

    /// Device number `index`, if the libraries that it needs are all there.
    pub fn chip(&self, index: usize) -> Result<Chip> {
        let (place, count) = (format!("ascend:{index}"), self.count()?);
        if index >= count {
            let problem = format!("CANN finds {count} devices, and each rank takes one of its own");
            return Err(Error::at(place, problem));
        }
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two numbers.
        let mut measure =
            || unsafe { (self.acl.aclrtGetMemInfo)(acl::ACL_HBM_MEM, &mut free, &mut total) };
        self.select(index)
            .and_then(|()| self.check("aclrtGetMemInfo", measure()))
            .map_err(|fault| Error::at(&place, fault))?;
        // SAFETY: it returns null or a C string.
        let name = unsafe { text((self.acl.aclrtGetSocName)()) };
        let Some(family) = Family::of(&name) else {
            let problem = format!("the chip is {name:?}, and not a 910B, a 310P or a 910");
            return Err(Error::at(place, problem));
        };
        let (free, total) = (free as u64, total as u64);
        let chip = Chip { index, name, family, free, total, is_assumed: false };
        match self.compute.get_or_init(|| self.load_compute(&chip)) {
            Ok(_) => Ok(chip),
            Err(problem) => Err(Error::at(chip, problem)),
        }
    }

    /// The name and the version of each package that gives one.
    pub fn versions(&self) -> Vec<(&'static str, String)> {
        // SAFETY: that is its type.
        let get = unsafe { symbol::<acl::GetCannVersion>(self.runtime, "aclsysGetCANNVersion") };
        let version = |(name, package)| {
            let mut out = acl::aclCANNPackageVersion { version: [0; 128], rest: [0; 384] };
            // SAFETY: it fills that struct.
            let status = unsafe { get.as_ref().ok()?(package, &mut out) };
            let version = CStr::from_bytes_until_nul(&out.version).ok().filter(|_| status == 0)?;
            Some((name, version.to_string_lossy().into_owned()))
        };
        let packages = [
            ("CANN", acl::ACL_PKG_NAME_CANN),
            ("toolkit", acl::ACL_PKG_NAME_TOOLKIT),
            ("kernels", acl::ACL_PKG_NAME_OPP_KERNEL),
            ("driver", acl::ACL_PKG_NAME_DRIVER),
        ];
        packages.into_iter().filter_map(version).collect()
    }

    /// Makes `index` the device of this thread.
    pub(super) fn select(&self, index: usize) -> Outcome {
        // SAFETY: it takes any number.
        self.check("aclrtSetDevice", unsafe { (self.acl.aclrtSetDevice)(index as i32) })
    }

    pub(super) fn check(&self, call: &str, status: i32) -> Outcome {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns null or a C string.
        let account = unsafe { text((self.acl.aclGetRecentErrMsg)()) };
        let mut detail = account.split_whitespace().collect::<Vec<_>>().join(" ");
        detail.truncate(detail.floor_char_boundary(DETAIL_BYTES));
        Err(Fault { call: call.into(), status: Some(status), detail })
    }

    pub(super) fn compute(&self) -> &Compute {
        let loaded = self.compute.get().and_then(|loaded| loaded.as_ref().ok());
        loaded.expect("finding a chip has loaded these libraries")
    }

    /// Only ranks need it, and they can do without.
    pub(super) fn hccl(&self) -> Outcome<&Hccl> {
        let load = || {
            let library = library("libhccl.so").map_err(|_| "libhccl.so".to_owned())?;
            // SAFETY: it is the library of that name.
            unsafe { Hccl::bind(library) }
        };
        self.hccl.get_or_init(|| load().map_err(Fault::missing)).as_ref().map_err(Fault::clone)
    }

    fn load() -> Result<Self, String> {
        let runtime = library("libascendcl.so")?;
        // SAFETY: it is the library of that name.
        let acl = unsafe { Acl::bind(runtime) };
        let acl = acl.map_err(|name| format!("libascendcl.so lacks {name}"))?;
        let cann = Self { acl, runtime, compute: OnceLock::new(), hccl: OnceLock::new() };
        // SAFETY: the path of its settings may be null.
        match unsafe { (cann.acl.aclInit)(null()) } {
            acl::ACL_ERROR_REPEAT_INITIALIZE => {}
            status => cann.check("aclInit", status).map_err(|fault| fault.to_string())?,
        }
        Ok(cann)
    }

    fn load_compute(&self, chip: &Chip) -> Result<Compute, String> {
        let found = OPERATORS.map(library);
        if let Some(Err(problem)) = found.first().filter(|_| found.iter().all(Result::is_err)) {
            return Err(format!("its kernels are not installed: {problem}\n{}", chip.advice()));
        }
        let descriptors = library("libnnopbase.so").and_then(|library| {
            // SAFETY: it is the library of that name.
            unsafe { Nnopbase::bind(library) }
                .map_err(|name| format!("libnnopbase.so lacks {name}"))
        });
        let nnopbase = descriptors.map_err(|problem| format!("{problem}\n{TOOLKIT}"))?;
        // SAFETY: the path of its settings may be null.
        let started = self.check("aclnnInit", unsafe { (nnopbase.aclnnInit)(null()) });
        started.map_err(|fault| format!("{fault}\n{}", chip.advice()))?;
        let atb = library("libatb.so").map_err(|problem| format!("{problem}\n{NNAL}"))?;
        // ATB reads its tables of operations from there, and fails obscurely without them.
        if std::env::var_os("ATB_HOME_PATH").is_none() {
            return Err(format!("ATB_HOME_PATH is not set\n{NNAL}"));
        }
        Ok(Compute { atb, nnopbase, operators: found.into_iter().flatten().collect() })
    }
}

fn library(name: &str) -> Result<&'static Library, String> {
    // SAFETY: the operator has put the vendor's libraries on the loader's path.
    match unsafe { Library::new(name) } {
        Ok(library) => Ok(Box::leak(Box::new(library))),
        Err(error) => Err(error.source().map_or(format!("{name}: {error}"), ToString::to_string)),
    }
}

/// # Safety
/// `pointer` must be null or a C string.
unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller vouches for it.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    text.unwrap_or_default().to_string_lossy().into_owned()
}
