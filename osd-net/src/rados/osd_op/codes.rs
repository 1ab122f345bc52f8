//! Ceph's `CEPH_OSD_OP_*` codes, and the flags of one operation.

pub(super) const READ: u16 = 0x1201;
pub(super) const STAT: u16 = 0x1202;
pub(super) const SPARSE_READ: u16 = 0x1205;
pub(super) const NOTIFY: u16 = 0x1206;
pub(super) const NOTIFY_ACK: u16 = 0x1207;
pub(super) const ASSERT_VER: u16 = 0x1208;
pub(super) const LIST_SNAPS: u16 = 0x120a;
pub(super) const OMAP_GET_KEYS: u16 = 0x1211;
pub(super) const OMAP_GET_VALS: u16 = 0x1212;
pub(super) const OMAP_GET_HEADER: u16 = 0x1213;
pub(super) const OMAP_GET_VALS_BY_KEYS: u16 = 0x1214;
pub(super) const OMAP_CMP: u16 = 0x1219;
pub(super) const CHECKSUM: u16 = 0x121f;
pub(super) const CMP_EXT: u16 = 0x1220;
pub(super) const GET_XATTR: u16 = 0x1301;
pub(super) const GET_XATTRS: u16 = 0x1302;
pub(super) const CMP_XATTR: u16 = 0x1303;
pub(super) const CALL: u16 = 0x1401;
pub(super) const PG_NLS: u16 = 0x1505;
pub(super) const WRITE: u16 = 0x2201;
pub(super) const WRITE_FULL: u16 = 0x2202;
pub(super) const TRUNCATE: u16 = 0x2203;
pub(super) const ZERO: u16 = 0x2204;
pub(super) const DELETE: u16 = 0x2205;
pub(super) const APPEND: u16 = 0x2206;
pub(super) const TRIM_TRUNC: u16 = 0x2209;
pub(super) const CREATE: u16 = 0x220d;
pub(super) const WATCH: u16 = 0x220f;
pub(super) const OMAP_SET_VALS: u16 = 0x2215;
pub(super) const OMAP_SET_HEADER: u16 = 0x2216;
pub(super) const OMAP_CLEAR: u16 = 0x2217;
pub(super) const OMAP_RM_KEYS: u16 = 0x2218;
pub(super) const SET_ALLOC_HINT: u16 = 0x2223;
pub(super) const WRITE_SAME: u16 = 0x2226;
pub(super) const OMAP_RM_KEY_RANGE: u16 = 0x222c;
pub(super) const SET_XATTR: u16 = 0x2301;
pub(super) const RM_XATTR: u16 = 0x2304;

/// Ceph's `do_osd_ops` sets no result for these operations if they succeed, so a positive one of the
/// operation before them stands.
pub(super) const KEEPS_RESULT: [u16; 7] = [
    STAT,
    ASSERT_VER,
    OMAP_GET_KEYS,
    OMAP_GET_VALS,
    OMAP_GET_HEADER,
    OMAP_GET_VALS_BY_KEYS,
    OMAP_CMP,
];

/// These bits of a code give the type of the operation.
pub(super) const TYPE_MASK: u16 = 0x0f00;
/// The type of the operations that call an object class.
pub(super) const TYPE_CALL: u16 = 0x0400;
/// The type of the operations that address a placement group.
pub(super) const TYPE_PG: u16 = 0x0500;

/// These bits of a code say how the operation accesses its object.
pub(super) const MODE_MASK: u16 = 0xf000;
/// These bits of a code are set if the operation reads the object, and if it changes it.
pub(super) const MODE_READ: u16 = 0x1000;
pub(super) const MODE_WRITE: u16 = 0x2000;

pub(super) const FLAG_EXCLUSIVE: u32 = 1;
pub(super) const FLAG_FAIL_OK: u32 = 2;

/// These are the two ways in which `CMP_XATTR` compares.
pub(super) const COMPARE_AS_TEXT: u8 = 1;
pub(super) const COMPARE_AS_NUMBER: u8 = 2;
