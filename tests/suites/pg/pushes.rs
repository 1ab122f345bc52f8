//! Objects that are pulled from one store and pushed into another. The store is the example's.

use fastrand::Rng;
use osd_net::osd::ObjectId;
use osd_net::pg::{
    Change, EVersion, IntervalSet, ObjectInfo, PullOp, RecoveryInfo, RecoveryProgress,
};
use osd_net::{Bytes, codec};

use crate::store::Store;

const VERSION: EVersion = EVersion { epoch: 3, version: 9 };

fn object() -> ObjectId {
    ObjectId::new(1, 5, "name")
}

fn random_write(rng: &mut Rng) -> (u64, Vec<u8>) {
    (rng.u64(..300), Vec::from_iter((0..rng.u8(1..200)).map(|_| rng.u8(..))))
}

fn random_keys(rng: &mut Rng) -> Change {
    Change::OmapSet(Vec::from_iter(
        (0..rng.u8(..9)).map(|_| (vec![rng.u8(..)].into(), vec![rng.u8(..); 9].into())),
    ))
}

fn change(store: &mut Store, changes: impl IntoIterator<Item = Change>) {
    store.apply(changes.into_iter().map(|it| (object(), it)).collect()).unwrap();
}

fn set_info(info: ObjectInfo) -> Change {
    Change::SetAttrs(vec![(ObjectInfo::ATTR.into(), codec::encode(&info))])
}

fn first_pull(copy_subset: IntervalSet, object_exist: bool, is_omap_clean: bool) -> PullOp {
    let recovery_info = RecoveryInfo {
        object: object(),
        version: VERSION,
        size: u64::MAX,
        copy_subset,
        object_exist,
        ..Default::default()
    };
    PullOp {
        object: object(),
        recovery_info,
        recovery_progress: RecoveryProgress { omap_complete: is_omap_clean, ..Default::default() },
    }
}

#[test]
fn an_object_arrives_whole_in_parts_of_any_size_over_any_older_version() {
    for seed in 0..2000 {
        let (mut rng, mut source, mut target) =
            (Rng::with_seed(seed), Store::default(), Store::default());
        let ((offset, data), keys) = (random_write(&mut rng), random_keys(&mut rng));
        let old = [
            Change::Write { offset, data: data.into() },
            keys,
            Change::OmapSetHeader("old".into()),
        ];
        [&mut source, &mut target].into_iter().for_each(|store| change(store, old.clone()));
        change(&mut target, [Change::SetAttrs(vec![("_stale".into(), Bytes::new())])]);

        let ((offset, data), is_omap_clean, is_partial) =
            (random_write(&mut rng), rng.bool(), rng.bool());
        let dirty = if is_partial { offset..offset + data.len() as u64 } else { 0..u64::MAX };
        change(
            &mut source,
            [
                Change::Write { offset, data: data.into() },
                set_info(ObjectInfo {
                    version: VERSION,
                    flags: ObjectInfo::OMAP,
                    ..Default::default()
                }),
            ],
        );
        if !is_omap_clean {
            change(&mut source, [Change::OmapClear, random_keys(&mut rng)]);
        }
        let (mut pull, max_bytes) =
            (first_pull(dirty.into(), is_partial, is_omap_clean && is_partial), rng.u64(1..400));
        for _ in 0..1000 {
            let push = pull.answer(source.get(&object()), max_bytes);
            assert!(push.data.len() as u64 <= max_bytes);
            target.apply(push.changes().unwrap()).unwrap();
            if push.is_last() {
                break;
            }
            (pull.recovery_info, pull.recovery_progress) =
                (push.recovery_info, push.after_progress);
        }
        let [theirs, ours] = [&source, &target].map(|it| {
            Vec::from_iter(
                it.list(ObjectId::MIN..ObjectId::MAX).map(|(id, it)| (id, it.scrub(true))),
            )
        });
        assert_eq!(ours, theirs, "seed {seed}");
    }
}

#[test]
fn an_object_of_another_version_or_with_a_wrong_digest_is_not_pushed() {
    let pushed = |version, flags| {
        let mut store = Store::default();
        change(
            &mut store,
            [
                Change::Write { offset: 0, data: "data".into() },
                set_info(ObjectInfo { version, flags, ..Default::default() }),
            ],
        );
        first_pull((0..u64::MAX).into(), false, false).answer(store.get(&object()), 100).version
    };
    assert_eq!(pushed(VERSION, 0), VERSION);
    assert_eq!(pushed(EVersion { version: 8, ..VERSION }, 0), EVersion::ZERO);
    assert_eq!(pushed(VERSION, ObjectInfo::DATA_DIGEST), EVersion::ZERO);
}

#[test]
fn an_omap_that_a_copy_has_dropped_is_gone_though_the_push_calls_it_clean() {
    let (mut source, mut target) = (Store::default(), Store::default());
    let write = Change::Write { offset: 0, data: "data".into() };
    change(
        &mut source,
        [write.clone(), set_info(ObjectInfo { version: VERSION, ..Default::default() })],
    );
    change(&mut target, [write, Change::OmapSet(vec![("key".into(), "value".into())])]);
    let push = first_pull((0..4).into(), true, true).answer(source.get(&object()), 100);
    target.apply(push.changes().unwrap()).unwrap();
    let [theirs, ours] = [&source, &target].map(|it| it.get(&object()).unwrap().scrub(true));
    assert_eq!(ours, theirs);
}
