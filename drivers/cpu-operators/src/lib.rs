//! The CPU's row operators and recurrences.
