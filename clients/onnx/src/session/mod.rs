//! All that the process shares with the daemon. ONNX Runtime's sessions and threads take turns at it.

mod counts;
mod fork;
mod resident;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use ork_client::{Backend, Client, ErrorKind, Region};
use ork_plugin::{Link, Route, TakenModel, Topic};

pub use self::counts::counts;
use self::resident::Resident;
use crate::HOST;
use crate::partition::Run;

/// A run that outlives this many daemons may be what ends them.
const MOST_RESTARTS: usize = 3;
/// How long a partition stays with ONNX Runtime after the daemon has refused it.
const REFUSAL_PAUSE: Duration = Duration::from_secs(10);

static SESSION: Mutex<Session> = Mutex::new(Session {
    link: None,
    has_tried: false,
    residents: BTreeMap::new(),
    exchange: None,
    refusals: BTreeMap::new(),
    announced: BTreeSet::new(),
    is_inherited: false,
});

pub struct Session {
    /// There is none until a daemon has been reached.
    link: Option<Link>,
    has_tried: bool,
    /// By the ids of their partitions.
    residents: BTreeMap<u64, Resident>,
    /// The region through which every run's inputs and outputs pass.
    exchange: Option<Region>,
    /// When each partition was last refused.
    refusals: BTreeMap<u64, Instant>,
    /// The names and sizes of the models that the user has been told of.
    announced: BTreeSet<(Option<String>, usize)>,
    /// This process is a forked child, and all the daemon's handles are still its parent's.
    is_inherited: bool,
}

pub fn lock() -> MutexGuard<'static, Session> {
    let mut session = SESSION.lock().unwrap_or_else(PoisonError::into_inner);
    if mem::take(&mut session.is_inherited) {
        // Dropping them would close descriptors, which the child may have closed and used again.
        mem::forget((mem::take(&mut session.residents), session.exchange.take()));
        session.refusals.clear();
        session.link.iter_mut().for_each(Link::mark_inherited);
    }
    session
}

impl Session {
    /// The connection, if there is one or it can be made without waiting for the daemon.
    pub fn connect(&mut self) -> Option<Client> {
        let is_first = !mem::replace(&mut self.has_tried, true);
        if self.link.is_none()
            && let Err(error) = self.start(is_first)
            && is_first
        {
            ork_plugin::give_up(error);
        }
        // A daemon may have restarted since the last call, and must not pass for a slow one.
        self.with_daemon(|_, client| Ok(client.status().map(|_| client.clone())?)).ok().flatten()
    }

    fn start(&mut self, is_first: bool) -> Result<()> {
        let client = ork_plugin::connect();
        if is_first {
            fork::watch()?;
            counts().start()?;
        }
        self.link = Some(Link::new(HOST, client?)?);
        Ok(())
    }

    /// Tells the user of a model, and names the session after it if it is the only one.
    pub fn announce(&mut self, model: &TakenModel, route: Route) {
        let Some(link) = &mut self.link else { return };
        if let Some(name) = model.name.as_ref().filter(|_| self.residents.is_empty()) {
            link.name_after(name);
        }
        // Some programs make a session for each request.
        if self.announced.insert((model.name.clone(), model.bytes)) {
            link.announce(model, route);
        }
    }

    /// Computes a run's outputs on the daemon. Returns false if ONNX Runtime must do so instead.
    pub fn compute(&mut self, run: Run) -> Result<bool> {
        let (id, backend) = (run.partition.id, run.partition.settings.route.backend);
        if self.refusals.get(&id).is_some_and(|when| when.elapsed() < REFUSAL_PAUSE) {
            return Ok(false);
        }
        let error = match self.with_daemon(|session, client| session.compute_on(client, run)) {
            Ok(result) => return Ok(result.is_some()),
            Err(error) => error,
        };
        let topic = match (kind(&error), backend) {
            (None, _) => Topic::Operator,
            (Some(ErrorKind::Limit), None | Some(Backend::Cpu)) => Topic::Memory,
            (_, None) => Topic::Refusal,
            // A backend that the user has named never falls back.
            (_, Some(_)) => return Err(error),
        };
        if kind(&error).is_some() {
            self.refusals.insert(id, Instant::now());
        }
        HOST.keeps(topic, "a run", format_args!("{error:#}"));
        Ok(false)
    }

    /// Frees what the daemon holds for a partition.
    pub fn release(&mut self, partition: u64) {
        self.residents.remove(&partition);
        self.refusals.remove(&partition);
        if self.residents.is_empty() {
            self.exchange = None;
        }
    }

    /// Calls the daemon, and again after it has restarted. There is no result if it stays away.
    fn with_daemon<T>(
        &mut self,
        work: impl Fn(&mut Self, &Client) -> Result<T>,
    ) -> Result<Option<T>> {
        for _ in 0..=MOST_RESTARTS {
            let client = self.link.as_mut().and_then(|link| link.wait_for_client(|| false));
            let Some(client) = client.cloned() else { return Ok(None) };
            match work(self, &client) {
                Err(error) if kind(&error) == Some(ErrorKind::Disconnected) => {
                    self.link.iter_mut().for_each(Link::mark_lost);
                    self.drop_handles();
                }
                result => return result.map(Some),
            }
        }
        HOST.keeps(Topic::Refusal, "a run", "the daemon ends whenever it is given one");
        self.link.iter_mut().for_each(Link::keep_away);
        Ok(None)
    }

    fn compute_on(&mut self, client: &Client, run: Run) -> Result<()> {
        let partitions = self.residents.len();
        let resident = match self.residents.entry(run.partition.id) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Resident::send(client, run)?),
        };
        resident.trim(partitions);
        if let Some(report) = resident.compute(client, &mut self.exchange, run)? {
            counts().add_call(&report);
        }
        Ok(())
    }

    /// Drops the handles of a connection that has ended. Each is made again when a run needs it.
    fn drop_handles(&mut self) {
        self.residents.clear();
        self.refusals.clear();
        self.exchange = None;
    }
}

/// The kind of the daemon's refusal, if that is what an error is.
fn kind(error: &Error) -> Option<ErrorKind> {
    error.downcast_ref().map(ork_client::Error::kind)
}
