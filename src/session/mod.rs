//! One client's session. It has a thread of its own, which also computes.
//!
//! A graph is checked and planned into a `program`, which `execute` runs. A `batch` of products is
//! turned into a graph first.

mod admission;
mod batch;
mod core_choice;
mod execute;
mod graphs;
mod handles;
mod miss_history;
mod program;
mod region;

use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

pub use admission::Admission;
use batch::PreparedBatch;
use execute::Executor;
use graphs::Graphs;
use handles::Handles;
use ork_graph::Operator;
use ork_protocol::mailbox::{End, Mailbox};
use ork_protocol::{
    Channel, ChannelError, ErrorKind, GraphId, Hello, Refusal, Reply, Request, VERSION, Welcome,
    plain_text,
};
use tracing::debug;

use crate::peer::Peer;
use crate::service::Service;
use crate::status;

const HELLO_DEADLINE: Duration = Duration::from_secs(10);
const CAPABILITIES: [&str; 7] =
    ["matmul", "matmul_id", "get_rows", "mailbox", "dma_buf", "graph", "rename"];

/// Why a request has no result.
enum Failure {
    Refused(Refusal),
    /// The session must end without a reply.
    Hangup,
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

struct Session<'a> {
    service: &'a Service,
    peer: &'a Peer,
    channel: Channel,
    handles: Handles<'a>,
    graphs: Graphs,
    executor: Executor<'a>,
    /// Programs often send one batch again and again, so the latest stays prepared.
    last_batch: Option<PreparedBatch>,
    /// The graph that ran most recently.
    last_graph: Option<GraphId>,
}

/// Serves one client until it leaves, breaks the framing, or the daemon stops.
pub fn serve(admission: &Admission) {
    let (service, peer) = (&*admission.service, &*admission.peer);
    let mut channel = Channel::new(Arc::clone(&peer.socket));
    let hello = match greet(&mut channel) {
        Ok(hello) => hello,
        Err(refusal) => return turn_away(service, &mut channel, refusal),
    };
    service.cpu.prefer_big_cores();
    peer.introduce(&hello);
    let executor = Executor::new(service, peer, hello.priority);
    let handles = Handles::new(service, peer);
    Session {
        service,
        peer,
        channel,
        handles,
        graphs: Graphs::default(),
        executor,
        last_batch: None,
        last_graph: None,
    }
    .run();
    debug!(session = peer.id, "closed");
}

/// Sends a last refusal to a client that is about to be disconnected.
pub fn turn_away(service: &Service, channel: &mut Channel, refusal: Refusal) {
    let _ = channel.send(&refuse(service, refusal), None);
}

fn refuse(service: &Service, Refusal { kind, message }: Refusal) -> Reply {
    // A decoder's message may quote a whole frame of the client's.
    let message = plain_text(&message[..message.floor_char_boundary(1000)]);
    debug!("refused: {message}");
    service.refusals.fetch_add(1, Relaxed);
    Reply::Refused(Refusal { kind, message })
}

fn greet(channel: &mut Channel) -> Result<Hello, Refusal> {
    let broken =
        |error: ChannelError| ErrorKind::Protocol.because(format!("expected `hello`: {error}"));
    channel
        .socket()
        .set_read_timeout(Some(HELLO_DEADLINE))
        .map_err(|error| broken(error.into()))?;
    let hello = match channel.receive().map_err(broken)?.0 {
        Request::Hello(hello) if hello.version > 0 => hello,
        Request::Hello(_) => {
            return Err(ErrorKind::Protocol.because("protocol versions start at 1"));
        }
        _ => return Err(ErrorKind::Protocol.because("the first request must be `hello`")),
    };
    channel.socket().set_read_timeout(None).map_err(|error| broken(error.into()))?;
    let welcome = Welcome {
        version: hello.version.min(VERSION),
        daemon: env!("CARGO_PKG_VERSION").into(),
        capabilities: CAPABILITIES.map(String::from).into(),
        operators: Operator::NAMES.iter().map(|&name| name.into()).collect(),
    };
    channel.send(&Reply::Welcome(welcome), None).map_err(broken)?;
    Ok(hello)
}

impl Session<'_> {
    fn run(mut self) {
        while !self.service.is_stopping() {
            let answer = match self.channel.receive() {
                Ok((request, fd)) => catch_unwind(AssertUnwindSafe(|| self.answer(request, fd)))
                    .unwrap_or_else(|_| {
                        Err(ErrorKind::Fault
                            .because("a bug in Ork caused a panic: see its log")
                            .into())
                    }),
                Err(error @ ChannelError::Garbled(_)) => {
                    Err(ErrorKind::Protocol.because(error).into())
                }
                Err(ChannelError::Io(_)) => return,
                Err(error) => {
                    return turn_away(
                        self.service,
                        &mut self.channel,
                        ErrorKind::Protocol.because(error),
                    );
                }
            };
            let reply = match answer {
                Ok(reply) => reply,
                Err(Failure::Refused(refusal)) => refuse(self.service, refusal),
                Err(Failure::Hangup) => return,
            };
            let sent = self.channel.send(&reply, None).or_else(|error| match error {
                ChannelError::TooLong(_) => {
                    let why = ErrorKind::Limit.because(format!("cannot reply: {error}"));
                    self.channel.send(&refuse(self.service, why), None)
                }
                error => Err(error),
            });
            if sent.is_err() {
                return;
            }
        }
    }

    fn answer(&mut self, request: Request, fd: Option<OwnedFd>) -> Result<Reply, Failure> {
        let attached = || {
            fd.ok_or_else(|| {
                ErrorKind::Protocol.because("this request needs a descriptor attached")
            })
        };
        let done = |()| Reply::Done {};
        Ok(match request {
            Request::Run(batch) => Reply::Ran { ops: self.run_batch(batch)? },
            Request::PrepareGraph { region, offset, bytes } => {
                Reply::Prepared { graph: self.prepare_graph(region, offset, bytes)? }
            }
            Request::RunGraph { graph, control, tracked } => {
                Reply::RanGraph(self.run_graph(graph, control, &tracked)?)
            }
            Request::ReleaseGraph { graph } => done(self.release_graph(graph)?),
            Request::Register { sparse } => {
                Reply::Registered { region: self.handles.register(attached()?, sparse)? }
            }
            Request::Unregister { region } => done(self.handles.unregister(region)?),
            Request::Reserve(spec) => Reply::Reserved { weight: self.handles.reserve(spec)? },
            Request::Write { weight, region, offset, bytes } => {
                done(self.handles.write(weight, region, offset, bytes)?)
            }
            Request::Read { weight, first_row, region, offset, bytes } => {
                self.executor.gpu.forget(region, offset..offset.saturating_add(bytes));
                done(self.handles.read_weight(weight, first_row, region, offset, bytes)?)
            }
            Request::Release { weight } => done(self.handles.release(weight)?),
            Request::Rename { name } => {
                self.peer.rename(&name);
                Reply::Done {}
            }
            Request::OpenMailbox {} => done(self.open_mailbox(attached()?)?),
            Request::Explain(question) => {
                Reply::Explanation(status::explain(self.service, &batch::question(question)?))
            }
            Request::Status {} => Reply::Status(Box::new(status::status(self.service, self.peer))),
            Request::SelfTest { backend, switch_on } => {
                Reply::SelfTest { backends: status::self_test(self.service, backend, switch_on) }
            }
            Request::Hello(_) => {
                return Err(ErrorKind::Protocol
                    .because("this session has already said `hello`")
                    .into());
            }
        })
    }

    fn open_mailbox(&mut self, fd: OwnedFd) -> Result<(), Refusal> {
        let mailbox = Mailbox::map(fd.as_fd(), End::Daemon);
        self.channel.attach(mailbox.map_err(|error| ErrorKind::Invalid.because(error))?);
        Ok(())
    }
}
