"""The bookkeeping of pages: which are in use, and the tree of prefixes that they hold."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

Tokens = tuple[int, ...]


@dataclass(eq=False)
class Page:
    """A page with a `parent` is published: other requests can find it, and nothing writes to it."""

    index: int
    users: int = 1
    tokens: Tokens = ()
    parent: "Page | None" = None
    children: dict[Tokens, "Page"] = field(default_factory=dict)


class PagePool:
    """Allocates the pages from `first` up to `end`, each of `size` tokens.

    A published page that nobody uses is idle, and stays in the tree until its memory is needed.
    Whoever uses a page uses all before it too, and releases the last one first, so the page that
    has been idle longest is always a leaf. Beyond `most_idle`, idle pages are reused before
    untouched ones, which bounds the resident memory.
    """

    def __init__(self, first: int, end: int, size: int, most_idle: int, most_states: int) -> None:
        self.size, self.total = size, end - first
        self._fresh, self._end = first, end
        self._most_idle, self._most_states = most_idle, most_states
        self._free: list[int] = []
        self._idle: OrderedDict[Page, None] = OrderedDict()
        # A hybrid model's state after a page's last token. It is not kept in `Page`, whose
        # reference cycles would keep it alive after the pool.
        self.states: OrderedDict[Page, object] = OrderedDict()
        self._roots: dict[Hashable, Page] = {}

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return len(self._free) + self._end - self._fresh + len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def root(self, namespace: Hashable) -> Page:
        return self._roots.setdefault(namespace, Page(-1))

    def allocate(self) -> Page:
        if self._free:
            return Page(self._free.pop())
        if self._fresh < self._end and len(self._idle) <= self._most_idle:
            self._fresh += 1
            return Page(self._fresh - 1)
        oldest, _ = self._idle.popitem(last=False)
        assert oldest.parent is not None
        del oldest.parent.children[oldest.tokens]
        self.states.pop(oldest, None)
        return Page(oldest.index)

    def share(self, page: Page) -> Page:
        page.users += 1
        self._idle.pop(page, None)
        return page

    def release(self, page: Page) -> None:
        page.users -= 1
        if page.users == 0 and page.parent is None:
            self._free.append(page.index)
        elif page.users == 0:
            self._idle[page] = None

    def publish(self, page: Page, parent: Page, tokens: Tokens) -> Page:
        """Adds a page to the tree and returns it, or returns an equal one that is there."""
        if (known := parent.children.get(tokens)) is not None:
            self.release(page)
            return self.share(known)
        page.parent, page.tokens, parent.children[tokens] = parent, tokens, page
        return page

    def keep_state(self, page: Page, state: object) -> None:
        self.states[page] = state
        self.states.move_to_end(page)
        if len(self.states) > self._most_states:
            self.states.popitem(last=False)


class PageTable:
    """One sequence's pages. The first `published` of them are in the tree."""

    def __init__(self, pool: PagePool, namespace: Hashable) -> None:
        self.pages: list[Page] = []
        self.published = 0
        self._pool, self._root = pool, pool.root(namespace)

    @property
    def last_published(self) -> Page:
        return self.pages[self.published - 1] if self.published else self._root

    def pages_needed(self, tokens: int) -> int:
        """How many more pages it needs for so many tokens."""
        return max(self._pool.pages_for(tokens) - len(self.pages), 0)

    def grow(self, tokens: int) -> None:
        self.pages += [self._pool.allocate() for _ in range(self.pages_needed(tokens))]

    def known_pages(self, tokens: list[int]) -> list[Page]:
        """The cached pages that follow its published ones, and are full of these tokens."""
        size, page = self._pool.size, self.last_published
        found: list[Page] = []
        for start in range(self.published * size, len(tokens) - size + 1, size):
            if (child := page.children.get(tuple(tokens[start : start + size]))) is None:
                break
            found.append(page := child)
        return found

    def adopt(self, pages: list[Page]) -> None:
        """Shares the first few of `known_pages`. All of its own pages must be published."""
        self.pages += map(self._pool.share, pages)
        self.published = len(self.pages)

    def closest_page(self, tokens: list[int]) -> tuple[Page | None, int]:
        """The cached page that matches most of the next tokens, and how many it matches."""
        start = self.published * self._pool.size
        wanted = tuple(tokens[start : start + self._pool.size])
        best, most = None, 0
        for page in self.last_published.children.values():
            while most < len(wanted) and page.tokens[: most + 1] == wanted[: most + 1]:
                best, most = page, most + 1
        return best, most

    def publish(self, tokens: list[int], computed: int, *, partly_filled: bool = False) -> None:
        """A page that is only `partly_filled` can take no more tokens afterwards."""
        size = self._pool.size
        count = self._pool.pages_for(computed) if partly_filled else computed // size
        for at in range(self.published, count):
            held = tuple(tokens[at * size : min((at + 1) * size, computed)])
            self.pages[at] = self._pool.publish(self.pages[at], self.last_published, held)
            self.published += 1

    def release(self) -> None:
        while self.pages:
            self._pool.release(self.pages.pop())
        self.published = 0
