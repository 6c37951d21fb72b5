//! The frames that a container's shim sends. Input: a piece size, then the stream.

use gantry_worker::frame::{Decoder, Frame, MAX_DATA, Step};

use crate::{PIECE_SIZES, choose};

pub fn check(mut input: &[u8]) {
    let piece_size = choose(&mut input, &PIECE_SIZES);
    let whole = decode([input]);
    assert_eq!(decode(input.chunks(piece_size)), whole, "cutting the stream changed its frames");

    let mut encoded = Vec::new();
    for frame in whole.iter().flatten() {
        assert!(frame.data.len() <= MAX_DATA);
        assert_eq!(&Frame::with_fields(frame.kind, frame.number, &frame.fields()), frame);
        frame.encode(&mut encoded);
        if let Some(step) = Step::from_frame(frame) {
            assert_eq!(Step::from_frame(&step.to_frame(frame.number).unwrap()), Some(step));
        }
    }
    let rest = input.strip_prefix(&encoded[..]).expect("the frames do not encode to what was read");
    assert!(decode([rest]).iter().all(Option::is_none), "a whole frame was left unread");
}

/// A malformed frame is `None`, and ends the stream.
fn decode<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<Option<Frame>> {
    let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
    for piece in pieces {
        decoder.push(piece);
        while let Some(popped) = decoder.pop().transpose() {
            frames.push(popped.ok());
            if frames.last() == Some(&None) {
                return frames;
            }
        }
    }
    frames
}
