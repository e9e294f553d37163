"""Checks of the kernels in dispatcher/latent.py."""

from typing import TYPE_CHECKING

import numpy as np

from pumice.dispatcher.checks.experts import PICK_BITS
from pumice.dispatcher.checks.trial import CACHE_ERROR, FORM_ERROR, FP16, Trial, excess
from pumice.dispatcher.launch import Launch
from pumice.gpu.commands import Argument
from pumice.kernels import reference
from pumice.kernels.attentions import cache_bytes
from pumice.kernels.ops import PAGE_TOKENS

if TYPE_CHECKING:
    from pumice.dispatcher.dispatcher import Dispatcher


def check_head_columns(dispatcher: "Dispatcher", launch: Launch) -> float:
    with Trial(dispatcher, launch) as trial:
        tokens, heads, width = 3, 5, trial.constants["workgroup"] // 32 * 64
        source = trial.random(tokens * heads, width + 64)
        outputs, work = trial.outputs(tokens * heads, width), trial.zeros(4 * heads * (tokens + 1))
        sizes = {"tokens": tokens, "stride": width + 64, "width": width}
        trial.run((heads, tokens + 1), {"source": trial.put(source), "outputs": outputs, "work": work, **sizes})
        padding = -1 << PICK_BITS
        listed = [[head << PICK_BITS | token * heads + head for token in range(tokens)] for head in range(heads)]
        if trial.get(work, np.int32).tolist() != [word for own in listed for word in (*own, padding)]:
            return np.inf
        return excess(trial.activations(outputs, tokens * heads, width), source[:, :width], FORM_ERROR[trial.form])


def check_latent_stage(dispatcher: "Dispatcher", launch: Launch) -> float:
    with Trial(dispatcher, launch) as trial:
        size, heads, bits = (trial.constants[name] for name in ("head_size", "group", "key_bits"))
        columns, turning, query_size, places = 3, 64, 192, np.array([70, 5, 6])
        rank, rng = size - turning, trial.rng
        absorbed, projected = trial.random(columns, heads, rank), trial.random(columns, heads, query_size)
        latents, weights = rng.standard_normal((columns, 1, size)), rng.uniform(0.5, 2, rank)
        angles = rng.uniform(0, 7, (columns, turning // 2))
        rotations = np.stack([np.cos(angles), np.sin(angles)], -1).reshape(columns, -1)
        arguments: dict[str, Argument] = {
            "absorbed": trial.put(absorbed),
            "projected": trial.put(projected),
            "latents": trial.put(3 * latents),
            "norm_weights": trial.put(weights),
            "rotations": trial.put(rotations),
            "places": trial.put(places, np.uint32),
            "queries": trial.poisoned(columns * heads * size * 2),
            "keys": trial.poisoned(cache_bytes(2 * PAGE_TOKENS * size, bits)),
            "rank": rank,
            "query_size": query_size,
            "epsilon": 0.1,
        }
        trial.run((heads + 1, columns), arguments)
        queries = np.concatenate([absorbed, reference.rotate(projected[..., -turning:], rotations)], -1)
        normed = reference.rms_norm(3 * latents[..., :rank], 0.1) * weights
        keys = np.concatenate([normed, reference.rotate(3 * latents[..., rank:], rotations)], -1)
        cached = reference.decode_cache(trial.get(arguments["keys"], np.uint8), bits, 1, size)
        return max(
            excess(trial.get(arguments["queries"], np.float16), queries, FP16),
            excess(cached[places], keys, CACHE_ERROR[bits]),
        )
