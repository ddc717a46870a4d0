"""vLLM's scheduler, with a clock of its own and no I/O.

A reply's tokens are known when it is added, so all the steps between two events are taken at once.
"""

import heapq
import itertools
import math
from bisect import bisect_left
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np

from support.simulated_vllm import hardware
from support.simulated_vllm.kv_cache import KvCache
from support.simulated_vllm.replies import prefix_hashes


@dataclass
class Counters:
    """What really happened. vLLM's own metrics tell only a part of it."""

    generated: int = 0
    prefilled: int = 0
    """Tokens computed for a prompt, or to resume after a preemption."""
    again: Counter = field(default_factory=Counter)
    """Those of them that this server had computed before, by cause: `evicted` (preempted or not),
    `policy` (another adapter, a sleep or a cleared cache), or `partial_block` (never cached)."""
    preemptions: int = 0
    busy_s: float = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """This and the last leave out what follows a preemption, as vLLM does."""


class Sequence:
    """One reply. `tokens` are its prompt's and all that it will sample."""

    def __init__(self, tokens, prompt_length, adapter=None, *, salt=0, reads_cache=True):
        self.hashes = prefix_hashes(tokens, salt)
        self.prompt_length = self.length = prompt_length
        self.final_length, self.adapter, self.reads_cache = len(tokens), adapter, reads_cache
        self.keys, self.shared = [], 0  # it holds the first `shared` blocks by their keys
        self.computed = self.preemptions = self.cached_tokens = 0
        self.finished_at = None
        self.last_step = None  # while it decodes


class Scheduler:
    def __init__(
        self,
        card=hardware.CARDS["h100"],
        *,
        blocks=None,
        block_size=16,
        max_num_seqs=None,
        max_num_batched_tokens=None,
        max_loras=1,
        prefix_caching=True,
        tensor_parallel=1,
    ):
        self.block_size, self.prefix_caching = block_size, prefix_caching
        self.blocks = blocks or card.cache_tokens(tensor_parallel=tensor_parallel) // block_size
        self._budget = max_num_batched_tokens or card.max_num_batched_tokens
        self._most_running = min(max_num_seqs or card.max_num_seqs, self._budget)
        self._max_loras, self._time = max_loras, hardware.StepTime(card, tensor_parallel)
        self.cache, self.counters = KvCache(self.blocks), Counters()
        self.now = 0.0
        """When the next step can start."""
        self.is_paused = False
        self.waiting, self.running = deque(), {}  # the second is an ordered set
        self._adapters = Counter()
        self._prefilling = None  # only the last one admitted can be amid its prompt
        self._may_admit = False
        self._finished = deque()
        # Those that decode are never visited in a step: these stand for them.
        self._step = self._decoding = self._context = 0
        self._new_blocks = [0] * block_size  # by the step's remainder
        self._ends, self._order = [], itertools.count()
        self._computed_under = {}  # by a prefix's hash, the adapter and the number of resets
        self._resets = 0

    @property
    def usage(self):
        return 1 - self.cache.free / self.cache.capacity

    def add(self, sequence):
        """After `run_until` its time of arrival."""
        if self._blocks_for(sequence.final_length - 1) > self.cache.capacity:
            raise ValueError(f"{sequence.final_length} tokens do not fit in the KV cache")
        if self.prefix_caching:
            ends = sequence.hashes[self.block_size - 1 :: self.block_size]
            sequence.keys = (ends ^ np.int64(hash(sequence.adapter or 0))).tolist()
        self.waiting.append(sequence)
        self._may_admit = True

    def abort(self, sequence):
        if sequence in self.running:
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        self._may_admit = True

    def reset_prefix_cache(self):
        self._resets += (is_cleared := self.cache.clear())
        return is_cleared

    def stall(self, seconds):
        """No step runs meanwhile. It gives the time at which that ends."""
        self.now += seconds
        return self.now

    def run_until(self, time):
        """Takes every step that starts by then, and gives the sequences that have ended by then."""
        while self.now <= time and self._has_work():
            if steps := self._plain_steps():
                seconds = self._decode_seconds
                steps = 1 + bisect_left(
                    range(1, steps), True, key=lambda n: self.now + seconds(n) > time
                )
                self.cache.allocate(self._blocks_in(steps))
                self._advance(steps, seconds(steps))
            else:
                self._mixed_step()
        self.now = max(self.now, time)
        finished = []
        while self._finished and self._finished[0].finished_at <= time:
            finished.append(self._finished.popleft())
        return finished

    def next_event(self):
        """No sequence ends before this time, unless one is added or aborted."""
        if self._finished:
            return self._finished[0].finished_at
        if not self._has_work():
            return math.inf
        return self.now + self._decode_seconds(self._plain_steps())

    def _has_work(self):
        return not self.is_paused and bool(self.running or self.waiting)

    def _decode_seconds(self, steps):
        return self._time.decode(self._decoding, self._context, steps)

    def _plain_steps(self):
        """How many steps only decode, up to the end of a sequence or of the free blocks."""
        if self._prefilling or (self.waiting and self._may_admit):
            return 0
        while self._ends[0][2].last_step != self._ends[0][0]:  # preempted or aborted since
            heapq.heappop(self._ends)
        steps, free = self._ends[0][0] - self._step, self.cache.free
        if self._decoding * self._blocks_for(steps) <= free:
            return steps
        whole, left = divmod(free, self._decoding)
        fitting = whole * self.block_size
        while (left := left - self._new_blocks[(self._step + fitting) % self.block_size]) >= 0:
            fitting += 1
        return min(steps, fitting)

    def _blocks_in(self, steps):
        whole, rest = divmod(steps, self.block_size)
        first = self._step % self.block_size
        return whole * self._decoding + sum((self._new_blocks * 2)[first : first + rest])

    def _blocks_for(self, tokens):
        return -(-tokens // self.block_size)

    def _mixed_step(self):
        """Running sequences first, and then waiting ones, unless any was preempted."""
        preemptions, seconds, prefilled = self.counters.preemptions, 0.0, []
        self._allocate_for_decoding()
        budget = self._budget - self._decoding
        if (sequence := self._prefilling) and budget:
            end = min(sequence.length, sequence.computed + budget)
            if self._blocks_for(end) - self._blocks_for(sequence.computed) > self.cache.free:
                self._preempt_last()
            else:
                budget -= end - sequence.computed
                seconds += self._prefill(sequence, end, prefilled)
        if preemptions == self.counters.preemptions:
            skipped = []
            while budget and self.waiting and len(self.running) < self._most_running:
                sequence = self.waiting.popleft()
                if self._lacks_lora_slot(sequence):
                    skipped.append(sequence)
                elif self._admit(sequence):
                    end = min(sequence.length, sequence.computed + budget)
                    budget -= end - sequence.computed
                    seconds += hardware.ADMISSION_OVERHEAD_S
                    seconds += self._prefill(sequence, end, prefilled)
                else:
                    skipped.append(sequence)
                    break
            self.waiting.extendleft(reversed(skipped))
            self._may_admit = not budget
        self._advance(1, seconds + self._decode_seconds(1))
        for sequence in prefilled:
            self._start_decoding(sequence)

    def _allocate_for_decoding(self):
        if (needed := self._blocks_in(1)) <= self.cache.free:
            self.cache.allocate(needed)
            return
        for sequence in [*self.running]:
            if sequence.last_step and self._computed(sequence) % self.block_size == 0:
                while sequence in self.running and not self.cache.free:
                    self._preempt_last()
                self.cache.allocate(sequence in self.running)

    def _lacks_lora_slot(self, sequence):
        if sequence.adapter is None or self._adapters[sequence.adapter]:
            return False
        return len((+self._adapters).keys() - {None}) >= self._max_loras

    def _admit(self, sequence):
        """All of its present length must fit. Its last token is always computed."""
        keys = sequence.keys[: (sequence.length - 1) // self.block_size * sequence.reads_cache]
        hits, in_use = self.cache.hits(keys)
        if self._blocks_for(sequence.length) - in_use > self.cache.free:
            return False
        self.cache.reuse(keys[:hits])
        sequence.shared, sequence.computed = hits, hits * self.block_size
        self.running[sequence] = None
        self._adapters[sequence.adapter] += 1
        if not sequence.preemptions:
            sequence.cached_tokens = sequence.computed
            self.counters.prompt_tokens += sequence.length
            self.counters.cached_tokens += sequence.computed
        return True

    def _prefill(self, sequence, end, prefilled):
        start = sequence.computed
        self.cache.allocate(self._blocks_for(end) - self._blocks_for(start))
        self._count_again(sequence, start, end)
        self._remember(sequence, start, end)
        full = sequence.keys[sequence.shared : end // self.block_size]
        sequence.shared += self.cache.publish(full)
        sequence.computed = end
        self.counters.prefilled += end - start
        self._prefilling = sequence if end < sequence.length else None
        prefilled += [sequence] * (end == sequence.length)
        return self._time.prefill(start, end)

    def _count_again(self, sequence, start, end):
        size, length, under = self.block_size, sequence.length, self._computed_under

        def is_new(position):
            return int(sequence.hashes[position - 1]) not in under

        ends = range(size, length + 1, size)
        known = size * bisect_left(ends, True, key=is_new)
        known = next((n for n in (length, length - 1) if n > known and not is_new(n)), known)
        if (last := min(end, known)) <= start:
            return
        if under[int(sequence.hashes[known - 1])] != (sequence.adapter, self._resets):
            self.counters.again["policy"] += last - start
            return
        cacheable = min(last, max(start, min(known, length - 1) // size * size))
        self.counters.again["evicted"] += cacheable - start
        self.counters.again["partial_block"] += last - cacheable

    def _remember(self, sequence, start, end):
        size = self.block_size
        ends = sequence.hashes[start // size * size + size - 1 : end : size].tolist()
        ends.append(int(sequence.hashes[end - 1]))
        self._computed_under.update(dict.fromkeys(ends, (sequence.adapter, self._resets)))

    def _start_decoding(self, sequence):
        """The step that ends a prefill samples a token."""
        self.counters.generated += 1
        sequence.length += 1
        if sequence.length == sequence.final_length:
            self._finish(sequence)
            return
        sequence.last_step = self._step + sequence.final_length - sequence.length
        heapq.heappush(self._ends, (sequence.last_step, next(self._order), sequence))
        self._count_decoding(sequence.computed, 1)

    def _count_decoding(self, computed, sign):
        self._decoding += sign
        self._context += sign * computed
        self._new_blocks[(self._step - computed) % self.block_size] += sign

    def _computed(self, sequence):
        return sequence.final_length - 1 - (sequence.last_step - self._step)

    def _advance(self, steps, seconds):
        self.now += seconds
        self._step += steps
        self._context += steps * self._decoding
        self.counters.busy_s += seconds
        self.counters.generated += steps * self._decoding
        while self._ends and self._ends[0][0] <= self._step:
            last_step, _, sequence = heapq.heappop(self._ends)
            if sequence.last_step == last_step:
                self._finish(sequence)

    def _finish(self, sequence):
        self._release(sequence)
        sequence.finished_at = self.now
        self._finished.append(sequence)

    def _preempt_last(self):
        self._release(sequence := next(reversed(self.running)))
        sequence.preemptions += 1
        self.counters.preemptions += 1
        self.waiting.appendleft(sequence)

    def _release(self, sequence):
        if sequence.last_step:
            start, sequence.computed = sequence.computed, self._computed(sequence)
            sequence.length, sequence.last_step = sequence.computed + 1, None
            self._count_decoding(sequence.computed, -1)
            self._remember(sequence, start, sequence.computed)
        full = sequence.keys[: sequence.computed // self.block_size]
        unnamed = self._blocks_for(sequence.computed) - len(full)
        self.cache.release(full[: sequence.shared], full[sequence.shared :], unnamed)
        del self.running[sequence]
        self._adapters[sequence.adapter] -= 1
        if self._prefilling is sequence:
            self._prefilling = None
        self._may_admit = True
