//! What must be true of each parser, whatever it reads. A target panics when it is not. `make fuzz` runs them.

#![allow(clippy::unwrap_used, reason = "a panic is how a target reports a find")]

mod frames;
mod packs;
mod requests;
mod streams;
mod yaml;

pub type Target = fn(&[u8]);

pub fn target(name: &str) -> Option<Target> {
    Some(match name {
        "frames" => frames::check,
        "packs" => packs::check,
        "requests" => requests::check,
        "streams" => streams::check,
        "yaml" => yaml::check,
        _ => return None,
    })
}

/// Takes one byte from the input, as a choice among `options`. In a seed, the digit `0` picks the first.
fn choose<T: Copy>(input: &mut &[u8], options: &[T]) -> T {
    let byte = input.split_off_first().map_or(0, |byte| byte.wrapping_sub(b'0'));
    options[usize::from(byte) % options.len()]
}

/// The sizes of the pieces in which a stream may arrive.
const PIECE_SIZES: [usize; 6] = [1, 2, 3, 7, 10, 64];
