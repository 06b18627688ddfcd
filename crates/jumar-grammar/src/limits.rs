//! The limits on the size of a request's grammars.

use crate::Error;

/// The most bytes in all the grammars of a request, after annotations have been taken out.
pub const MAX_BYTES: usize = 128 << 10;
/// The most that they may weigh. Their weight counts all that is costly in them as further bytes.
pub const MAX_WEIGHT: f64 = 512.0 * 1024.0;

pub fn check_size(bytes: usize) -> Result<(), Error> {
    if bytes > MAX_BYTES {
        let limit = MAX_BYTES >> 10;
        return Err(Error::new(format!("it is over the limit of {limit} KiB for a grammar")));
    }
    Ok(())
}
