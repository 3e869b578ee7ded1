//! Replaces a running server with its binary's new version, on the same socket.
//!
//! Shells, Docker and systemd all wait on the process that they started, so that one never leaves.
//! It runs the first *generation* of the server, and beside that the *keeper*, which starts each
//! later generation as its child. The keeper also has the listening socket, a private pager, the
//! signals and systemd's watchdog. An upgrade goes like this:
//!
//! 1. The keeper asks the serving generation to describe itself, and to take no more changes.
//! 2. It starts the *successor*, which loads the same models and says that it is ready.
//! 3. The successor is told to serve, and the old generation to retire. If the successor fails
//!    instead, the old one is told to resume.

pub mod follower;
mod generation;
pub mod keeper;
mod link;
pub mod messages;
pub mod requests;
pub mod successor;
