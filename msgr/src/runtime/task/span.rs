//! The `tracing` span `connection{id, peer, transport}`, which encloses all that a session logs.

use tracing::Span;
use tracing::level_filters::LevelFilter;
use tracing::span::EnteredSpan;

use crate::runtime::mailbox::Mailbox;
use crate::transport::TransportKind;

/// The span is created when it is first needed, because debug logging may be switched on while the
/// connection is open. It is boxed so that a connection which logs nothing stays small.
#[derive(Default)]
pub(super) struct ConnectionSpan(Option<Box<(Span, TransportKind)>>);

impl ConnectionSpan {
    /// Enters the span. While debug logging is off, this costs one atomic load.
    #[inline]
    pub(super) fn enter(&mut self, mailbox: &Mailbox) -> Option<EnteredSpan> {
        if LevelFilter::current() < LevelFilter::DEBUG {
            self.0 = None;
            return None;
        }
        self.current(mailbox).map(Span::entered)
    }

    /// A change of transport gets a new span, because tracing's usual formatter prints both values
    /// of a field that was recorded twice.
    #[cold]
    fn current(&mut self, mailbox: &Mailbox) -> Option<Span> {
        let transport = mailbox.status(|status| status.transport);
        if self.0.as_ref().is_none_or(|known| known.1 != transport) {
            let (id, peer) = (mailbox.id, mailbox.peer_addr);
            let span = tracing::debug_span!(parent: None, "connection", id, %peer, %transport);
            self.0 = (!span.is_disabled()).then(|| Box::new((span, transport)));
        }
        self.0.as_ref().map(|known| known.0.clone())
    }
}
