//! The connection to the daemon, which may restart, or stay away.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use ork_client::graph::Control;
use ork_client::{Client, ConnectOptions, Result};

use crate::{Host, say};

/// How long a daemon that has gone is given to come back.
const RESTART_WAIT: Duration = Duration::from_secs(20);
const RESTART_POLL: Duration = Duration::from_millis(100);
/// While the daemon is away, looking for it takes at most one part in this many of the time.
const LOOKING_SHARE: u32 = 100;
/// How long a daemon is left alone after this program's work has ended it again and again.
const KEEP_AWAY: Duration = Duration::from_secs(600);

/// A connection that is made again when it ends.
pub struct Link {
    host: Host,
    client: Client,
    control: Arc<Control>,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Connected,
    /// The connection is the parent process's.
    Inherited,
    /// The daemon has gone, and has not been waited for yet.
    Lost,
    /// It has been waited for in vain.
    Away {
        next_look: Instant,
    },
}

impl Link {
    /// Starts with this connection. `host` is named when the daemon stays away.
    pub fn new(host: Host, client: Client) -> Result<Self> {
        Ok(Self { host, control: Control::new(&client)?.into(), client, state: State::Connected })
    }

    /// The latest connection, which may have ended.
    pub fn last_client(&self) -> &Client {
        &self.client
    }

    /// The control for the latest connection's runs.
    pub fn control(&self) -> &Arc<Control> {
        &self.control
    }

    /// Notes that this is a forked child, which must connect for itself.
    pub fn mark_inherited(&mut self) {
        // A child that makes itself a daemon closes every descriptor, and its own files then get
        // their numbers. So the parent's are never closed here.
        mem::forget((self.client.clone(), Arc::clone(&self.control)));
        self.state = State::Inherited;
    }

    /// Notes that the connection has ended.
    pub fn mark_lost(&mut self) {
        self.state = State::Lost;
    }

    /// Leaves the daemon to its other clients for a while.
    pub fn keep_away(&mut self) {
        self.state = State::Away { next_look: Instant::now() + KEEP_AWAY };
    }

    /// The connection, if there is one or it can be made without waiting for the daemon.
    pub fn try_client(&mut self) -> Option<&Client> {
        let _ = match self.state {
            State::Connected | State::Lost => Ok(()),
            State::Inherited => self.connect(&Client::options()).inspect_err(|_| self.mark_lost()),
            State::Away { next_look } if Instant::now() < next_look => Ok(()),
            State::Away { .. } => self.look(RESTART_POLL),
        };
        (self.state == State::Connected).then_some(&self.client)
    }

    /// As [`Link::try_client`], but a daemon that has just gone is waited for, until `should_stop`.
    pub fn wait_for_client(&mut self, should_stop: impl Fn() -> bool) -> Option<&Client> {
        if self.try_client().is_none() && self.state == State::Lost {
            say("the daemon has gone; waiting for it to come back");
            let deadline = Instant::now() + RESTART_WAIT;
            while let Err(error) = self.look(Duration::from_secs(1)) {
                if should_stop() {
                    self.mark_lost();
                    break;
                }
                if Instant::now() > deadline {
                    let Host(host) = self.host;
                    say(format_args!("graphs stay with {host} until the daemon is back: {error}"));
                    break;
                }
                thread::sleep(RESTART_POLL);
            }
        }
        (self.state == State::Connected).then_some(&self.client)
    }

    /// Under socket activation, connecting takes all of `timeout` if the daemon cannot start.
    fn look(&mut self, timeout: Duration) -> Result<()> {
        let start = Instant::now();
        self.connect(&Client::options().timeout(timeout))
            .inspect(|()| say("the daemon is back; sending it the weights again"))
            .inspect_err(|_| {
                self.state = State::Away { next_look: start + LOOKING_SHARE * start.elapsed() }
            })
    }

    fn connect(&mut self, options: &ConnectOptions) -> Result<()> {
        *self = Self::new(self.host, options.connect()?)?;
        Ok(())
    }
}
