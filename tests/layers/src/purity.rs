//! What a pure layer must not mention, because the simulator could not control it.

use crate::resolve::{Target, resolve};
use crate::source::{Crate, Reference, ReferenceKind};

/// A kind of thing that a pure layer must not use.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Impurity {
    pub(crate) what: &'static str,
    pub(crate) fix: &'static str,
}

const TOKIO: Impurity =
    Impurity { what: "tokio", fix: "Return an action or a deadline, and let the runtime wait." };
const CLOCK: Impurity = Impurity { what: "a clock", fix: "Take the current time as an argument." };
const LOCK: Impurity =
    Impurity { what: "a lock", fix: "Take `&mut self`, and let the runtime hold the lock." };
const SOCKET: Impurity =
    Impurity { what: "a socket", fix: "Take and return bytes, and let a transport move them." };
const THREAD: Impurity = Impurity { what: "threads", fix: "Move that work to the runtime." };
const CONNECTION: Impurity =
    Impurity { what: "`Connection`", fix: "Use an id or a type parameter instead of the handle." };

/// Returns the impurity that `reference` names, if there is one.
pub(crate) fn impurity(source: &Crate, reference: &Reference) -> Option<Impurity> {
    if reference.kind == ReferenceKind::Method {
        return (reference.path == ["elapsed"]).then_some(CLOCK);
    }
    let path = match resolve(source, reference.module, &reference.path) {
        Target::Module(_) => return None,
        Target::Item { name, .. } => return (name == "Connection").then_some(CONNECTION),
        Target::External(path) => path,
    };
    let path: Vec<_> = path.iter().map(String::as_str).collect();
    let mentions = |names: &[&str]| path.iter().any(|segment| names.contains(segment));
    match path[..] {
        ["tokio", ..] => Some(TOKIO),
        [.., "Instant" | "SystemTime", "now" | "elapsed"] | ["rustix", "time", ..] => Some(CLOCK),
        ["parking_lot" | "dashmap", ..] => Some(LOCK),
        _ if mentions(&["Mutex", "RwLock", "Condvar", "Barrier"]) => Some(LOCK),
        ["rustix", "net", ..] | ["std", "os", "unix", "net", ..] => Some(SOCKET),
        _ if mentions(&["TcpStream", "TcpListener", "UdpSocket"]) => Some(SOCKET),
        ["std", "thread", ..] | ["rustix", "thread", ..] | [.., "thread_local"] => Some(THREAD),
        _ => None,
    }
}
