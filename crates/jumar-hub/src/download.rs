//! Brings one file into the cache: whole and checked, or not under its own name at all.

use std::fs;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use ring::digest::{Context, SHA256};

use crate::Error;
use crate::cache::Cache;
use crate::client::Client;
use crate::listing::File;
use crate::progress::Progress;

const BUFFER_BYTES: usize = 256 << 10;

pub fn fetch(
    client: &Client,
    cache: &Cache,
    commit: &str,
    file: &File,
    progress: &Progress,
) -> Result<(), Error> {
    let _lock = cache.lock(file)?;
    let blob = cache.blob(file);
    // Another process may have fetched it while we waited, or another commit may share it.
    if !file.is_at(&blob) {
        let path = blob.with_extension("incomplete");
        let mut partial = Partial::open(&path, file)?;
        while partial.len < file.size {
            let before = partial.len;
            let outcome = client
                .open(commit, file, before)
                .and_then(|(body, start)| partial.receive(body, start, progress));
            match outcome {
                // Long transfers get cut. Carry on for as long as each try gains ground.
                Err(Error::Interrupted { .. }) if partial.len > before => {}
                outcome => outcome?,
            }
        }
        partial.finish(&blob)?;
    }
    cache.link(commit, file)
}

/// The start of a file, with the hash of it so far.
struct Partial<'a> {
    file: &'a File,
    path: &'a Path,
    output: fs::File,
    len: u64,
    digest: Context,
}

impl<'a> Partial<'a> {
    /// Takes up what an earlier run left, if anything.
    fn open(path: &'a Path, file: &'a File) -> Result<Self, Error> {
        let output = fs::File::options().read(true).append(true).create(true).open(path);
        let output = output.map_err(Error::io(path))?;
        let mut partial = Self { file, path, output, len: 0, digest: Context::new(&SHA256) };
        // Without a hash to check, leftovers cannot be trusted. Such files are small.
        if file.sha256().is_none() {
            partial.restart()?;
        }
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            match read(&mut partial.output, &mut buffer).map_err(Error::io(path))? {
                [] => return Ok(partial),
                bytes => partial.count(bytes),
            }
        }
    }

    /// Appends `body`, which begins at byte `start` of the file. `Ok` means that no more is due.
    fn receive(&mut self, body: impl Read, start: u64, progress: &Progress) -> Result<(), Error> {
        if start == 0 {
            self.restart()?;
        }
        let name = &self.file.name;
        let interrupted = |cause: String| Error::Interrupted { file: name.clone(), cause };
        // One byte past the end is enough to fail the size check, and cannot fill the disk.
        let mut body = body.take((self.file.size - self.len).saturating_add(1));
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            match read(&mut body, &mut buffer).map_err(|error| interrupted(error.to_string()))? {
                [] if self.len < self.file.size => {
                    return Err(interrupted("it ended early".into()));
                }
                [] => return Ok(()),
                bytes => {
                    self.output.write_all(bytes).map_err(Error::io(self.path))?;
                    self.count(bytes);
                    progress.file_at(self.len);
                }
            }
        }
    }

    fn finish(self, blob: &Path) -> Result<(), Error> {
        let digest = self.digest.finish();
        let hash: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let hash_differs = self.file.sha256().is_some_and(|it| !it.eq_ignore_ascii_case(&hash));
        if self.len != self.file.size || hash_differs {
            fs::remove_file(self.path).map_err(Error::io(self.path))?;
            return Err(Error::Damaged(self.file.name.clone()));
        }
        // Or a power cut could leave the name without the content.
        self.output.sync_all().map_err(Error::io(self.path))?;
        fs::rename(self.path, blob).map_err(Error::io(blob))
    }

    fn count(&mut self, bytes: &[u8]) {
        self.digest.update(bytes);
        self.len += bytes.len() as u64;
    }

    fn restart(&mut self) -> Result<(), Error> {
        self.len = 0;
        self.digest = Context::new(&SHA256);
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
