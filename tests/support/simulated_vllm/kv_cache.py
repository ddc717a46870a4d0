"""vLLM's block pool and prefix cache. Blocks are counted, and only cached ones have a name."""

from collections import OrderedDict
from itertools import takewhile


class KvCache:
    """A block's key is the hash of the adapter and of all tokens up to the block's end."""

    def __init__(self, blocks):
        self.capacity = self._empty = blocks - 1  # vLLM keeps one as a placeholder
        self._users = {}
        self._idle = OrderedDict()  # cached and unused, the next to be evicted first

    @property
    def free(self):
        return self._empty + len(self._idle)

    def hits(self, keys):
        """How many of the first keys are cached, and how many of those are in use."""
        used = len([*takewhile(self._users.__contains__, keys)])
        return used + len([*takewhile(self._idle.__contains__, keys[used:])]), used

    def reuse(self, keys):
        users, idle = self._users, self._idle
        for key in keys:
            if key in users:
                users[key] += 1
            else:
                users[key] = 1
                del idle[key]

    def allocate(self, count):
        for _ in range(count - self._empty):
            self._idle.popitem(last=False)
        self._empty = max(0, self._empty - count)

    def publish(self, keys):
        """Lets others use these allocated blocks, up to the first that the cache already has."""
        for count, key in enumerate(keys):
            if key in self._users or key in self._idle:
                return count
            self._users[key] = 1
        return len(keys)

    def release(self, shared, own, unnamed):
        """A sequence's blocks, in their order. Its tail will be evicted first."""
        users, idle = self._users, self._idle
        self._empty += unnamed
        for key in reversed(own):
            if key in users or key in idle:
                self._empty += 1
            else:
                idle[key] = None
        for key in reversed(shared):
            if (count := users.pop(key)) > 1:
                users[key] = count - 1
            else:
                idle[key] = None

    def clear(self):
        """It fails while any block is in use."""
        if self.free < self.capacity:
            return False
        self._idle.clear()
        self._empty = self.capacity
        return True
