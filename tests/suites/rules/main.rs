//! The rules that an OSD applies to its clients, in the test kit. `tests/mutations` breaks each of them on
//! purpose, and this suite must then fail.

mod fencing;
mod fullness;
mod kit;
mod maps;
mod panics;
mod peers;
mod pgs;
mod raw_client;
mod resends;
mod store;
