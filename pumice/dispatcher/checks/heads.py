"""The part of a check that covers RoPE and the cache write, whichever kernel does them."""

import numpy as np

from pumice.dispatcher.checks.trial import CACHE_ERROR, FP16, Trial, excess
from pumice.gpu.commands import Argument
from pumice.kernels import reference
from pumice.kernels.attentions import cache_bytes
from pumice.kernels.kernel import round_up
from pumice.kernels.ops import PAGE_TOKENS
from pumice.kernels.reference import Array


class HeadsTrial:
    def __init__(self, trial: Trial, columns: int) -> None:
        self._trial, constants = trial, trial.constants
        self.size, self._kv = constants["head_size"], constants["kv_heads"]
        self.query_heads = self._kv * constants["group"]
        self.width = (self.query_heads + 2 * self._kv) * self.size
        self._bits = {"keys": constants["key_bits"], "values": constants["value_bits"]}
        capacity = round_up(columns + 1, PAGE_TOKENS)
        self._places = trial.rng.permutation(capacity)[:columns]
        angles = trial.rng.uniform(0, 7, (columns, self.size // 2))
        self._rotations = np.stack([np.cos(angles), np.sin(angles)], -1).reshape(columns, -1)
        self.queries = trial.poisoned(columns * self.query_heads * self.size * 2)
        self.arguments: dict[str, Argument] = {
            "rotations": trial.put(self._rotations),
            "places": trial.put(self._places, np.uint32),
        }
        for name, bits in self._bits.items():
            self.arguments[name] = trial.poisoned(cache_bytes(capacity * self._kv * self.size, bits))

    def error(self, projected: Array, first_column: int, allowed: float) -> float:
        heads = projected[:, : self.width].reshape(len(projected), -1, self.size)
        turned = reference.rotate(heads[:, : -self._kv], self._rotations)
        turned = reference.hadamard(turned) if self._bits["keys"] < 16 else turned
        queries = self._trial.get(self.queries, np.float16).reshape(len(projected), -1)
        errors = [excess(queries[first_column:], turned[first_column:, : self.query_heads], allowed + FP16)]
        if self._trial.constants.get("queries_only"):
            written = any((self._trial.get(self.arguments[name], np.uint8) != 255).any() for name in self._bits)
            return np.inf if written else errors[0]
        for name, expected in (("keys", turned[:, self.query_heads :]), ("values", heads[:, -self._kv :])):
            bits = self._bits[name]
            cached = reference.decode_cache(self._trial.get(self.arguments[name], np.uint8), bits, self._kv, self.size)
            found = cached[self._places]
            errors.append(excess(found[first_column:], expected[first_column:], allowed + CACHE_ERROR[bits]))
        return max(errors)
