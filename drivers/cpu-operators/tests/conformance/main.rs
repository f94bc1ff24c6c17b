//! Every operator, on every instruction set that this machine has, against the f64 reference.
//!
//! The cases are in `ork_conformance::rows` and `recurrences.rs`. `case.rs` says what is checked of each.

mod allocations;
mod case;
mod guarded;
mod recurrences;
mod rows;

use ork_cpu_operators::Operators;

#[test]
fn sets_are_found_by_name() {
    let names = Vec::from_iter(Operators::all().iter().map(Operators::name));
    assert_eq!((names[0], names[names.len() - 1]), (Operators::best().name(), "portable"));
    for name in names {
        assert_eq!(Operators::named(name).map(|found| found.name()), Some(name));
    }
    assert!(Operators::named("mmx").is_none());
}
