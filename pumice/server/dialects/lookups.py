"""The endpoints that answer without generating: tokens, templates, and what is being served."""

import time

from pumice.server.body import Fields, Items
from pumice.server.dialects.chat import ChatBody
from pumice.server.dialects.native import generation_settings
from pumice.server.errors import JSON
from pumice.server.service import Service

STARTED = int(time.time())


class TokenizeBody(Fields):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Fields):
    tokens: Items[int]


def tokenize(body: TokenizeBody, service: Service) -> JSON:
    tokens = service.tokenizer.encode(body.content, add_special=body.add_special, parse_special=body.parse_special)
    if not body.with_pieces:
        return {"tokens": tokens}
    return {"tokens": ({"id": token, "piece": piece(service.tokenizer.token_bytes(token))} for token in tokens)}


def piece(spelling: bytes) -> str | list[int]:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return list(spelling)


def detokenize(body: DetokenizeBody, service: Service) -> JSON:
    return {"content": service.tokenizer.decode(service.checked_tokens(body.tokens, "tokens"))}


def apply_template(body: ChatBody, service: Service) -> JSON:
    return {"prompt": body.render(service).text}


def model_card(service: Service) -> JSON:
    info, architecture = service.client.info, service.metadata.get("general.architecture")
    return {
        "id": service.options.name,
        "aliases": service.options.aliases,
        "tags": [],
        "object": "model",
        "created": STARTED,
        "owned_by": "pumice",
        "max_model_len": info.context,
        "meta": {
            "n_vocab": info.vocabulary,
            "n_ctx": info.context,
            "n_ctx_train": info.trained_context,
            "n_embd": service.metadata.get(f"{architecture}.embedding_length"),
            "n_params": info.parameters,
            "size": info.weight_bytes,
        },
    }


def models(service: Service) -> JSON:
    name = service.options.name
    in_ollama_shape = {"name": name, "model": name, "capabilities": ["completion"], "details": {"format": "gguf"}}
    return {"object": "list", "data": [model_card(service)], "models": [in_ollama_shape]}


def props(service: Service) -> JSON:
    info, defaults = service.client.info, service.defaults
    params = generation_settings(service.sampling(defaults), defaults.token_limit, defaults.stop_strings)
    return {
        "default_generation_settings": {"params": params, "n_ctx": info.context},
        "total_slots": info.slots,
        "model_alias": service.options.name,
        "model_path": service.options.model_path,
        "modalities": {"vision": False, "audio": False},
        "chat_template": service.chat.source,
        "chat_template_caps": service.chat.capabilities,
        "bos_token": service.tokenizer.bos_text,
        "eos_token": service.tokenizer.eos_text,
        "build_info": "pumice",
        "is_sleeping": False,
        "endpoint_props": False,
    }
