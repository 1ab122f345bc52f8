//! Ceph's `CEPH_OSD_OP_*` codes, and the flags of one operation.

macro_rules! codes {
    ($($name:ident = $code:literal, $shown:literal;)+) => {
        $(pub(super) const $name: u16 = $code;)+

        /// Returns an operation's name in Ceph's logs and dumps.
        pub(super) fn name_of(code: u16) -> Option<&'static str> {
            match code {
                $($name => Some($shown),)+
                _ => None,
            }
        }
    };
}

codes! {
    READ = 0x1201, "read";
    STAT = 0x1202, "stat";
    SPARSE_READ = 0x1205, "sparse-read";
    NOTIFY = 0x1206, "notify";
    NOTIFY_ACK = 0x1207, "notify-ack";
    ASSERT_VER = 0x1208, "assert-version";
    LIST_SNAPS = 0x120a, "list-snaps";
    OMAP_GET_KEYS = 0x1211, "omap-get-keys";
    OMAP_GET_VALS = 0x1212, "omap-get-vals";
    OMAP_GET_HEADER = 0x1213, "omap-get-header";
    OMAP_GET_VALS_BY_KEYS = 0x1214, "omap-get-vals-by-keys";
    OMAP_CMP = 0x1219, "omap-cmp";
    CHECKSUM = 0x121f, "checksum";
    CMP_EXT = 0x1220, "cmpext";
    GET_XATTR = 0x1301, "getxattr";
    GET_XATTRS = 0x1302, "getxattrs";
    CMP_XATTR = 0x1303, "cmpxattr";
    CALL = 0x1401, "call";
    PG_NLS = 0x1505, "pgnls";
    WRITE = 0x2201, "write";
    WRITE_FULL = 0x2202, "writefull";
    TRUNCATE = 0x2203, "truncate";
    ZERO = 0x2204, "zero";
    DELETE = 0x2205, "delete";
    APPEND = 0x2206, "append";
    TRIM_TRUNC = 0x2209, "trimtrunc";
    CREATE = 0x220d, "create";
    WATCH = 0x220f, "watch";
    OMAP_SET_VALS = 0x2215, "omap-set-vals";
    OMAP_SET_HEADER = 0x2216, "omap-set-header";
    OMAP_CLEAR = 0x2217, "omap-clear";
    OMAP_RM_KEYS = 0x2218, "omap-rm-keys";
    SET_ALLOC_HINT = 0x2223, "set-alloc-hint";
    WRITE_SAME = 0x2226, "write-same";
    OMAP_RM_KEY_RANGE = 0x222c, "omap-rm-key-range";
    SET_XATTR = 0x2301, "setxattr";
    RM_XATTR = 0x2304, "rmxattr";
}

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
