//! What each operator of a graph should come to, in plain f64 arithmetic.
