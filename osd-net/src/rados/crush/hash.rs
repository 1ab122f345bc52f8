//! The `rjenkins` hashes of a few words and of a name. They are built on Robert Jenkins's 96-bit mix function.

const SEED: u32 = 1_315_423_911;

/// These two words fill up the arguments of the mix function.
const FILLERS: [u32; 2] = [231_232, 1232];

/// Hashes `inputs`. The words are numbered: first the inputs, then the two fillers. Each round
/// mixes three of them or of the result, which has the number after theirs.
#[inline]
fn hash<const N: usize>(inputs: [u32; N], rounds: &[[usize; 3]]) -> u32 {
    let mut words = [0; 7];
    words[..N].copy_from_slice(&inputs);
    words[N..N + 2].copy_from_slice(&FILLERS);
    words[N + 2] = inputs.iter().fold(SEED, |result, input| result ^ input);
    for &[a, b, c] in rounds {
        [words[a], words[b], words[c]] = mix([words[a], words[b], words[c]]);
    }
    words[N + 2]
}

#[inline]
fn mix([mut a, mut b, mut c]: [u32; 3]) -> [u32; 3] {
    for [first, second, third] in [[13, 8, 13], [12, 16, 5], [3, 10, 15]] {
        a = a.wrapping_sub(b).wrapping_sub(c) ^ (c >> first);
        b = b.wrapping_sub(c).wrapping_sub(a) ^ (a << second);
        c = c.wrapping_sub(a).wrapping_sub(b) ^ (b >> third);
    }
    [a, b, c]
}

/// Hashes an object's name, which is Jenkins's `lookup2` with the initial value 0.
pub(crate) fn hash_name(name: &[u8]) -> u32 {
    const GOLDEN_RATIO: u32 = 0x9e37_79b9;
    let words_of = |block: &[u8; 12]| {
        [0, 4, 8].map(|at| u32::from_le_bytes(std::array::from_fn(|byte| block[at + byte])))
    };
    let absorb = |state: [u32; 3], words: [u32; 3]| {
        mix(std::array::from_fn(|index| state[index].wrapping_add(words[index])))
    };
    let (blocks, rest) = name.as_chunks();
    let state = blocks.iter().map(words_of).fold([GOLDEN_RATIO, GOLDEN_RATIO, 0], absorb);
    // The last block has at most 11 bytes, and its third word makes room for the length.
    let [a, b, c] = words_of(&std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0)));
    absorb(state, [a, b, (c << 8).wrapping_add(name.len() as u32)])[2]
}

pub(crate) fn hash2(inputs: [u32; 2]) -> u32 {
    hash(inputs, &[[0, 1, 4], [2, 0, 4], [1, 3, 4]])
}

pub(super) fn hash3(inputs: [u32; 3]) -> u32 {
    hash(inputs, &[[0, 1, 5], [2, 3, 5], [4, 0, 5], [1, 3, 5], [4, 2, 5]])
}

pub(super) fn hash4(inputs: [u32; 4]) -> u32 {
    hash(inputs, &[[0, 1, 6], [2, 3, 6], [0, 4, 6], [5, 1, 6], [2, 4, 6], [5, 3, 6]])
}
