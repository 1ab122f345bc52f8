//! The fixed-point logarithm that a straw2 bucket draws with.
//!
//! The argument is split into a power of two, a coarse factor `1 + k/128` and a fine factor
//! `1 + k/32768`. The logarithms of the two factors come from tables with 48 fractional bits.
//! Ceph's tables are not exact, and placement depends on their errors, so ours have the same.

use std::sync::LazyLock;

/// This is what [`log2`] would give for its largest argument if it were exact.
pub(super) const MAX_LOG: i64 = 16 << 44;

/// Ceph's logarithm of the coarse factor 2.
const COARSE_TWO: u64 = 0xffff_0000_0000;

/// Ceph's logarithm of a fine factor is too large by this much, but for the exceptions below.
const FINE_ERROR: u64 = 0x1_4770_0000;

/// These fine factors have an exact logarithm.
const EXACT_FINE: [u64; 21] = [
    0, 1, 203, 216, 222, 233, 237, 238, 239, 243, 244, 245, 246, 248, 249, 250, 251, 252, 253, 254,
    255,
];

/// These fine factors have an error of their own.
#[rustfmt::skip]
const OTHER_FINE_ERRORS: [(u64, u64); 23] = [
    (56, 0x1_3ed9_b9b0), (127, 0x3a4f_4285), (134, 0xd5e8_95a5), (181, 0xeee4_abc5),
    (184, 0x1_4340_b8bf), (188, 0x833e_b34b), (193, 0xe43e_ed13), (198, 0x95ad_3c32),
    (199, 0x9f2a_5b80), (200, 0xe2f4_5e65), (207, 0x1_2cba_cd37), (210, 0x1_144d_0710),
    (212, 0xdac5_961c), (225, 0xbf46_f5f9), (227, 0x5a42_d14a), (228, 0x9eac_5357),
    (229, 0x217c_fafc), (231, 0xd2d5_723c), (235, 0x1_21cb_06eb), (236, 0x1_3ac6_617a),
    (240, 0x9df6_bfdd), (241, 0xfa8d_3579), (247, 0x1595_5a58),
];

/// For each coarse factor, its reciprocal rounded up and its logarithm.
static COARSE: LazyLock<[(u64, u64); 129]> = LazyLock::new(|| {
    std::array::from_fn(|k| {
        let numerator = 128 + k as u64;
        let log = if k == 128 { COARSE_TWO } else { exact_log2(numerator << 8) };
        ((128_u64 << 48).div_ceil(numerator), log)
    })
});

static FINE: LazyLock<[u64; 256]> = LazyLock::new(|| {
    std::array::from_fn(|k| {
        let k = k as u64;
        let usual = if EXACT_FINE.contains(&k) { 0 } else { FINE_ERROR };
        let other = OTHER_FINE_ERRORS.iter().find(|(factor, _)| *factor == k);
        exact_log2(32768 + k) + other.map_or(usual, |(_, error)| *error)
    })
});

/// Returns about `log2(value + 1)`, with 44 fractional bits.
pub(super) fn log2(value: u16) -> i64 {
    let argument = u64::from(value) + 1;
    let exponent = argument.ilog2().min(15);
    let mantissa = argument << (15 - exponent);
    let (reciprocal, coarse) = COARSE[(mantissa >> 8) as usize - 128];
    let fine = FINE[usize::from(((mantissa * reciprocal) >> 48) as u8)];
    ((u64::from(exponent) << 44) + ((coarse + fine) >> 4)) as i64
}

/// Returns the logarithm of `mantissa / 32768`, which must be from 1 to below 2, rounded down to 48
/// fractional bits. Floating point is not precise enough for that.
fn exact_log2(mantissa: u64) -> u64 {
    // The number has 63 fractional bits. Squaring it shifts its logarithm left by one bit.
    let mut number = u128::from(mantissa) << 48;
    (0..48).fold(0, |log, _| {
        number = (number * number) >> 63;
        let bit = number >> 64;
        number >>= bit;
        log << 1 | bit as u64
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A wrong entry changes about one draw in a billion, so no comparison of placements finds it.
    #[test]
    fn the_sum_of_all_values_is_that_of_cephs_tables() {
        assert_eq!(
            (0..=u16::MAX).map(|value| log2(value) as u64).sum::<u64>(),
            16_783_591_338_754_560_694
        );
    }
}
