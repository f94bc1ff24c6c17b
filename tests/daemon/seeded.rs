//! The fuzzers' properties on seeded inputs.

use fastrand::Rng;

use crate::properties::{frames, graphs, mailbox, requests};

fn inputs(count: u64) -> impl Iterator<Item = Vec<u8>> {
    (0..count).map(|seed| {
        let mut input = vec![0; 400];
        Rng::with_seed(seed).fill(&mut input);
        input
    })
}

#[test]
fn the_frame_decoder_survives_damaged_conversations() {
    let conversation = include_bytes!("../../fuzz/seeds/frames/conversation");
    let sound = frames::check(conversation);
    assert!(sound >= 15);

    let mut rng = Rng::with_seed(1);
    let mut damaged = || {
        let mut input = conversation[..rng.usize(3..conversation.len())].to_vec();
        for _ in 0..rng.usize(..6) {
            // The first bytes choose the descriptors.
            let reach = if rng.u8(..4) == 0 { 3 } else { input.len() };
            input[rng.usize(..reach)] = rng.u8(..);
        }
        input
    };
    let understood: usize = (0..1500).map(|_| frames::check(&damaged())).sum();
    assert!(understood > 3000, "only {understood} requests were reached");
    inputs(200).for_each(|noise| _ = frames::check(&noise));
}

#[test]
fn the_mailbox_delivers_whole_messages_and_survives_scribbling() {
    let delivered: usize = inputs(1000).map(|input| mailbox::check(&input)).sum();
    assert!(delivered > 300, "only {delivered} messages took the mailbox");
}

#[test]
fn a_batch_is_refused_whole_or_matches_the_model() {
    let mut session = requests::Session::open();
    let ran = inputs(3000).filter(|input| session.check(input)).count();
    assert!((500..2500).contains(&ran), "{ran} ran, so one side is barely tried");
}

#[test]
fn a_graph_gives_the_same_bytes_fused_as_node_by_node_and_matches_the_reference() {
    let mut session = graphs::Session::open(3);
    let (mut fused, mut compared) = (0, 0);
    for coverage in inputs(500).map(|input| session.check_valid(&input)) {
        (fused, compared) = (fused + coverage.fused, compared + coverage.compared_with_reference);
    }
    assert!(fused > 300 && compared > 2500, "only {fused} fused and {compared} compared");
}

#[test]
fn a_graph_with_mistakes_is_refused_whole_or_stays_in_bounds() {
    let mut session = graphs::Session::open(1);
    let ran = inputs(2000).filter(|input| session.check_spoiled(input)).count();
    assert!((200..1500).contains(&ran), "{ran} ran, so one side is barely tried");
}
