//! The connection to the daemon, which may restart, or stay away.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use bytesize::ByteSize;
use ork_client::graph::Control;
use ork_client::{Client, ConnectOptions, Result, WeightSpec};

use crate::start::{DAEMON_POLL, DAEMON_WAIT};
use crate::{Event, HostLibrary, Placement, Route, percentage, say};

/// While the daemon is away, looking for it takes at most one part in this many of the time.
const LOOKING_SHARE: u32 = 100;
/// How long a daemon is left alone after this program's work has ended it again and again.
const KEEP_AWAY: Duration = Duration::from_secs(600);

/// A connection that is made again when it ends.
pub struct Link {
    host: HostLibrary,
    client: Client,
    control: Arc<Control>,
    state: State,
    /// The model after which the session is named.
    name: Option<String>,
}

/// What a plug-in has taken of a model.
pub struct TakenModel {
    /// The name of its file, without the folder, if that is known.
    pub name: Option<String>,
    /// The matrices, as the daemon gets them.
    pub matrices: Vec<WeightSpec>,
    /// What it has taken, as the model stores it.
    pub bytes: usize,
    /// All of the model, measured in the same way, if that is known.
    pub whole_bytes: Option<usize>,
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
    pub fn new(host: HostLibrary, client: Client) -> Result<Self> {
        Ok(Self {
            host,
            control: Control::new(&client)?.into(),
            client,
            state: State::Connected,
            name: None,
        })
    }

    /// The latest connection, which may have ended.
    pub fn last_client(&self) -> &Client {
        &self.client
    }

    /// The control for the latest connection's runs.
    pub fn control(&self) -> &Arc<Control> {
        &self.control
    }

    /// Tells the user how much of a model Ork has taken, and where that will run.
    pub fn announce(&self, model: &TakenModel, route: Route) {
        // A file's name may hold anything, and `{:?}` keeps it on one line.
        let name = model.name.as_ref().map_or("the model".into(), |name| format!("{name:?}"));
        let size = ByteSize(model.bytes as u64);
        let amount = match model.whole_bytes {
            Some(whole) => {
                let share = (model.bytes as f64 / whole as f64).min(1.0);
                format!("{} of {name} ({size})", percentage(share))
            }
            None => format!("{size} of {name}"),
        };
        match Placement::of(&self.client, &model.matrices, route) {
            Ok(placement) => say(format_args!("took {amount}: {placement}")),
            Err(_) => say(format_args!("took {amount}")),
        }
        Event::Model.record(name);
    }

    /// Has `status` show a model's name for this session, unless the user has chosen one.
    pub fn name_after(&mut self, model: &str) {
        if env::var_os("ORK_NAME").is_none_or(|name| name.is_empty()) {
            self.name = Some(model.into());
            // An earlier daemon refuses, and goes on showing the program's name.
            let _ = self.client.rename(model);
        }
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
            State::Away { .. } => self.look(DAEMON_POLL),
        };
        (self.state == State::Connected).then_some(&self.client)
    }

    /// As [`Link::try_client`], but a daemon that has just gone is waited for, until `should_stop`.
    pub fn wait_for_client(&mut self, should_stop: impl Fn() -> bool) -> Option<&Client> {
        if self.try_client().is_none() && self.state == State::Lost {
            say("the daemon has gone; waiting for it to come back");
            let deadline = Instant::now() + DAEMON_WAIT;
            while let Err(error) = self.look(Duration::from_secs(1)) {
                if should_stop() {
                    self.mark_lost();
                    break;
                }
                if Instant::now() > deadline {
                    let HostLibrary(host) = self.host;
                    say(format_args!("graphs stay with {host} until the daemon is back: {error}"));
                    break;
                }
                thread::sleep(DAEMON_POLL);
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
        let options = self.name.iter().fold(options.clone(), ConnectOptions::name);
        *self = Self { name: self.name.clone(), ..Self::new(self.host, options.connect()?)? };
        Ok(())
    }
}
