"""Which sequence has which page of the cache. It holds numbers alone, and no memory."""

from __future__ import annotations

import hashlib
from array import array
from collections import Counter

from trinn.actors.generation.sequence import Sequence
from trinn.graph.ops.paged import PAGE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Pages:
    """Full pages never change, so sequences with a common prefix share them.

    One that nobody uses stays cached. Cached pages are taken for other uses, the oldest first, once there are
    `kept` pages in all. There are never more than `most`.
    """

    def __init__(self, kept: int) -> None:
        self.count = self.most = 0
        self.users = Counter[int]()
        self.cached: dict[int, None] = {}
        self._kept = kept
        self._free: list[int] = []
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    def next_digest(self, sequence: Sequence) -> bytes | None:
        """The digest of the page that a sequence would compute next, if it could reuse that page instead.

        The sequence's last token must be computed in any case, for the logits.
        """
        number, rest = divmod(sequence.computed, PAGE)
        return None if rest or (number + 1) * PAGE >= len(sequence.tokens) else _digest(sequence, number)

    def reuse(self, sequence: Sequence) -> int:
        """Move a sequence past the pages that are computed already, and say by how many tokens."""
        before = sequence.computed
        while (digest := self.next_digest(sequence)) in self._by_digest:
            number, page = sequence.computed // PAGE, self._by_digest[digest]
            self.cached.pop(page, None)
            self.users[page] += 1
            self._let_go(sequence.pages[number : number + 1])
            sequence.pages[number : number + 1] = [page]
            sequence.computed += PAGE
        return sequence.computed - before

    def provide(self, sequence: Sequence) -> bool:
        """Give a sequence pages for all its tokens, or none if there are too few."""
        missing = pages_for(len(sequence.tokens)) - len(sequence.pages)
        if missing > self.most - len(self.users):
            return False
        sequence.pages += [self._take() for _ in range(missing)]
        return True

    def commit(self, sequence: Sequence, count: int) -> None:
        """Note that `count` more of a sequence's tokens are in the cache."""
        first, sequence.computed = sequence.computed // PAGE, sequence.computed + count
        for number in range(first, sequence.computed // PAGE):
            page, digest = sequence.pages[number], _digest(sequence, number)
            if self._by_digest.setdefault(digest, page) == page:
                self._digests[page] = digest

    def take_back(self, sequence: Sequence) -> None:
        """Free a sequence's pages, the last first, since a page is of no use without those before it."""
        self._let_go(sequence.pages[::-1])
        sequence.pages, sequence.digests, sequence.computed = [], [], 0

    def _take(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self.cached and self.count >= min(self._kept, self.most):
            del self.cached[page := next(iter(self.cached))]
            del self._by_digest[self._digests.pop(page)]
        else:
            page, self.count = self.count, self.count + 1
        self.users[page] = 1
        return page

    def _let_go(self, pages: list[int]) -> None:
        for page in pages:
            self.users[page] -= 1
            if not self.users[page]:
                del self.users[page]
                if page in self._digests:
                    self.cached[page] = None
                else:
                    self._free.append(page)


def _digest(sequence: Sequence, number: int) -> bytes:
    digests = sequence.digests
    while len(digests) <= number:
        tokens = array("q", sequence.tokens[len(digests) * PAGE : (len(digests) + 1) * PAGE])
        before = digests[-1] if digests else sequence.offset.to_bytes(32)
        digests.append(hashlib.blake2b(before + tokens.tobytes(), digest_size=32).digest())
    return digests[number]
