//! Messages of any length arrive whole and in order. Once a client has scribbled on the mailbox
//! they may not, but every wait still ends and nothing outside the mailbox is touched.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use ork_protocol::mailbox::{BYTES, End, Mailbox};
use ork_protocol::{Channel, Hello, Priority, Request, SharedMemory};
use rustix::net::{RecvFlags, recv};

use super::choices::Choices;

const SLOT: usize = BYTES / 2;

/// Returns how many messages came whole through the mailbox, not the socket.
pub fn check(input: &[u8]) -> usize {
    let mut choices = Choices(input);
    let memory = File::from(SharedMemory::new_memfd(BYTES).unwrap());
    let (client, daemon) = UnixStream::pair().unwrap();
    let mut ends = [(client, End::Client), (daemon, End::Daemon)].map(|(socket, end)| {
        // One thread plays both ends, so an empty socket must not block.
        socket.set_nonblocking(true).unwrap();
        let mut channel = Channel::new(socket);
        channel.attach(Mailbox::map(memory.as_fd(), end).unwrap());
        channel
    });

    let (mut is_intact, mut through_mailbox) = (true, 0);
    for version in 0..=choices.of(&[1, 3, 7]) {
        let [sender, receiver] = &mut ends;
        let len = choices.of(&[0, 0, 0, SLOT - 200]) + choices.below(256);
        let sent =
            Request::Hello(Hello { version, name: "x".repeat(len), priority: Priority::Batch });
        let fd = (choices.below(8) == 7).then(|| memory.as_fd());

        is_intact &= !scribble(&memory, &mut choices);
        let was_sent = sender.send(&sent, fd).is_ok();
        is_intact &= !scribble(&memory, &mut choices);
        let on_socket = recv(receiver.socket(), &mut [0], RecvFlags::PEEK).is_ok();
        let received = receiver.receive::<Request>();
        if is_intact {
            let (request, attached) = received.unwrap();
            assert!(was_sent && request == sent && attached.is_some() == fd.is_some());
            through_mailbox += usize::from(!on_socket);
        }
        ends.reverse();
    }
    through_mailbox
}

/// Sometimes overwrites a state, a length or the start of a message.
fn scribble(memory: &File, choices: &mut Choices) -> bool {
    let at = choices.of(&[0, SLOT]) + choices.of(&[0, 4, 8, 16, 64]);
    let number = match choices.below(16) {
        13 => choices.below(4),
        14 => choices.of(&[0, SLOT - 128, u32::MAX as usize - 255]) + choices.below(256),
        15 => {
            let len = choices.below(256);
            memory.write_all_at(choices.bytes(len), at as u64).unwrap();
            return true;
        }
        _ => return false,
    };
    memory.write_all_at(&number.to_le_bytes()[..4], at as u64).unwrap();
    true
}
