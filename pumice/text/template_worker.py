"""The process that runs chat templates. Jinja's sandbox keeps a template from the machine; being a process of its own
keeps its time and memory from the server's. Run as a script, with only Jinja to import, it starts quickly."""

import faulthandler
import json
import marshal
import pickle
import re
import signal
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")  # marks text to train on


class _Environment(SandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # `message.role` is most of what a template does, and Jinja gets to it by way of an exception.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        # Some templates read these for every pair of messages. They hold only what a template put there.
        if type(obj) is Namespace and attribute[0] != "_":
            try:
                return getattr(obj, attribute)
            except AttributeError:
                return self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


def _raise_exception(message: object) -> NoReturn:
    raise jinja2.TemplateError(str(message))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's, it keeps the order of keys and escapes neither HTML nor other scripts."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=lambda undefined: None, **options)


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(_GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source))


def _render(source: str, variables: dict[str, Any], max_characters: int) -> tuple[bool, str]:
    """Whether it worked, and the text or the reason."""
    try:
        text = _compile(source).render(variables)
    except jinja2.TemplateSyntaxError as error:
        return False, f"line {error.lineno}: {error.message}"
    except MemoryError:
        return False, "it ran past its memory limit"
    except Exception as error:
        return False, str(error)[:500]
    return (True, text) if len(text) <= max_characters else (False, f"it wrote over {max_characters} characters")


def _serve(max_bytes: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the end of the input, when the server goes, is what ends this
    if sys.platform == "linux":  # elsewhere the server's watch on this process has to do
        import resource

        if resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes))
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        seconds, max_characters = pickle.load(sys.stdin.buffer)
        source, variables = pickle.load(sys.stdin.buffer)
        faulthandler.dump_traceback_later(seconds, exit=True)  # needs neither the GIL nor a living server
        reply = marshal.dumps(_render(source, variables, max_characters))
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.buffer.write(len(reply).to_bytes(8) + reply)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
