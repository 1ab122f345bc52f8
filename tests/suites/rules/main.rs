//! The rules that an OSD applies to its clients, and the library's client, in the test kit. `tests/mutations` breaks each of them on
//! purpose, and this suite must then fail.

mod client;
mod fencing;
mod fullness;
mod kit;
mod maps;
mod new_primaries;
mod panics;
mod peers;
mod pg_events;
mod pgs;
mod raw_client;
mod resends;
mod store;
