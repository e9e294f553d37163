"""The request fields that all dialects share: how to sample, when to stop, and what form the text must have."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import AfterValidator, AliasChoices, Field, model_validator
from pydantic_core import to_json

from pumice.engine.protocol import MAX_DRY_ALLOWED_LENGTH, MAX_LOGIT_BIASES, MAX_TOP_LOGPROBS, Sampling
from pumice.server.body import Fields, Items
from pumice.server.errors import JSON
from pumice.server.limits import MAX_CHOICES, MAX_SCHEMA_BYTES, MAX_STOP_CHARACTERS, MAX_STOP_STRINGS

log = logging.getLogger(__name__)
T = TypeVar("T")


def within_schema_limit(value: T) -> T:
    if len(to_json(value)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"is larger than the limit of {MAX_SCHEMA_BYTES} bytes")
    return value


Limited = Annotated[T, AfterValidator(within_schema_limit)]
Count = Annotated[int, Field(ge=-1, lt=2**31)]  # -1 is no limit
TokenLimit = Annotated[int, Field(ge=-2)]  # below 0 is to the end of the context
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-1000, le=1000)]
Factor = Annotated[float, Field(ge=0.001, le=1000)]
ShortString = Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]
ShortStrings = Annotated[Items[ShortString], Field(max_length=MAX_STOP_STRINGS)]
Bias = float | bool  # false bans the token. Literal[False] would take 0 for it
BiasPair = Annotated[tuple[int | str, Bias], Field(strict=False)]
Biases = (
    Annotated[dict[str | int, Bias], Field(max_length=MAX_LOGIT_BIASES)]
    | Annotated[Items[BiasPair], Field(max_length=MAX_LOGIT_BIASES)]
)
BUDGET_NAMES = ("reasoning_budget", "reasoning_budget_tokens", "thinking_budget_tokens")

# The samplers in their fixed order, each with the settings that turn it off. Those with none are always off.
SAMPLERS: dict[str, JSON] = {
    "penalties": {"repeat_last_n": 0},
    "dry": {"dry_multiplier": 0.0},
    "top_n_sigma": {},
    "top_k": {"top_k": 0},
    "typ_p": {},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
    "xtc": {},
    "temperature": {"temperature": 1.0},
}
# llama-server's `infill` sampler keeps only the few likeliest tokens. Here it keeps one.
INFILL = {"top_k": 1}


def in_sampler_order(names: list[str]) -> list[str]:
    """The place of a sampler that is always off makes no difference."""
    running = [name for name in names if name != "infill" and SAMPLERS.get(name, True)]
    if running != [name for name in SAMPLERS if name in running]:
        raise ValueError(f"may only leave some out of {', '.join(SAMPLERS)}, in that order")
    return names


class JsonSchemaFormat(Fields):
    schema_: Limited[JSON] | None = Field(None, alias="schema")


class ResponseFormat(JsonSchemaFormat):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchemaFormat | None = None

    @model_validator(mode="after")
    def _loses_no_schema(self) -> Self:
        if self.type == "text" and (self.json_schema or self.schema_ is not None):
            raise ValueError("has a schema, so its type should be 'json_schema'")
        if self.type == "json_schema" and self._given() is None:
            raise ValueError("needs the schema under a key named schema")
        return self

    def _given(self) -> JSON | None:
        inner = self.json_schema.schema_ if self.json_schema else None
        return self.schema_ if inner is None else inner

    def wanted(self) -> JSON | None:
        """The schema that the reply must meet."""
        return {"type": "object"} if self.type == "json_object" and self._given() is None else self._given()


class GenerationFields(Fields):
    stream: bool = False
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None
    stop: ShortString | ShortStrings = []
    stop_token_ids: Annotated[Items[int], Field(max_length=MAX_STOP_STRINGS)] = []
    ignore_eos: bool = False
    n_indent: Annotated[int, Field(ge=0)] = 0
    t_max_predict_ms: float = 0.0
    reasoning_budget: Count = Field(-1, validation_alias=AliasChoices(*BUDGET_NAMES))

    temperature: Penalty = Sampling.temperature
    top_k: Count = Sampling.top_k
    top_p: Fraction = Sampling.top_p
    min_p: Fraction = Sampling.min_p
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = -1
    repeat_penalty: Factor = Sampling.repeat_penalty
    repetition_penalty: Factor | None = None  # vLLM's name
    repeat_last_n: Count = Sampling.repeat_last_n
    presence_penalty: Penalty = Sampling.presence_penalty
    frequency_penalty: Penalty = Sampling.frequency_penalty
    dry_multiplier: Annotated[float, Field(ge=0, le=1000)] = Sampling.dry_multiplier
    dry_base: Annotated[float, Field(ge=1, le=1000)] = Sampling.dry_base
    dry_allowed_length: Annotated[int, Field(ge=0, le=MAX_DRY_ALLOWED_LENGTH)] = Sampling.dry_allowed_length
    dry_penalty_last_n: Count = Sampling.dry_penalty_last_n
    dry_sequence_breakers: ShortStrings = list(Sampling.dry_sequence_breakers)
    logit_bias: Biases = []
    samplers: Annotated[Items[str], AfterValidator(in_sampler_order)] = list(SAMPLERS)

    response_format: ResponseFormat | None = None
    json_schema: Limited[JSON] | None = None
    grammar: Limited[str] = ""

    cache_prompt: bool = True
    cache_salt: Annotated[str, Field(max_length=1024)] = ""

    refused: ClassVar[Mapping[str, tuple[object, ...]]] = {
        # llama-server's
        "typical_p": (1,),
        "typ_p": (1,),
        "tfs_z": (1,),
        "top_n_sigma": (-1, 0),
        "xtc_probability": (0,),
        "dynatemp_range": (0,),
        "mirostat": (0,),
        "adaptive_target": (-1,),
        "min_keep": (0, 1),
        "post_sampling_probs": (False,),
        "grammar_lazy": (False,),
        "preserved_tokens": ([],),
        "lora": ([],),
        "image_data": ([],),
        "reasoning_budget_message": ("",),
        # vLLM's
        "best_of": (1,),
        "min_tokens": (0,),
        "top_a": (0,),
        "use_beam_search": (False,),
        "include_stop_str_in_output": (False,),
        "skip_special_tokens": (True,),
        "truncate_prompt_tokens": (),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "structured_outputs": ({},),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
    }

    @property
    def token_limit(self) -> int | None:
        limits = (self.n_predict, self.max_completion_tokens, self.max_tokens)
        return next((limit for limit in limits if limit is not None), None)

    @property
    def thinking_limit(self) -> int | None:
        return self.reasoning_budget if "reasoning_budget" in self.model_fields_set else None

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def wanted_schema(self) -> JSON | None:
        schema = self.response_format.wanted() if self.response_format else None
        return self.json_schema if schema is None else schema

    @property
    def builds_grammar(self) -> bool:
        return bool(self.grammar) or self.wanted_schema is not None

    def over(self, defaults: "GenerationFields") -> "GenerationFields":
        """These fields where they were given, else the defaults; one name for each setting."""
        given = {name: getattr(self, name) for name in self.model_fields_set & GenerationFields.model_fields.keys()}
        given["stop"] = self.stop_strings or defaults.stop
        if self.token_limit is not None:
            given["n_predict"] = self.token_limit
        if self.thinking_limit is not None:
            given["reasoning_budget"] = self.thinking_limit
        if self.repetition_penalty is not None:
            given.setdefault("repeat_penalty", self.repetition_penalty)
        if self.builds_grammar:
            given |= {"grammar": self.grammar, "json_schema": self.wanted_schema, "response_format": None}
        samplers = given.get("samplers", defaults.samplers)
        for name in SAMPLERS.keys() - samplers:
            given |= SAMPLERS[name]
        return defaults.model_copy(update=given | INFILL if "infill" in samplers else given)


# The model's own advice, under general.sampling, by the request field that it fills.
FILE_DEFAULTS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
    "repeat_last_n": "penalty_last_n",
}


def default_fields(metadata: Mapping[str, Any], flags: Mapping[str, Any]) -> GenerationFields:
    """What a request gets for the fields that it leaves out: the flag, else the model's advice, else the table."""
    advice = {name: metadata.get(f"general.sampling.{key}") for name, key in FILE_DEFAULTS.items()}
    advice = {name: round(value, 6) if isinstance(value, float) else value for name, value in advice.items()}
    for key in ("xtc_probability", "mirostat"):
        if metadata.get(f"general.sampling.{key}"):
            log.warning("the model suggests sampling with %s, which is not supported", key)
    return GenerationFields.from_data(dict(flags)).over(GenerationFields.from_data(advice))
