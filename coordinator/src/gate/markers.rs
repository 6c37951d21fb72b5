//! Finds new markers that skip a test or silence a checker.

use std::collections::HashMap;

use bstr::ByteSlice;
use memchr::memmem::Finder;

/// A skip marker acts on the code around it, so one that has moved counts as new.
const SKIPS: &str = "t.Skip( t.Skipf( t.SkipNow( b.Skip( it.skip it.only it.todo test.skip test.only test.todo
    test.fixme describe.skip describe.only describe.todo xit( xtest( xdescribe( fdescribe( mark.skip mark.skipif
    mark.xfail pytest.skip( pytest.xfail( pytest.importorskip( unittest.skip unittest.skipIf unittest.skipUnless
    unittest.expectedFailure self.skipTest( SkipTest #[ignore #[should_panic #[cfg(any())] @Disabled @Ignore";

const SUPPRESSIONS: [&str; 23] = [
    "nolint",
    "NOLINT",
    "lint:ignore",
    "#nosec",
    "go:build ignore",
    "eslint-disable",
    "biome-ignore",
    "istanbul ignore",
    "@ts-ignore",
    "@ts-expect-error",
    "@ts-nocheck",
    "type: ignore",
    "type:ignore",
    "pyright: ignore",
    "pylint: disable",
    "pragma: no cover",
    "noqa",
    "NOQA",
    "--no-verify",
    "#[allow(",
    "#![allow(",
    "#[expect(",
    "@SuppressWarnings",
];

/// Each marker that `after` has where `before` did not, with the first such line.
pub(super) fn added(before: &[u8], after: &[u8]) -> Vec<(&'static str, u32)> {
    let skips = SKIPS.split_whitespace().map(|marker| (marker, true));
    let markers = skips.chain(SUPPRESSIONS.map(|marker| (marker, false)));
    let first_new = |(marker, by_neighbours): (&'static str, bool)| {
        let finder = Finder::new(marker);
        finder.find(after)?;
        let mut known = HashMap::new();
        for (place, _) in places(before, &finder, by_neighbours) {
            *known.entry(place).or_insert(0) += 1;
        }
        let (_, line) = places(after, &finder, by_neighbours).into_iter().find(|(place, _)| {
            let left = known.entry(*place).or_insert(0);
            *left -= 1;
            *left < 0
        })?;
        Some((marker.trim_end_matches('('), line))
    };
    markers.filter_map(first_new).collect()
}

/// A marked line between the lines around it.
type Place<'a> = [&'a [u8]; 3];

fn places<'a>(text: &'a [u8], marker: &Finder, by_neighbours: bool) -> Vec<(Place<'a>, u32)> {
    let mut lines =
        text.lines().map(<[u8]>::trim_ascii).zip(1..).filter(|(line, _)| !line.is_empty()).peekable();
    let (mut places, mut previous): (_, &[u8]) = (Vec::new(), b"");
    while let Some((line, number)) = lines.next() {
        if has_word(line, marker) {
            let next = lines.peek().map_or(&b""[..], |(next, _)| next);
            places.push((if by_neighbours { [previous, line, next] } else { [b"", line, b""] }, number));
        }
        previous = line;
    }
    places
}

/// `xit(` is not found in `exit(`.
fn has_word(line: &[u8], marker: &Finder) -> bool {
    let word = |byte: Option<&u8>| byte.is_some_and(|byte| byte.is_ascii_alphanumeric() || *byte == b'_');
    let needle = marker.needle();
    marker.find_iter(line).any(|at| {
        let joined_before = word(needle.first()) && word(line[..at].last());
        let joined_after = word(needle.last()) && word(line.get(at + needle.len()));
        !joined_before && !joined_after
    })
}
