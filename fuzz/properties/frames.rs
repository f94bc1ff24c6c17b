//! Any bytes and descriptors on a socket give the frames that they spell, and then an error. No
//! descriptor stays open.

use std::io::{IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use ork_protocol::{Channel, ChannelError, Request, frame};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use super::choices::Choices;

/// Returns how many requests were understood.
pub fn check(input: &[u8]) -> usize {
    let mut choices = Choices(input);
    let counts = [(); 2].map(|()| choices.of(&[0, 1, 2, 5]));
    let cut = choices.below(256);
    let mut stream = choices.bytes(1 << 16);

    let (sender, receiver) = UnixStream::pair().unwrap();
    let (attached, mut watcher) = UnixStream::pair().unwrap();
    let (first, second) = stream.split_at(cut.min(stream.len()));
    for (bytes, count) in [first, second].into_iter().zip(counts) {
        send_with(&sender, bytes, &vec![attached.as_fd(); count]);
    }
    drop((sender, attached));

    let (mut channel, mut understood) = (Channel::new(receiver), 0);
    loop {
        match (channel.receive::<Request>(), next_frame(&mut stream)) {
            (Ok((request, fd)), Some((declared, message))) => {
                assert_eq!(declared, u32::from(fd.is_some()));
                assert_eq!(rmp_serde::from_slice::<Request>(message).unwrap(), request);
                let encoded = rmp_serde::to_vec_named(&request).unwrap();
                assert_eq!(rmp_serde::from_slice::<Request>(&encoded).unwrap(), request);
                understood += 1;
            }
            (Ok(_), None) => panic!("a request came from no whole frame"),
            (Err(ChannelError::Garbled(_)), frame) => assert!(frame.is_some()),
            (Err(error), frame) => {
                let is_sound = counts == [0, 0] && frame.is_some_and(|(declared, _)| declared == 0);
                assert!(!is_sound, "a sound frame gave: {error}");
                break;
            }
        }
    }
    drop(channel);
    watcher.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    assert_eq!(watcher.read(&mut [0]).expect("a descriptor was left open"), 0);
    understood
}

/// Sends bytes with up to 100 descriptors, whatever the protocol allows.
pub fn send_with(socket: &UnixStream, bytes: &[u8], fds: &[BorrowedFd]) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(100))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(fds.is_empty() || control.push(SendAncillaryMessage::ScmRights(fds)));
    let sent = sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL);
    assert_eq!(sent, Ok(bytes.len()));
}

/// The declared descriptors and the message, as `docs/protocol.md` lays them out.
fn next_frame<'a>(stream: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    let mut field = || Some(u32::from_le_bytes(stream.split_off(..4)?.try_into().unwrap()));
    let (len, declared) = (field()? as usize, field()?);
    Some((declared, stream.split_off(..len).filter(|_| len <= frame::MAX_BYTES)?))
}
