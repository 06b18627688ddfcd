//! Video, through the `ffmpeg` programs.
//!
//! Containers miscount their frames and misstate their rates, and sampling needs the truth before
//! it can choose. So a clip is probed, then decoded to list its frames, and then decoded again to
//! deliver the chosen ones.

mod ffmpeg;
mod probe;
mod timeline;

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use self::ffmpeg::Pass;
use crate::{Error, Filter, Frame, Limits, Memory, Size};

pub use self::probe::{Probe, ffmpeg_version};
pub use self::timeline::Timeline;

/// A video whose frames have been listed and found within the limits.
#[derive(Debug)]
pub struct Video {
    file: Arc<File>,
    size: Size,
    timeline: Timeline,
    /// How many packets may fail to decode.
    spare_packets: usize,
    /// What listing the frames needed, and what was enough for it.
    listing: Memory,
}

impl Video {
    /// Decodes a clip to list its frames, which takes [`Probe::memory`].
    pub fn open(probe: &Probe, limits: &Limits) -> Result<Self, Error> {
        let Probe { ref file, packets, spare_packets, .. } = *probe;
        let (Memory { least, ample, .. }, used) = (probe.memory(), limits.max_decode_bytes);
        let spare = forgiven(spare_packets, limits, ample);
        let pass = Pass { file, limits, error_rate: error_rate(spare, packets) };
        let (size, times) = pass.list()?;
        limits.check_pixels("video frame", size)?;
        Ok(Self {
            file: Arc::clone(file),
            size,
            timeline: Timeline::measured(times, probe.fps),
            spare_packets,
            listing: Memory { least, usual: used, ample: ample.max(used) },
        })
    }

    /// The size of the first frame once upright. Later frames of another size are scaled to it.
    pub fn size(&self) -> Size {
        self.size
    }

    /// The frames that decode, of which there is at least one.
    pub fn timeline(&self) -> &Timeline {
        &self.timeline
    }

    /// What [`decode`](Self::decode) takes beside the frames that it returns.
    pub fn memory(&self, to: Size) -> Memory {
        // `ffmpeg` queues some converted frames on their way out.
        let (ours, converted) = (self.resizing_bytes(to), self.size.rgb_bytes());
        Memory {
            least: self.listing.least + ours + converted,
            usual: self.listing.usual + ours + 2 * converted,
            ample: self.listing.ample + ours + 8 * converted,
        }
    }

    /// The frames at `indices`, which ascend and may repeat, each resized as it arrives.
    pub fn decode(
        &self,
        indices: &[usize],
        (to, filter): (Size, Filter),
        limits: &Limits,
    ) -> Result<Vec<Frame>, Error> {
        let Some(&last) = indices.last() else { return Ok(Vec::new()) };
        if !indices.is_sorted() || last >= self.timeline.frames() {
            return Err(Error::BadIndices { frames: self.timeline.frames() });
        }
        let sent = ffmpeg::frames_to_send(indices);
        let memory = limits.max_decode_bytes.saturating_sub(self.resizing_bytes(to));
        let spare = forgiven(self.spare_packets, limits, self.memory(to).ample);
        let pass = Pass {
            file: &self.file,
            limits: &limits.with_memory(memory),
            error_rate: error_rate(spare, last + 1),
        };
        pass.extract(self.size, &sent, |output| {
            let mut frames = Vec::with_capacity(indices.len());
            for index in &sent {
                let mut pixels = vec![0; self.size.rgb_bytes() as usize];
                output.read_exact(&mut pixels).map_err(|_| pass.failure())?;
                let copies = indices[frames.len()..].iter().take_while(|&i| i == index).count();
                if copies > 0 {
                    let frame = Frame::new(self.size, pixels).ok_or_else(|| pass.failure())?;
                    frames.extend(std::iter::repeat_n(frame.resized(to, filter), copies));
                }
            }
            Ok(frames)
        })
    }

    /// What this process holds while it resizes one frame.
    fn resizing_bytes(&self, to: Size) -> u64 {
        self.size.rgb_bytes() + Frame::resize_bytes(self.size, to)
    }
}

/// How many packets may fail in this pass. With less than `ample` memory one may fail for want of
/// it, and no frame is given up for that while more can be had.
fn forgiven(spare_packets: usize, limits: &Limits, ample: u64) -> usize {
    if limits.may_retry && limits.max_decode_bytes < ample { 0 } else { spare_packets }
}

/// A rate that `spare` errors among `packets` stay under, and that one more would pass. It is kept
/// below one, at which a clip with no good frame would pass too.
fn error_rate(spare: usize, packets: usize) -> f64 {
    ((spare as f64 + 0.5) / packets as f64).min(0.99)
}
