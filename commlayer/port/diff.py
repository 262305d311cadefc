"""Compares a file with its port, in time that grows with its length. difflib's grows with length times changes."""

from __future__ import annotations

import bisect
import difflib
import itertools
import os
from pathlib import Path


class Diff(difflib.SequenceMatcher):  # type: ignore[type-arg]
    def __init__(self, old: bytes, new: bytes) -> None:
        self._old, self._new = old.splitlines(keepends=True), new.splitlines(keepends=True)
        super().__init__(None, (), ())
        self._blocks = self._match()

    def get_matching_blocks(self) -> list[difflib.Match]:
        return self._blocks

    def _match(self) -> list[difflib.Match]:
        old, new, blocks = self._old, self._new, []
        i = j = 0
        while (found := self._next_common(i, j)) is not None:
            start, other = found
            while start > i and other > j and old[start - 1] == new[other - 1]:
                start, other = start - 1, other - 1
            i, j = start, other
            while i < len(old) and j < len(new) and old[i] == new[j]:
                i, j = i + 1, j + 1
            blocks.append(difflib.Match(start, other, i - start))
        return [*blocks, difflib.Match(len(old), len(new), 0)]

    def _next_common(self, i: int, j: int) -> tuple[int, int] | None:
        """Find the nearest line that both have. A blank one would be no sign that they are in step again."""
        in_old: dict[bytes, int] = {}
        in_new: dict[bytes, int] = {}
        for step in range(max(len(self._old) - i, len(self._new) - j)):
            for lines, place, seen in ((self._old, i + step, in_old), (self._new, j + step, in_new)):
                if place < len(lines) and (line := lines[place]).strip():
                    seen.setdefault(line, place)
                    if line in in_old and line in in_new:
                        return in_old[line], in_new[line]
        return None

    def new_line(self, line: int) -> int:
        """Give the place in the new text of a line of the old one, both counted from 1."""
        after = bisect.bisect_right(self._blocks, line - 1, key=lambda block: block.a)
        start, other, _ = self._blocks[after - 1] if after else (0, 0, 0)
        limit = self._blocks[after].b if after < len(self._blocks) else len(self._new)
        return max(1, min(other + line - start, limit + 1, len(self._new)))

    def unified(self, path: Path) -> bytes:
        """Give what ``patch -p0`` applies, in the file's own encoding and line ends."""
        out = [b"--- %s\n+++ %s\n" % (os.fsencode(path), os.fsencode(path))]
        for hunk in self.get_grouped_opcodes(3):
            (_, i, _, j, _), (_, _, i_end, _, j_end) = hunk[0], hunk[-1]
            out.append(b"@@ -%d,%d +%d,%d @@\n" % (i + (i_end > i), i_end - i, j + (j_end > j), j_end - j))
            for tag, i, i_end, j, j_end in hunk:
                removed = zip(itertools.repeat(b" " if tag == "equal" else b"-"), self._old[i:i_end])
                added = zip(itertools.repeat(b"+"), () if tag == "equal" else self._new[j:j_end])
                for sign, line in (*removed, *added):
                    out.append(sign + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n"))
        return b"".join(out)
