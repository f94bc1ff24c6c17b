//! Frames on the socket: a length, a count of descriptors, and the message.
//!
//! This uses rustix because it closes the descriptors of a truncated control message.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::Socket;

/// The longest message.
pub const MAX_BYTES: usize = 1 << 20;

const HEADER_BYTES: usize = 8;

/// Why a message did not get through. Only after `Garbled` and `Interrupted` can the channel still
/// be used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ChannelError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the wait was interrupted")]
    Interrupted,
    #[error("a message of {0} bytes is over the limit of {max}", max = MAX_BYTES)]
    TooLong(usize),
    #[error("a frame carried more than one descriptor, or the receiver has none to spare")]
    TooManyDescriptors,
    #[error("a frame declared {declared} descriptors and carried {received}")]
    DescriptorCount { declared: usize, received: usize },
    #[error("the mailbox claims a message of {0} bytes, which it cannot hold")]
    Mailbox(usize),
    #[error("a message could not be read: {0}")]
    Garbled(#[from] rmp_serde::decode::Error),
}

/// Sends one frame. A dead peer is an error, never a `SIGPIPE`.
pub fn send<'a>(
    socket: impl Into<Socket<'a>>,
    message: &[u8],
    fd: Option<BorrowedFd>,
) -> Result<(), ChannelError> {
    let socket = socket.into();
    let len = u32::try_from(message.len()).ok().filter(|_| message.len() <= MAX_BYTES);
    let header = [len.ok_or(ChannelError::TooLong(message.len()))?, fd.is_some().into()]
        .map(u32::to_le_bytes);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    let mut unsent = &mut [IoSlice::new(header.as_flattened()), IoSlice::new(message)][..];
    let mut has_begun = false;
    while !unsent.is_empty() {
        let sent =
            socket.wait(|| sendmsg(socket.stream, unsent, &mut control, SendFlags::NOSIGNAL));
        let sent = if has_begun { sent? } else { sent.map_err(between_frames)? };
        IoSlice::advance_slices(&mut unsent, sent);
        has_begun = true;
        control.clear();
    }
    Ok(())
}

/// Receives one frame into `message`, and returns its descriptor if it has one.
pub fn receive<'a>(
    socket: impl Into<Socket<'a>>,
    message: &mut Vec<u8>,
) -> Result<Option<OwnedFd>, ChannelError> {
    let socket = socket.into();
    let mut header = [[0; 4]; 2];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let first = socket.wait(|| {
        recvmsg(
            socket.stream,
            &mut [IoSliceMut::new(header.as_flattened_mut())],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    });
    let first = first.map_err(between_frames)?;
    let mut fds = Vec::new();
    for control_message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = control_message {
            fds.extend(received);
        }
    }
    if first.flags.contains(ReturnFlags::CTRUNC) || fds.len() > 1 {
        return Err(ChannelError::TooManyDescriptors);
    }
    socket.read_exact(&mut header.as_flattened_mut()[first.bytes..HEADER_BYTES])?;
    let [len, declared] = header.map(|field| u32::from_le_bytes(field) as usize);
    if len > MAX_BYTES {
        return Err(ChannelError::TooLong(len));
    }
    if declared != fds.len() {
        return Err(ChannelError::DescriptorCount { declared, received: fds.len() });
    }
    message.resize(len, 0);
    socket.read_exact(message)?;
    Ok(fds.pop())
}

/// A wait that is given up before a frame's first byte leaves the stream in step.
fn between_frames(error: io::Error) -> ChannelError {
    match error.kind() {
        io::ErrorKind::Interrupted => ChannelError::Interrupted,
        _ => error.into(),
    }
}
