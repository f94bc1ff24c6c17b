//! The CPU driver, through its public interface.

mod conformance;
