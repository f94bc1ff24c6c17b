//! The row operators.

use ork_conformance::rows::arithmetic::ROPE;
use ork_conformance::rows::{PLAIN, Runner, Spacing, Suite};
use ork_cpu_operators::Operators;
use ork_graph::DataType::I32;
use ork_graph::{Operator, Rope};

use crate::case::Sets;

fn check(_name: &str, list: fn(&dyn Runner)) {
    list(&Sets::all());
}

ork_conformance::row_tests!(check);

#[test]
fn rope_keeps_no_stale_angles() {
    // A change of set would discard them anyway.
    let best = Sets(vec![Operators::best()]);
    let suite = &mut Suite::new(&best);
    let with_factors = Rope { has_factors: true, ..ROPE };
    for rope in [ROPE, Rope { base: 1e4, ..ROPE }, with_factors, with_factors, ROPE] {
        suite.input(PLAIN, &[128]).input_with((I32, Spacing::Dense), &[1], |_, _| 77.0);
        if rope.has_factors {
            suite.input_in(PLAIN, &[64], 1.0..8.0);
        }
        suite.check(Operator::Rope(rope), PLAIN, &[128]);
    }
    assert_eq!(suite.count, 5);
}
