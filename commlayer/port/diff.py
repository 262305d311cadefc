"""The line diff between a file and its port."""

from __future__ import annotations

import bisect
import difflib
import itertools
import os
from pathlib import Path

from rapidfuzz.distance import Indel

#: How many lines away from its expected place a changed line's original is sought.
_NEAR = 20


class Diff(difflib.SequenceMatcher):  # type: ignore[type-arg]
    """difflib's hunks over rapidfuzz's matches. difflib's own matching takes minutes on a long file with many edits."""

    def __init__(self, old: bytes, new: bytes) -> None:
        super().__init__(None, (), ())
        self._old, self._new = old.splitlines(keepends=True), new.splitlines(keepends=True)
        blocks = Indel.editops(self._old, self._new).as_matching_blocks()
        self._blocks = [difflib.Match(*block) for block in blocks]

    def get_matching_blocks(self) -> list[difflib.Match]:
        return self._blocks

    def old_line(self, line: int) -> int:
        """Return the line of the old text from which a line of the new one came, both counted from 1."""
        after = bisect.bisect_right(self._blocks, line - 1, key=lambda block: block.b)
        old, new, size = self._blocks[after - 1] if after else (0, 0, 0)
        if line <= new + size:
            return old + line - new
        # The line has changed. Take the most similar one of the changed old lines around its place.
        end = self._blocks[after].a
        place = min(old + line - 1 - new, end)
        near = range(max(old + size, place - _NEAR), min(end, place + _NEAR))
        closest = min(
            near,
            key=lambda at: (Indel.normalized_distance(self._old[at], self._new[line - 1]), abs(at - place)),
            default=place,
        )
        return min(closest + 1, len(self._old))

    def unified(self, path: Path) -> bytes:
        """Return a patch for ``patch -p0``, in the file's own encoding and line ends."""
        out = [b"--- %s\n+++ %s\n" % (os.fsencode(path), os.fsencode(path))]
        for hunk in self.get_grouped_opcodes(3):
            (_, i, _, j, _), (_, _, i_end, _, j_end) = hunk[0], hunk[-1]
            out.append(b"@@ -%s +%s @@\n" % (_span(i, i_end), _span(j, j_end)))
            for tag, i, i_end, j, j_end in hunk:
                removed = zip(itertools.repeat(b" " if tag == "equal" else b"-"), self._old[i:i_end])
                added = zip(itertools.repeat(b"+"), () if tag == "equal" else self._new[j:j_end])
                for sign, line in (*removed, *added):
                    out.append(sign + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n"))
        return b"".join(out)


def _span(start: int, stop: int) -> bytes:
    """Write a hunk's lines, counted from 1. An empty range is named after the line before it."""
    return b"%d,%d" % (start + 1 if stop > start else start, stop - start)
