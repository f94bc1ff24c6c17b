//! The client processes, each of which writes a byte for every few operations that it has checked.

use std::io::Read;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, io};

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::client::OPS_PER_BYTE;

const CLIENTS: usize = 64;
/// A client that checks nothing for this long has hung.
const HUNG_AFTER: Duration = Duration::from_secs(30);

pub struct Crowd<'a> {
    socket: &'a Path,
    rng: Rng,
    members: Vec<Member>,
    checked: usize,
}

struct Member {
    process: Child,
    progress: io::PipeReader,
    seed: u64,
    heard: Instant,
}

impl<'a> Crowd<'a> {
    pub fn start(socket: &'a Path, mut rng: Rng) -> Result<Self> {
        let members =
            (0..CLIENTS).map(|_| Member::start(socket, rng.u64(..))).collect::<Result<_>>()?;
        Ok(Self { socket, rng, members, checked: 0 })
    }

    pub fn checked(&self) -> usize {
        self.checked
    }

    /// Counts progress, and fails if a client has given up or gone silent.
    pub fn inspect(&mut self) -> Result<()> {
        for Member { process, progress, seed, heard } in &mut self.members {
            if let Some(status) = process.try_wait()? {
                bail!("the client with seed {seed} ended with {status}");
            }
            if let Ok(bytes @ 1..) = progress.read(&mut [0; 4096]) {
                self.checked += bytes * OPS_PER_BYTE;
                *heard = Instant::now();
            }
            ensure!(heard.elapsed() < HUNG_AFTER, "the client with seed {seed} hangs");
        }
        Ok(())
    }

    /// Kills a client, and starts another. One that has gone quiet is spared, to be found hanging.
    pub fn replace_one(&mut self) -> Result<bool> {
        let victim = &mut self.members[self.rng.usize(..CLIENTS)];
        let is_active = victim.heard.elapsed() < HUNG_AFTER / 10;
        if is_active {
            *victim = Member::start(self.socket, self.rng.u64(..))?;
        }
        Ok(is_active)
    }

    /// Returns how many were killed.
    pub fn kill_all(mut self) -> Result<usize> {
        self.inspect().map(|()| CLIENTS)
    }
}

impl Member {
    fn start(socket: &Path, seed: u64) -> Result<Self> {
        let (progress, stdout) = io::pipe()?;
        fcntl(&progress, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let mut command = Command::new(env::current_exe()?);
        command.arg("--client-of").arg(socket).args(["--seed", &seed.to_string()]);
        let process = command.stdin(Stdio::null()).stdout(stdout).spawn()?;
        Ok(Self { process, progress, seed, heard: Instant::now() })
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
