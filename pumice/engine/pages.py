"""The KV pool's books: which pages are held, and which hold a prefix that another request could reuse."""

from bisect import bisect_left, insort
from collections import OrderedDict
from hashlib import blake2b

TOKEN_BYTES = 4  # contents are the bytes of an int32 array


def chain(parent: bytes, content: bytes) -> bytes:
    """Names a whole prefix, from the name of all but its last page and the tokens in that page."""
    return blake2b(parent + content, digest_size=20).digest()


def common_tokens(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (size * 8 - difference.bit_length()) // (8 * TOKEN_BYTES)


class PagePool:
    """Pages 1 to `capacity`; page 0 is the model's scratch.

    The device runs steps in order, so a page may change hands while a step that uses it is still in flight.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.holders = [0] * (capacity + 1)
        self.free = list(range(capacity, 0, -1))
        self.idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, least recently used first
        self._published: dict[int, tuple[bytes, bytes]] = {}  # page: the prefix before it, and its content
        self._followers: dict[bytes, list[tuple[bytes, int]]] = {}  # prefix: contents and pages, sorted

    @property
    def available(self) -> int:
        return len(self.free) + len(self.idle)

    @property
    def next_taken(self) -> int:
        return self.free[-1] if self.free else next(iter(self.idle))

    def take(self) -> int:
        self.forget(self.next_taken)
        page = self.free.pop()
        self.holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        self.holders[page] += 1
        self.idle.pop(page, None)

    def release(self, page: int) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        if page in self._published:
            self.idle[page] = None
        else:
            self.free.append(page)

    def publish(self, page: int, prefix: bytes, content: bytes) -> None:
        """Offers a held page for reuse. Its holder may still write after `content`, and publish it again."""
        self.forget(page)
        self._published[page] = (prefix, content)
        insort(self._followers.setdefault(prefix, []), (content, page))

    def find(self, prefix: bytes, content: bytes) -> tuple[int, int]:
        """The page after `prefix` that starts most like `content`, and how many tokens agree."""
        followers = self._followers.get(prefix, [])
        at = bisect_left(followers, (content, 0))
        neighbours = followers[max(at - 1, 0) : at + 1]
        length, page = max(((common_tokens(content, other), page) for other, page in neighbours), default=(0, 0))
        return page, length

    def withdraw(self, prefix: bytes, content: bytes) -> None:
        """Stops offering the pages after `prefix` that hold `content` or a start of it."""
        for other, page in list(self._followers.get(prefix, [])):
            if content.startswith(other):
                self.forget(page)

    def forget(self, page: int) -> None:
        if page not in self._published:
            return
        prefix, content = self._published.pop(page)
        followers = self._followers[prefix]
        del followers[bisect_left(followers, (content, page))]
        if not followers:
            del self._followers[prefix]
        if page in self.idle:
            del self.idle[page]
            self.free.append(page)
