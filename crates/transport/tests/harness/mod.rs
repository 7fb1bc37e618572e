//! What the tests of the network transports share. Each includes this folder by its path.

#![allow(dead_code, reason = "each transport's tests use a part of it")]

mod hosts;
mod processes;

pub use hosts::*;
pub use processes::*;
