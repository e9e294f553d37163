"""What the engine refuses. The server says it better, but the device is never left to find out."""

import math

import numpy as np

from pumice.engine.protocol import MAX_DRY_ALLOWED_LENGTH, MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS, EngineInfo, Request


def objection(request: Request, info: EngineInfo) -> str | None:
    sampling = request.sampling
    if not request.prompt:
        return "the prompt is empty"
    if len(request.prompt) > info.context:
        return f"the prompt ({len(request.prompt)} tokens) exceeds the context size ({info.context} tokens)"
    biased = [token for token, _ in sampling.logit_bias]
    for name, tokens in (("prompt", request.prompt), ("logit_bias", biased), ("stop_tokens", request.stop_tokens)):
        if tokens and not (np.min(tokens) >= 0 and np.max(tokens) < info.vocabulary):
            return f"{name} has a token id outside 0 to {info.vocabulary - 1}"
    if len(biased) + len(request.stop_tokens) >= 2 * MAX_LOGIT_BIASES:
        return f"logit_bias and stop_tokens must together name fewer than {2 * MAX_LOGIT_BIASES} tokens"
    if not 0 <= (request.logprobs or 0) <= min(MAX_TOP_LOGPROBS, info.vocabulary):
        return f"logprobs must be from 0 to {MAX_TOP_LOGPROBS}"
    if (request.max_tokens or 0) < 0:
        return "max_tokens must not be negative"
    if any(isinstance(value, float) and not math.isfinite(value) for value in vars(sampling).values()):
        return "sampling settings must be finite numbers"
    if any(math.isnan(bias) for _, bias in sampling.logit_bias):
        return "logit_bias must hold numbers"
    if sampling.repeat_penalty < 1e-6:
        return "repeat_penalty must be above 0"
    if sampling.dry_multiplier and not 0 <= sampling.dry_allowed_length <= MAX_DRY_ALLOWED_LENGTH:
        return f"dry_allowed_length must be from 0 to {MAX_DRY_ALLOWED_LENGTH}"
    return None
