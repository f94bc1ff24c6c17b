//! The daemon as its clients see it.

mod products;
mod support;
