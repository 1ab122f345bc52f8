//! The trace context that a client sends with a request.

use std::fmt;

use super::request::OsdOp;

/// Names the span of the client's trace that has sent a request. It is shown as a `traceparent` of W3C Trace
/// Context, which OpenTelemetry's propagators read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TraceContext {
    /// The id of the whole trace.
    pub trace_id: u128,
    /// The id of the client's span.
    pub span_id: u64,
    /// The trace's flags. The lowest bit says that it is sampled.
    pub flags: u8,
}

impl fmt::Display for TraceContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-{:02x}", self.trace_id, self.span_id, self.flags)
    }
}

impl OsdOp {
    /// Returns the client's trace context, if it traces this request. That is the OpenTelemetry context of Ceph 19
    /// and later, or else the one of blkin.
    #[inline]
    pub fn trace_context(&self) -> Option<TraceContext> {
        let rare = self.rare.as_ref()?;
        // The first byte of an OpenTelemetry context says that it is valid.
        let of_open_telemetry = rare.span.as_ref().and_then(|span| {
            let (trace_id, rest) = span.get(1..)?.split_first_chunk()?;
            let (span_id, rest) = rest.split_first_chunk()?;
            Some((u128::from_be_bytes(*trace_id), u64::from_be_bytes(*span_id), *rest.first()?))
        });
        let of_blkin = |at: usize| u64::from_le_bytes(std::array::from_fn(|n| rare.trace[at + n]));
        let (trace_id, span_id, flags) =
            of_open_telemetry.unwrap_or((of_blkin(0).into(), of_blkin(8), 1));
        (trace_id != 0).then_some(TraceContext { trace_id, span_id, flags })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rados::Operation;

    #[test]
    fn either_kind_of_context_is_shown_as_a_traceparent() {
        let mut op = OsdOp::with_operations(1, "name", [Operation::Stat]).with_locator_key("key");
        let shown = |op: &OsdOp| {
            Some(OsdOp::decode(op.clone().encode()).unwrap().trace_context()?.to_string())
        };
        assert_eq!(shown(&op), None);
        op.rare.as_mut().unwrap().trace[..9].copy_from_slice(&[0xab, 0, 0, 0, 0, 0, 0, 0, 7]);
        assert_eq!(shown(&op).unwrap(), "00-000000000000000000000000000000ab-0000000000000007-01");
        op.rare.as_mut().unwrap().span = Some([1].into_iter().chain(1..=24).chain([0]).collect());
        assert_eq!(shown(&op).unwrap(), "00-0102030405060708090a0b0c0d0e0f10-1112131415161718-00");
    }
}
