//! Ceph's `MOSDOp` and `MOSDOpReply`: a client's operations on one object, and their results.
//!
//! | Module | Job |
//! | --- | --- |
//! | `request`, `request_codec`, `reply` | The two messages |
//! | `operation`, `decode_operation`, `encode_operation`, `codes` | The typed operations |
//! | `encoded_operation` | An operation as it travels, and its header |
//! | `demands` | What the rules need to know of a request |
//! | `reply_size` | How much room its reply needs |
//! | `validity` | The requests and operations that no store need see |
//! | `admission` | The check that a request may still run |
//! | `output`, `omap_page`, `errno` | What an operation gives back |
//! | `object_id` | An object's full name |
//! | `summary`, `trace` | What a request says about itself, for dumps and traces |
//! | `unsolicited` | Watch events and backoffs |

mod admission;
mod codes;
mod common;
mod decode_operation;
mod demands;
mod encode_operation;
mod encoded_operation;
mod errno;
mod object_id;
mod omap_page;
mod operation;
mod output;
mod reply;
mod reply_size;
mod request;
mod request_codec;
mod summary;
mod trace;
mod unsolicited;
mod validity;

pub(crate) use self::admission::{Admission, Gate};
pub use self::errno::Errno;
pub(crate) use self::object_id::CEPH_NOSNAP;
pub use self::object_id::ObjectId;
pub use self::operation::{ChecksumKind, Comparison, Operation, Truncation, WatchAction};
pub use self::output::{CloneInfo, ListedObject, Listing, Output, Stat};
pub(crate) use self::reply::KeptReply;
pub use self::reply::OsdOpReply;
pub(crate) use self::reply_size::ReplySize;
pub use self::request::{OsdOp, RequestId, SnapContext};
pub(crate) use self::summary::OpSummary;
pub use self::trace::TraceContext;
pub use self::unsolicited::{Backoff, BackoffAction, WatchEvent, Watcher};

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Payload;

    fn request() -> OsdOp {
        let writes = [Operation::write(512, "abc"), Operation::write_full("defg")];
        let others = [Operation::read(1, 2), Operation::Stat, Operation::Delete];
        OsdOp::with_operations(7, "name", writes.into_iter().chain(others))
            .with_tid(9)
            .in_namespace("space")
            .placed(3, 0xabcd_0003, 21)
    }

    #[test]
    fn a_request_survives_encoding() {
        let request = request();
        assert_eq!(OsdOp::decode(request.clone().encode()), Ok(request));
    }

    #[test]
    fn a_reply_stops_at_the_first_error_and_keeps_each_output_apart() {
        let reply = OsdOpReply::performing(&request(), |operation| match operation {
            Operation::Read { .. } => Ok(Output::data("ef")),
            Operation::Stat => Err(Errno::NO_ENTRY),
            Operation::Delete => panic!("this comes after the error"),
            _ => Ok(Output::default()),
        });
        assert!(!reply.has_changes());
        let reply = OsdOpReply::decode(reply.encode()).unwrap();
        assert_eq!((reply.tid(), reply.result()), (9, Err(Errno::NO_ENTRY)));
        let outputs: Vec<_> =
            reply.results().map(|it| it.result().map(|_| it.payload().len())).collect();
        assert_eq!(outputs, [Ok(0), Ok(0), Ok(2), Err(Errno::NO_ENTRY), Ok(0)]);
    }

    #[test]
    fn a_write_that_leaves_nothing_answers_as_a_read_does() {
        let request = OsdOp::with_operations(1, "name", [Operation::Delete, Operation::read(0, 0)]);
        let outcome = |has_changes| {
            let output = Output::data("ab").with_changes(has_changes);
            let reply = OsdOpReply::performing(&request, |_| Ok(output.clone()));
            (reply.has_changes(), reply.into_data().map(|data| data.len()))
        };
        assert_eq!([true, false].map(outcome), [(true, Ok(0)), (false, Ok(4))]);
    }

    #[test]
    fn a_call_that_writes_gives_data_only_if_asked_and_only_64_bytes() {
        let call = Operation::Call { class: "a".into(), method: "b".into(), input: Payload::new() };
        let outcome = |is_write, flags, len| {
            let mut request = OsdOp::with_operations(1, "name", [call.clone()]);
            (request.writes, request.flags) = (Some(is_write), flags);
            let reply = OsdOpReply::performing(&request, |_| Ok(Output::data(vec![1; len])));
            reply.into_data().map(|data| data.len())
        };
        assert_eq!(outcome(false, 0, 65), Ok(65));
        assert_eq!(outcome(true, 0, 65), Ok(0));
        assert_eq!(outcome(true, common::FLAG_RETURN_VEC, 64), Ok(64));
        assert_eq!(outcome(true, common::FLAG_RETURN_VEC, 65), Err(Errno::OVERFLOW));
    }

    #[test]
    fn every_pg_operation_names_no_object_and_shares_its_request_with_no_other_kind() {
        for code in [0x1501, 0x1502, 0x1503, 0x1504, 0x1505, 0x1506, 0x1507] {
            let other = Operation::Other { code, arguments: [0; 28], data: Payload::new() };
            let request = OsdOp::with_operations(1, "", [other.clone()]);
            assert_eq!((request.is_listing(), request.check_flags()), (true, Ok(())));
            let mixed = OsdOp::with_operations(1, "", [other, Operation::Stat]);
            assert_eq!(mixed.check_flags(), Err(Errno::INVALID));
        }
    }

    #[test]
    fn a_listing_of_snapshots_addresses_the_head() {
        let request = OsdOp::with_operations(1, "name", [Operation::ListSnapshots]);
        assert_eq!((request.snapshot(), request.check_flags()), (None, Ok(())));
        let mixed = OsdOp::with_operations(1, "name", [Operation::ListSnapshots, Operation::Stat]);
        assert_eq!(mixed.check_flags(), Err(Errno::INVALID));
    }

    #[test]
    fn a_reply_gives_up_halves_of_its_page_until_one_entry_is_left() {
        let list = Operation::OmapGetKeys { after: "".into(), max: 9 };
        let request = OsdOp::with_operations(1, "name", [list]);
        let page = |count, has_more| {
            let output = Output::omap_keys(vec!["key".into(); count], has_more);
            OsdOpReply::performing(&request, |_| Ok(output.clone()))
        };
        let shorter = page(3, false).with_shorter_page().unwrap();
        assert_eq!(shorter.clone().encode().data.to_vec(), page(1, true).encode().data.to_vec());
        assert_eq!(shorter.with_shorter_page(), None);
    }

    #[test]
    fn every_truncation_is_an_error() {
        let whole = request().encode();
        for len in 0..whole.front.len() {
            assert!(OsdOp::decode(whole.clone().with_front(whole.front.slice(..len))).is_err());
        }
        assert!(OsdOp::decode(whole.with_data("abc")).is_err());
    }
}
