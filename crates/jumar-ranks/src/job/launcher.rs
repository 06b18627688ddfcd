//! Living under `mpiexec`, which starts the processes and tells them of each other.
//!
//! It is spoken to in PMI 1, lines of `key=value` words on an inherited socket. No MPI library is used.

#![expect(unsafe_code, reason = "foreign calls")]

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, RawFd};
use std::thread::sleep;
use std::time::Duration;

use jumar_graph::{Error, Result};

/// When it ends a job, the launcher drops any output that it has not yet passed on.
const LAST_WORDS: Duration = Duration::from_millis(250);
/// How long a busy launcher may take even to read the output.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
/// The status of a rank that has itself ended the job.
pub const ABORTED: libc::c_int = 70;

/// What a launcher has said about this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launched {
    /// Its rank.
    pub rank: usize,
    ranks: usize,
    /// Open MPI's launcher gives none.
    socket: Option<RawFd>,
}

impl Launched {
    /// `None` unless this process is one of several.
    pub fn detect() -> Option<Self> {
        let number = |name: &str| std::env::var(name).ok()?.parse::<usize>().ok();
        let socket = number("PMI_FD").and_then(|socket| RawFd::try_from(socket).ok());
        // A rank's children inherit its variables, but not its socket.
        // SAFETY: the call takes no pointer, and only asks about the descriptor.
        if socket.is_some_and(|socket| unsafe { libc::fcntl(socket, libc::F_GETFD) } < 0) {
            return None;
        }
        let by = |prefix: &str, socket| {
            let (rank, ranks) =
                (number(&format!("{prefix}_RANK"))?, number(&format!("{prefix}_SIZE"))?);
            (ranks > 1 && rank < ranks).then_some(Self { rank, ranks, socket })
        };
        by("PMI", socket).or_else(|| by("OMPI_COMM_WORLD", None))
    }

    /// Waits for all ranks to start, and gives each one's host as the launcher was told to call it.
    ///
    /// The program is first started again as a child, in which alone this returns. So it must come
    /// before anything that should not be done twice.
    pub fn hosts(self) -> Result<Vec<String>> {
        if let Some(socket) = self.socket {
            super::keeper::become_child(self.rank)?;
            // SAFETY: the call takes no pointer, and leaves the descriptor open.
            unsafe { libc::fcntl(socket, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
        self.call("init pmi_version=1 pmi_subversion=1", "rc")?;
        let own = std::env::var("MPIR_CVAR_CH3_INTERFACE_HOSTNAME");
        self.publish("host", &own.unwrap_or_else(|_| super::process::host_name()))?;
        (0..self.ranks).map(|rank| self.look_up("host", rank)).collect()
    }

    /// Has the launcher end a job that this process will not go on with. The other ranks might wait
    /// for it, and the launcher for a host that is out of reach.
    pub fn give_up(self) {
        // Ranks speak in turn, so any wait beyond what is needed lets the next repeat the message.
        const GLANCE: Duration = Duration::from_millis(5);
        let glances = EXIT_TIMEOUT.div_duration_f32(GLANCE) as usize;
        (0..glances).take_while(|_| has_unread_output()).for_each(|_| sleep(GLANCE));
        sleep(LAST_WORDS);
        if self.send("abort exitcode=1").is_ok() {
            // It kills us, unless it is out of reach. An exit before that would add its own report
            // to our message.
            sleep(Duration::from_secs(1));
            super::process::exit(ABORTED);
        }
    }

    /// Gives this rank's `value`, which has no space in it, and waits until all ranks have given theirs.
    pub(super) fn publish(self, key: &str, value: &str) -> Result<()> {
        let (space, rank) = (self.call("get_my_kvsname", "kvsname")?, self.rank);
        self.call(&format!("put kvsname={space} key={key}-{rank} value={value}"), "rc")?;
        self.call("barrier_in", "cmd").map(drop)
    }

    pub(super) fn look_up(self, key: &str, rank: usize) -> Result<String> {
        let space = self.call("get_my_kvsname", "kvsname")?;
        self.call(&format!("get kvsname={space} key={key}-{rank}"), "value")
    }

    /// Without this, the launcher would take the end of this process for a failure.
    pub(super) fn take_leave(self) -> Result<()> {
        self.call("finalize", "cmd").map(drop)
    }

    /// Gives a command, and returns the value of `key` in the reply.
    fn call(self, command: &str, key: &str) -> Result<String> {
        let mut reply = String::new();
        // The launcher sends nothing unasked, so the buffer takes no more than the line.
        self.send(command)
            .and_then(|socket| BufReader::new(&*socket).read_line(&mut reply))
            .map_err(|error| Error::at("mpiexec", error))?;
        let value =
            |key| reply.split_whitespace().find_map(|it| it.strip_prefix(key)?.strip_prefix('='));
        let found = value(key).filter(|_| value("rc").is_none_or(|code| code == "0"));
        let problem = || format!("it answered {command:?} with {:?}", reply.trim());
        found.map(Into::into).ok_or_else(|| Error::at("mpiexec", problem()))
    }

    fn send(self, command: &str) -> io::Result<ManuallyDrop<File>> {
        let socket = self.socket.ok_or_else(|| {
            io::Error::other(
                "this is Open MPI's launcher or another that gives no PMI_FD, and jumar needs \
                 MPICH's; install it (apt install mpich) and start the job with mpiexec.mpich",
            )
        })?;
        // SAFETY: `detect` found the descriptor open, and nothing closes it.
        let mut socket = ManuallyDrop::new(unsafe { File::from_raw_fd(socket) });
        socket.write_all(format!("cmd={command}\n").as_bytes()).map(|()| socket)
    }
}

/// Whether anything is still in the pipe that carries standard error to the launcher.
fn has_unread_output() -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: this request writes one `int`, and only if it succeeds.
    unsafe { libc::ioctl(libc::STDERR_FILENO, libc::FIONREAD, &raw mut bytes) };
    bytes > 0
}
