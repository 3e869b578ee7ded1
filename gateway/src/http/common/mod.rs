//! The APIs share these ways to parse a request and to send a reply.

pub mod attachments;
pub mod content_blocks;
pub mod conversation;
pub mod fields;
pub mod messages;
pub mod options;
pub mod parts;
pub mod reply;
pub mod schema;
pub mod surrogates;
pub mod tools;
pub mod vectors;
