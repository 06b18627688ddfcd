//! Bytes over a socket, through TLS or not. Only [`wait`] ever blocks.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

use crate::{Error, Result};

const KEEP_ALIVE: Duration = Duration::from_secs(60);

pub struct Stream {
    /// A listener may hang up on it from another thread.
    socket: Arc<TcpStream>,
    /// Once this is set, all bytes go through it.
    pub tls: Option<rustls::Connection>,
}

/// What a stream is waited on for.
#[derive(Clone, Copy)]
pub struct Interest {
    pub read: bool,
    pub write: bool,
}

impl Stream {
    pub fn new(socket: Arc<TcpStream>) -> Result<Self> {
        socket.set_nonblocking(true)?;
        // A collective is a few small frames, each of which the other side is waiting for.
        socket.set_nodelay(true)?;
        // A firewall forgets a connection that is idle for long, and then drops its packets.
        SockRef::from(&*socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEP_ALIVE))?;
        Ok(Self { socket, tls: None })
    }

    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    /// Takes as many of `bytes` as it can, and returns how many. Some may then be
    /// [held](Self::holds_output).
    pub fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        let mut taken = 0;
        while self.release()? && taken < bytes.len() {
            let more = match &mut self.tls {
                Some(tls) => unblocked(tls.writer().write(&bytes[taken..]))?,
                None => unblocked((&*self.socket).write(&bytes[taken..]))?,
            };
            let Some(more @ 1..) = more else { break };
            taken += more;
        }
        Ok(taken)
    }

    /// Fills as much of `buffer` as has arrived, and returns how much.
    pub fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            let more = match &mut self.tls {
                Some(tls) => unblocked(tls.reader().read(&mut buffer[filled..]))?,
                None => unblocked((&*self.socket).read(&mut buffer[filled..]))?,
            };
            match more {
                Some(0) => return Err(Error::Closed),
                Some(more) => filled += more,
                None if self.decrypt()? => {}
                None => break,
            }
        }
        Ok(filled)
    }

    /// Whether TLS has records that the socket has not taken yet.
    pub fn holds_output(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    /// Hands the socket the records that are held. False if it has no room for all.
    fn release(&mut self) -> Result<bool> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            if unblocked(tls.write_tls(&mut &*self.socket))?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Gives TLS more records. False if none has come.
    fn decrypt(&mut self) -> Result<bool> {
        let Some(tls) = &mut self.tls else { return Ok(false) };
        match unblocked(tls.read_tls(&mut &*self.socket))? {
            Some(0) => return Err(Error::Closed),
            Some(_) => {}
            None => return Ok(false),
        }
        let outcome = tls.process_new_packets();
        // A handshake has an answer to send, and a refusal an alert. If the socket has failed, the
        // next call says so.
        _ = self.release();
        Ok(outcome.map(|_| true)?)
    }
}

/// `None` if the call would have had to wait.
fn unblocked(outcome: io::Result<usize>) -> Result<Option<usize>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

/// Sleeps until one of the sockets is ready or has failed, or for `timeout`. A signal ends it early.
#[expect(unsafe_code, reason = "a foreign call")]
pub fn wait<'a, S: AsRawFd + 'a>(
    sockets: impl IntoIterator<Item = (&'a S, Interest)>,
    timeout: Duration,
) {
    let entry = |(socket, Interest { read, write }): (&S, Interest)| libc::pollfd {
        fd: socket.as_raw_fd(),
        events: (libc::POLLIN * i16::from(read)) | (libc::POLLOUT * i16::from(write)),
        revents: 0,
    };
    let mut entries: Vec<_> = sockets.into_iter().map(entry).collect();
    let millis = timeout.as_micros().div_ceil(1000).try_into().unwrap_or(i32::MAX);
    // SAFETY: the pointer and the count are those of `entries`.
    unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as libc::nfds_t, millis) };
}
