//! Brings one file into the cache: whole and checked, or not under its own name at all.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use ring::digest::{Context, Digest, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use crate::Error;
use crate::client::Client;
use crate::listing::File;
use crate::progress::Progress;

const BUFFER_BYTES: usize = 256 << 10;

/// Downloads `file` from `url` to `target`, whose lock the caller holds.
pub fn fetch(
    client: &Client,
    url: &str,
    file: &File,
    target: &Path,
    progress: &Progress,
) -> Result<(), Error> {
    let path = target.with_added_extension("incomplete");
    let mut partial = Partial::open(&path, file)?;
    let (mut backoff, mut furthest) = (client.backoff(), partial.checksum.len);
    while partial.checksum.len < file.size {
        let opened = client.open(url, partial.checksum.len);
        let outcome = opened.and_then(|(body, start)| partial.receive(body, start, progress));
        // Long transfers get cut. Carry on for as long as the attempts gain ground.
        if partial.checksum.len > furthest {
            furthest = partial.checksum.len;
            backoff.reset();
        }
        outcome.or_else(|error| backoff.wait(error))?;
    }
    partial.finish(target)
}

/// Whether `path` has the size and the hash of `file`.
pub fn matches(file: &File, path: &Path) -> Result<bool, Error> {
    let checksum = fs::File::open(path).and_then(|content| Checksum::of(file, content));
    Ok(checksum.map_err(Error::io(path))?.verify())
}

pub fn hex(digest: Digest) -> String {
    digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The length and the hash of as much of a file as has been seen.
struct Checksum<'a> {
    file: &'a File,
    len: u64,
    digest: Context,
}

impl<'a> Checksum<'a> {
    fn new(file: &'a File) -> Self {
        let mut digest = Context::new(&SHA256);
        // Git names a file by the SHA-1 of a header and its content.
        if file.hash.len() == 40 {
            digest = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            digest.update(format!("blob {}\0", file.size).as_bytes());
        }
        Self { file, len: 0, digest }
    }

    fn of(file: &'a File, mut content: impl Read) -> io::Result<Self> {
        let (mut checksum, mut buffer) = (Self::new(file), vec![0; BUFFER_BYTES]);
        loop {
            match read(&mut content, &mut buffer)? {
                [] => return Ok(checksum),
                bytes => checksum.update(bytes),
            }
        }
    }

    fn update(&mut self, bytes: &[u8]) {
        self.digest.update(bytes);
        self.len += bytes.len() as u64;
    }

    fn verify(self) -> bool {
        let File { size, hash, .. } = self.file;
        self.len == *size
            && (hash.is_empty() || hash.eq_ignore_ascii_case(&hex(self.digest.finish())))
    }
}

/// The start of a file.
struct Partial<'a> {
    file: &'a File,
    path: &'a Path,
    output: fs::File,
    checksum: Checksum<'a>,
}

impl<'a> Partial<'a> {
    /// Takes up what an earlier run left, if anything.
    fn open(path: &'a Path, file: &'a File) -> Result<Self, Error> {
        let output = fs::File::options().read(true).append(true).create(true).open(path);
        let output = output.map_err(Error::io(path))?;
        let checksum = Checksum::of(file, &output).map_err(Error::io(path))?;
        let mut partial = Self { file, path, output, checksum };
        // Without a hash to check, leftovers cannot be trusted.
        if file.hash.is_empty() {
            partial.restart()?;
        }
        Ok(partial)
    }

    /// Appends `body`, which begins at byte `start` of the file. `Ok` means that no more is due.
    fn receive(&mut self, body: impl Read, start: u64, progress: &Progress) -> Result<(), Error> {
        if start == 0 {
            self.restart()?;
        }
        let name = &self.file.name;
        let interrupted = |cause: String| Error::Interrupted { file: name.clone(), cause };
        // One byte past the end is enough to fail the size check, and cannot fill the disk.
        let mut body = body.take((self.file.size - self.checksum.len).saturating_add(1));
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            match read(&mut body, &mut buffer).map_err(|error| interrupted(error.to_string()))? {
                [] if self.checksum.len < self.file.size => {
                    return Err(interrupted("it ended early".into()));
                }
                [] => return Ok(()),
                bytes => {
                    self.output.write_all(bytes).map_err(Error::io(self.path))?;
                    self.checksum.update(bytes);
                    progress.file_at(self.checksum.len);
                }
            }
        }
    }

    fn finish(self, target: &Path) -> Result<(), Error> {
        if !self.checksum.verify() {
            fs::remove_file(self.path).map_err(Error::io(self.path))?;
            return Err(Error::Damaged(self.file.name.clone()));
        }
        // Or a power cut could leave the name without the content.
        self.output.sync_all().map_err(Error::io(self.path))?;
        fs::rename(self.path, target).map_err(Error::io(target))
    }

    fn restart(&mut self) -> Result<(), Error> {
        self.checksum = Checksum::new(self.file);
        self.output.set_len(0).map_err(Error::io(self.path))
    }
}

/// The next bytes of `source`; none at its end.
fn read<'a>(source: &mut impl Read, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
    loop {
        match source.read(buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result.map(|len| &buffer[..len]),
        }
    }
}
