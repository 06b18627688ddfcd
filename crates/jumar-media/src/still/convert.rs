//! Formats that an outside program must turn into one that our own decoders read.

use std::fs;
use std::io::{self, Read};

use super::header::Header;
use super::heif;
use crate::program::{Program, temporary_file, temporary_file_error};
use crate::{Error, Limits, Size};

/// How `ffmpeg` and `ffprobe` open a picture. The formats listed hold their own pixels.
#[rustfmt::skip]
const INPUT: &[&str] = &[
    "-threads", "1",
    "-protocol_whitelist", "file",
    "-format_whitelist", "mov,tiff_pipe,j2k_pipe,jpegxl_pipe,jpegxl_anim,jpegls_pipe,psd_pipe,qoi_pipe",
    "-i", "file:/dev/stdin",
];

/// A program, with the name of the format that it is to read.
#[derive(Clone, Copy)]
pub(super) enum Converter {
    Libheif(&'static str),
    Ffmpeg(&'static str),
}

impl Converter {
    /// The picture as a PNG or a PAM file.
    pub fn run(self, bytes: &[u8], header: &Header, limits: &Limits) -> Result<Vec<u8>, Error> {
        let converted = match self {
            Self::Ffmpeg(_) => ffmpeg(bytes, header.size, limits),
            Self::Libheif(_) => match libheif(bytes, limits) {
                // The two programs give different pixels, and memory must not decide between them.
                Ok(None) if limits.may_retry => Ok(None),
                // Whether `ffmpeg` reads the file depends on its version and on how it was built.
                failed @ (Ok(None) | Err(Error::ProgramMissing { .. }))
                    if heif::is_plain(bytes) =>
                {
                    let file = ffmpeg(bytes, header.size, limits).ok().flatten();
                    file.map_or(failed, |file| Ok(Some(file)))
                }
                other => other,
            },
        };
        converted.map_err(|error| self.explain(error))?.ok_or_else(|| self.failure(limits))
    }

    /// A server need not have these programs, so a client is told to send another format.
    fn explain(self, error: Error) -> Error {
        let (format, program, package) = match self {
            Self::Libheif(format) => {
                (format, "`heif-convert`", "libheif-examples or libheif-tools")
            }
            Self::Ffmpeg(format) => (format, "`ffmpeg`", "ffmpeg"),
        };
        match error {
            Error::ProgramMissing { .. } => Error::ConverterMissing { format, program, package },
            other => other,
        }
    }

    fn failure(self, limits: &Limits) -> Error {
        let (format, program) = match self {
            Self::Libheif(format) => (format, "heif-convert"),
            Self::Ffmpeg(format) => (format, "ffmpeg"),
        };
        Error::ConverterFailed { format, program, limit: limits.max_decode_bytes }
    }
}

/// The header of a picture in a `format` that only `ffmpeg` reads.
pub(super) fn probe(format: &'static str, bytes: &[u8], limits: &Limits) -> Result<Header, Error> {
    let converter = Converter::Ffmpeg(format);
    let query =
        ["-select_streams", "v:0", "-show_entries", "stream=width,height", "-of", "csv=p=0"];
    let text = Program::new("ffprobe", &[INPUT, &query].concat())
        .reading(&temporary_file(bytes)?)?
        .run(limits, |output| Ok(io::read_to_string(output.take(1 << 10)).unwrap_or_default()))
        .map_err(|error| converter.explain(error))?
        .unwrap_or_default();
    let mut sides = text.split([',', '\n']).map(|side| side.parse().ok().filter(|&side| side > 0));
    match (sides.next().flatten(), sides.next().flatten()) {
        (Some(width), Some(height)) => Ok(Header::new(Size { width, height }, 8, None)),
        _ => Err(converter.failure(limits)),
    }
}

/// Gives `None` unless `ffmpeg` delivers a picture of the `size` that the header promised.
fn ffmpeg(bytes: &[u8], size: Size, limits: &Limits) -> Result<Option<Vec<u8>>, Error> {
    let options = ["-nostdin", "-xerror", "-noautorotate", "-filter_threads", "1"];
    #[rustfmt::skip]
    let output = [
        "-map", "0:v:0", "-frames:v", "1", "-threads", "1",
        "-sws_flags", "bicubic+accurate_rnd+full_chroma_int",
        "-pix_fmt", "rgba", "-c:v", "pam", "-f", "rawvideo", "pipe:1",
    ];
    let start = format!("P7\nWIDTH {}\nHEIGHT {}\n", size.width, size.height);
    // The pixels, and the few lines before them.
    let length = 4 * size.pixels() + (1 << 8);
    let theirs = limits.with_memory(limits.max_decode_bytes.saturating_sub(length));
    let program = Program::new("ffmpeg", &[&options, INPUT, &output].concat());
    let converted = program.reading(&temporary_file(bytes)?)?.run(&theirs, |output| {
        let mut file = Vec::with_capacity(length as usize);
        // A read that fails leaves the file short, and its decoder then refuses it.
        output.by_ref().take(length).read_to_end(&mut file).ok();
        io::copy(output, &mut io::sink()).ok();
        Ok(file)
    })?;
    Ok(converted.filter(|file| file.starts_with(start.as_bytes())))
}

fn libheif(bytes: &[u8], limits: &Limits) -> Result<Option<Vec<u8>>, Error> {
    let folder = tempfile::tempdir().map_err(temporary_file_error)?;
    let path = |name| folder.path().join(name);
    fs::write(path("in.heif"), bytes).map_err(temporary_file_error)?;
    let program = Program::new("heif-convert", &["in.heif", "out.png"]).in_folder(folder.path());
    let done = program.run(limits, |output| Ok(io::copy(output, &mut io::sink()).ok()))?;
    // It numbers its output if the file has several pictures.
    let output = || fs::read(path("out.png")).or_else(|_| fs::read(path("out-1.png"))).ok();
    // Its exit code does not show a failure to write, which leaves the file empty.
    Ok(done.and_then(|_| output()).filter(|file| !file.is_empty()))
}
