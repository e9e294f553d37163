"""A chat template: where it comes from, and what trying it out shows that it can do."""

import json
import re
import time
from collections.abc import Mapping
from itertools import product
from typing import Any

from pumice.errors import PumiceError
from pumice.text.families import HERMES, detect_calls, detect_thinking
from pumice.text.sandbox import TemplateError, render
from pumice.text.vocabulary import Vocabulary

Message = dict[str, Any]


def _turns(opening: str, closing: str, assistant: str = "assistant", system: bool = True) -> str:
    """A template for a format in which every turn has the same frame; ROLE stands for the speaker."""
    head = f"{json.dumps(opening)}.replace('ROLE', {assistant!r} if role == 'assistant' else role)"
    return (
        f"{{% macro head(role) %}}{{{{ {head} }}}}{{% endmacro %}}"
        f"{{% for message in messages if {system} or message.role != 'system' %}}"
        f"{{{{ head(message.role) + message.content + {json.dumps(closing)} }}}}{{% endfor %}}"
        "{% if add_generation_prompt %}{{ head('assistant') }}{% endif %}"
    )


NAMED_TEMPLATES = {
    "chatml": _turns("<|im_start|>ROLE\n", "<|im_end|>\n"),
    "gemma": _turns("<start_of_turn>ROLE\n", "<end_of_turn>\n", assistant="model", system=False),
    "llama3": _turns("<|start_header_id|>ROLE<|end_header_id|>\n\n", "<|eot_id|>"),
    "phi3": _turns("<|ROLE|>\n", "<|end|>\n"),
    "phi4": _turns("<|im_start|>ROLE<|im_sep|>", "<|im_end|>"),
    "zephyr": _turns("<|ROLE|>\n", "</s>\n"),
}


def template_source(chosen: object) -> str:
    """Jinja text, from itself or a name."""
    if isinstance(chosen, str) and re.search(r"\{[{%]", chosen):
        return chosen
    if isinstance(chosen, str) and chosen in NAMED_TEMPLATES:
        return NAMED_TEMPLATES[chosen]
    raise PumiceError(
        f"the chat template {str(chosen)[:40]!r} is neither Jinja nor one of {', '.join(NAMED_TEMPLATES)}"
    )


class Template:
    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self.source = source
        self._variables = {"bos_token": vocabulary.bos_text, "eos_token": vocabulary.eos_text, "enable_thinking": True}
        own_calls = detect_calls(source)
        self.thinking = detect_thinking(source)

        user, system = {"role": "user", "content": "1st-probe"}, {"role": "system", "content": "2nd-probe"}
        answer = {"role": "assistant", "content": "3rd-probe"}
        try:
            self.render([user])
        except TemplateError as error:
            if "failed: line " in str(error):  # other faults may be this sample's alone
                raise
        self.has_system = "2nd-probe" in self._try([system, user])
        self.has_late_system = bool(re.search("3rd-probe.*2nd-probe", self._try([user, answer, system, user]), re.S))
        self.alternates = self._try([user, user]).count("1st-probe") < 2

        function = {"name": "probe", "description": "4th-probe", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": function}]

        def shows_call(arguments: object, content: str | None) -> bool:
            call = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": arguments}}
            result = {"role": "tool", "tool_call_id": "123456789", "name": "probe", "content": "6th-probe"}
            text = self._try([user, {"role": "assistant", "content": content, "tool_calls": [call]}, result], tools)
            return "5th-probe" in text and "6th-probe" in text and "{'key'" not in text

        shapes = product(({"key": "5th-probe"}, '{"key": "5th-probe"}'), ("", None)) if own_calls else ()
        shape = next((shape for shape in shapes if shows_call(*shape)), None)
        self.shows_calls = shape is not None  # if not, calls and results are written into the messages' text
        self.calls = own_calls if own_calls and shape else HERMES
        self.object_arguments = shape is not None and isinstance(shape[0], dict)
        self.null_before_calls = shape is not None and shape[1] is None  # calls are shown only if content is null
        self.lists_tools = self.shows_calls and "4th-probe" in self._try([user], tools)

    def render(
        self,
        messages: list[Message],
        tools: list[Message] | None = None,
        add_generation_prompt: bool = True,
        extra: Mapping[str, Any] | None = None,
    ) -> str:
        variables = {**self._variables, "date_string": time.strftime("%d %b %Y"), **(extra or {})}
        if extra and "enable_thinking" in extra:
            variables.setdefault("thinking", extra["enable_thinking"])  # DeepSeek's name for it
        variables |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        return render(self.source, variables | ({"tools": tools} if tools else {}))

    def _try(self, messages: list[Message], tools: list[Message] | None = None) -> str:
        try:
            return self.render(messages, tools)
        except TemplateError:
            return ""
