//! The declarations of Huawei's libraries, under the vendor's names. Only `crate::device` calls them.
//!
//! They are written by hand, and are the same from CANN 8.1.RC1 to 9.1.0. `tools/ascend` holds
//! them to the vendor's headers.

#![expect(unsafe_code, reason = "foreign calls")]
#![expect(non_snake_case, non_camel_case_types, reason = "the names are the vendor's")]

/// Declares a struct whose fields are the functions of one library.
macro_rules! functions {
    ($(#[$doc:meta])* $library:ident { $(fn $name:ident($($argument:ty),*) -> $result:ty;)* }) => {
        $(#[$doc])*
        pub struct $library {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $library {
            /// Finds the functions, or gives the name of one that is missing.
            ///
            /// # Safety
            /// `library` must be the vendor's library that declares them.
            pub unsafe fn bind(library: &'static libloading::Library) -> Result<Self, String> {
                Ok(Self {
                    // SAFETY: the caller vouches for the signature.
                    $($name: unsafe { super::symbol(library, stringify!($name)) }?,)*
                })
            }
        }
    };
}

pub mod acl;
pub mod aclnn;
pub mod atb;
pub mod hccl;

/// An object of the vendor's, or an address on the device.
pub type Handle = *mut std::ffi::c_void;

/// The function `name` of `library`. If it is missing, the error is its name.
///
/// # Safety
/// `F` must be the function's type.
pub unsafe fn symbol<F: Copy>(
    library: &'static libloading::Library,
    name: &str,
) -> Result<F, String> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    let found = unsafe { library.get::<F>(name.as_bytes()) };
    found.map(|symbol| *symbol).map_err(|_| name.to_owned())
}
