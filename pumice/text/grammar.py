"""Grammars for llguidance, as Lark text: JSON schemas, GBNF, and each family's tool calls."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any

from pumice.errors import PumiceError
from pumice.text.families import GEMMA_QUOTE, CallFormat, Parts
from pumice.text.parser import ReplyFormat
from pumice.text.schema import as_list, branches_of, choices_of, closed, resolve, string_branch, types_of
from pumice.text.vocabulary import Vocabulary

MAX_GRAMMAR_CHARACTERS = 1 << 20
_GAP = r"/[ \n]{1,4}/?"
_JSON_OPTIONS = {
    "whitespace_pattern": r"[ \t\r\n]{1,40}",  # bounded, or a model could write whitespace for ever
    "json_allow_general_unicode_escapes": True,  # or a model that begins \u00e9 must end it as a control character
}
_ANY_TEXT = "/(?s:.*)/"


def json_grammar(schema: Mapping[str, Any], vocabulary: Vocabulary) -> str:
    return reply_grammar(vocabulary, ReplyFormat(), schema=schema)


def gbnf_grammar(text: str, vocabulary: Vocabulary) -> str:
    return reply_grammar(vocabulary, ReplyFormat(), gbnf=text)


def reply_grammar(
    vocabulary: Vocabulary,
    reply: ReplyFormat,
    *,
    schema: Mapping[str, Any] | None = None,
    gbnf: str | None = None,
) -> str:
    """Thinking if the model may, then calls of the reply's tools, or an answer in the given form or in none."""
    field = "the JSON schema" if schema is not None else "the grammar" if gbnf is not None else "a tool's parameters"
    lark, thinking, lead, options = _Lark(vocabulary), reply.thinking, "", []
    header = thinking.answer_open if thinking and reply.start != "answer" else ()
    free = _free_text(lark, reply) if reply.strict else ""
    try:
        if schema is not None or gbnf is not None:
            answer = lark.json(schema) if gbnf is None else lark.rule(f"%lark {{\n{_from_gbnf(gbnf)}\n}}")
            options.append(f"{lark.fixed(header)} {answer}")
        elif free:
            options.append(f"{lark.fixed(header)} {free}")
        if reply.calls:
            before = "" if thinking and thinking.answer_open else free  # there, a call is a message of its own
            options.append(_calls(lark, reply.calls, reply.tools, reply.parallel, before))
    except RecursionError:
        raise PumiceError(f"{field}: nested too deeply") from None
    if thinking and reply.start in ("turn", "thinking"):
        lead = f"{lark.text_until(thinking.close[0])} {lark.fixed(thinking.close[1:])}"
        gap = "" if thinking.answer_open else _GAP
        lead += f" {gap}"
        if reply.start == "turn":
            opening = f"{gap} {lark.fixed(thinking.open[:1])}"
            if free and not lark.is_control(thinking.open[0]):  # as two terminals, free text would run past the gap
                opening = lark.terminal(opening)
            lead = f"({opening} {lark.fixed(thinking.open[1:])} {lead})?"
    grammar = "\n".join([f"start: {lead} ({' | '.join(options)})", *lark.rules])
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise PumiceError(f"{field}: over the limit of {MAX_GRAMMAR_CHARACTERS} characters")
    if fault := _fault_in(grammar):
        raise PumiceError(f"{field} cannot be used: {fault}")
    return grammar


def first_line(message: str) -> str:
    """llguidance's message without its place in the Lark text, which the user never saw."""
    return re.sub(r"^(at \d+\(\d+\): )+", "", message.strip().partition("\n")[0])[:300]


@lru_cache(maxsize=32)
def _fault_in(grammar: str) -> str:
    import llguidance

    try:
        failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar)
    except UnicodeError:
        return "it has a lone surrogate"
    return first_line(messages[0]) if failed else ""


def _from_gbnf(text: str) -> str:
    from llguidance import gbnf_to_lark as gbnf

    def mend(node: gbnf.ASTNode) -> None:
        if isinstance(node, gbnf.RegexNode) and node.rx == ".":
            node.rx = "(?s:.)"  # GBNF's dot matches a newline too
        elif isinstance(node, gbnf.RegexNode):
            node.rx = re.sub("[&~]", r"\\\g<0>", node.rx)  # doubled, these would be set operators
        for child in node.children():
            mend(child)

    def unescape(found: re.Match[str]) -> str:
        """The converter drops an escape's leading zeros, which makes it invalid."""
        code = int(found[1], 16) if found[1] else None
        return found[0] if code is None else f"\\x{code:02x}" if code < 128 else chr(code)

    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise PumiceError(f"the grammar: over the limit of {MAX_GRAMMAR_CHARACTERS} characters")
    try:
        text = re.sub(r"\\(?:[uU]((?<=u)[0-9a-fA-F]{4}|(?<=U)[0-9a-fA-F]{8})|.)", unescape, text)
        rules = gbnf.GrammarParser().parse(text)
        # With the root one level down, a grammar without recursion becomes a single regular expression. Otherwise its
        # rules would be matched greedily, one at a time.
        rules["whole-text"] = gbnf.RuleNode("whole-text", rules["root"].alternatives, "")
        rules["root"].alternatives = gbnf.RuleRefNode("whole-text")
        gbnf.resolve(rules)
    except KeyError:
        raise PumiceError("the grammar has no rule named root") from None
    except Exception as error:  # the converter raises plain Exception
        raise PumiceError(f"the grammar cannot be used: {first_line(str(error))}") from None
    for rule in rules.values():
        mend(rule)
    return "\n".join(f"{rule.name}: {rule.alternatives.top_str()}" for rule in rules.values())


class _Lark:
    """Collects rules. Each method returns an expression."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._names: dict[tuple[str, str], str] = {}
        self.rules: list[str] = []

    def reserve(self) -> str:
        self.rules.append("")
        return f"r{len(self.rules) - 1}"

    def define(self, name: str, body: str, attributes: str = "") -> None:
        self.rules[int(name[1:])] = f"{name}{attributes}: {body}"

    def rule(self, body: str, attributes: str = "") -> str:
        if (body, attributes) not in self._names:
            self._names[body, attributes] = self.reserve()
            self.define(self._names[body, attributes], body, attributes)
        return self._names[body, attributes]

    def terminal(self, body: str) -> str:
        self.rules.append(f"{(name := f'T{len(self.rules)}')}: {body}")
        return name

    def fixed(self, parts: Parts) -> str:
        """Text, in which a part that spells a control token must be that token."""
        items = []
        for is_control, run in groupby(filter(None, parts), self.is_control):
            words = list(run)
            items += (
                [f"<[{self._vocabulary.ids[word]}]>" for word in words] if is_control else [_quoted("".join(words))]
            )
        return " ".join(items)

    def text_until(self, marker: str, text: str = _ANY_TEXT) -> str:
        """The text, and then the marker's first appearance."""
        if self.is_control(marker):
            return f"{self.rule(text)} {self.fixed((marker,))}"
        return self.rule(f"{text} {_quoted(marker)}", "[lazy]")

    def raw_string(self, schema: Mapping[str, Any], end: Parts) -> str:
        """A string that is written with no quotes or escapes, and then the parts that end it."""
        at = next(index for index, part in enumerate(end) if part.strip())
        if not (demands := _string_demands(schema)):
            return f"{self.text_until(end[at])} {self.fixed(end[at + 1 :])}"
        # One terminal, because the lexer is greedy and would run on into the ending.
        text = at + (not self.is_control(end[at]))
        demands.append(f"~({_ANY_TEXT} {_quoted(end[at])} {_ANY_TEXT})")
        name = self.terminal(f"({' & '.join(demands)}) {self.fixed(end[:text])}")
        return f"{name} {self.fixed(end[text:])}"

    def json(self, schema: Any, root: Mapping[str, Any] | None = None) -> str:
        """With a root, the schema is part of a tool's parameters: keywords that cannot be enforced are passed over."""
        if not isinstance(schema, Mapping):
            if root is None and schema is not True:
                raise PumiceError("the JSON schema must be an object")
            schema = {}
        shared = {key: root[key] for key in ("$defs", "definitions") if key in root} if root else {}
        options = {**_JSON_OPTIONS, "lenient": root is not None, "coerce_one_of": root is not None}
        return self.rule("%json " + json.dumps({**closed({**shared, **schema}), "x-guidance": options}))

    def is_control(self, part: str) -> bool:
        return part in self._vocabulary.ids and self._vocabulary.is_control(self._vocabulary.ids[part])


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _string_demands(schema: Mapping[str, Any]) -> list[str]:
    """Regular expressions for its pattern and its lengths. What cannot be enforced is passed over, as in JSON."""
    demands = []
    if isinstance(pattern := schema.get("pattern"), str) and pattern:
        ends = re.fullmatch(r"(\^?)((?:\\.|[^\\])*?)(\$?)", pattern, re.DOTALL)
        if ends:
            inner = re.sub(r"\\.|[/\n]", lambda found: {"/": "\\/", "\n": "\\n"}.get(found[0], found[0]), ends[2])
            demands.append(f"({_ANY_TEXT * (not ends[1])} /(?:{inner})/ {_ANY_TEXT * (not ends[3])})")
    least, most = (limit if type(limit := schema.get(key)) is int else "" for key in ("minLength", "maxLength"))
    if least or most != "":
        demands.append(f"/(?s:.{{{least or 0},{most}}})/")
    return [demand for demand in demands if not _fault_in(f"start: TEXT\nTEXT: {demand}")]


def _free_text(lark: _Lark, reply: ReplyFormat) -> str:
    """Any text that does not open as thinking does, or as a call that no marker announces."""
    openings = [_quoted(reply.thinking.open[0])] if reply.thinking else []
    if reply.calls and not reply.calls.trigger:
        openings.append(r'/\{\s*"(name|type|parameters)"/')
        if reply.thinking and reply.start != "answer":
            openings.append(r"/\s/")  # or it would take the gap after the thinking, and no call could follow that
    return lark.terminal(" & ".join([_ANY_TEXT, *(rf"~(/\s*/ {opening} {_ANY_TEXT})" for opening in openings)]))


def _calls(lark: _Lark, calls: CallFormat, tools: Mapping[str, Mapping[str, Any]], parallel: bool, before: str) -> str:
    """`before` is the text that may precede them, if any."""
    options = []
    for name, schema in tools.items():
        head, tail = (name, *calls.after_name), ""
        if calls.id_marker:
            head, tail = (name, calls.id_marker), f"/[a-zA-Z0-9]{{9}}/ {lark.fixed(calls.after_name)}"
        if calls.style == "pairs":
            tail += _pairs(lark, calls, schema)
        elif calls.style == "gemma":
            tail += _GemmaValues(lark, schema).value(_as_object(schema))
        else:
            tail += " " + lark.json(_as_object(schema), schema)
        if calls.style == "envelope":
            head = (f'{{"name": {_quoted(name)}, "{calls.arguments_key}": ',)
            tail += r' (/, "id": "[a-zA-Z0-9]{9}"/)? "}"' if calls.short_ids else ' "}"'
        options.append(f"{lark.fixed(head)} {tail}")
    call = lark.rule(f"({' | '.join(options)}) {lark.fixed(calls.close)}")
    more = f"({lark.fixed(calls.separator + calls.open)} {call})*" if parallel and not calls.one_per_turn else ""
    opening = calls.list_open + calls.open
    lead = lark.fixed(opening)
    if before and opening:
        lead = f"{lark.text_until(opening[0], before)} {lark.fixed(opening[1:])}"
    return f"{lead} {call} {more} {lark.fixed(calls.list_close)}"


def _as_object(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    takes_nothing = not any(map(parameters.get, ("properties", "$ref", "anyOf", "oneOf", "allOf", "required")))
    return {**({"additionalProperties": False} if takes_nothing else {}), **parameters, "type": "object"}


def _members(schema: Mapping[str, Any]) -> list[tuple[str, Any, bool]]:
    """An object's keys, each with its schema and whether it is required."""
    properties = schema.get("properties")
    required = {name for name in as_list(schema.get("required")) if isinstance(name, str)}
    return [(key, inner, key in required) for key, inner in properties.items()] if isinstance(properties, dict) else []


def _pairs(lark: _Lark, calls: CallFormat, root: Mapping[str, Any]) -> str:
    pairs = []
    for key, schema, required in _members(resolve(root, root)):
        if choices := choices_of(resolve(schema, root)):
            spelled = (choice if isinstance(choice, str) else json.dumps(choice) for choice in choices)
            value = f"({' | '.join(map(_quoted, spelled))}) {lark.fixed(calls.value_close)}"
        elif (types := types_of(schema, root)) and "string" not in types:
            value = f"{lark.json(schema, root)} {lark.fixed(calls.value_close)}"
        else:
            value = lark.raw_string(string_branch(schema, root), calls.value_close)
        pairs.append(f"({lark.fixed((*calls.key_open, key, *calls.key_close))} {value}){'' if required else '?'}")
    return " ".join(pairs)


class _GemmaValues:
    """A schema's shape in Gemma's notation."""

    def __init__(self, lark: _Lark, root: Mapping[str, Any]) -> None:
        self._lark, self._root = lark, root
        self._made: dict[str, str] = {}  # lets a schema refer to itself

    def value(self, schema: object) -> str:
        key = repr(schema)
        if key not in self._made:
            self._made[key] = self._lark.reserve()
            self._lark.define(self._made[key], " | ".join(self._options(resolve(schema, self._root))))
        return self._made[key]

    def _options(self, schema: Mapping[str, Any]) -> list[str]:
        lark = self._lark
        if (choices := choices_of(schema)) and not any(isinstance(choice, list | dict) for choice in choices):
            return [
                lark.fixed((GEMMA_QUOTE, c, GEMMA_QUOTE) if isinstance(c, str) else (json.dumps(c),)) for c in choices
            ]
        if (branches := branches_of(schema)) and "properties" not in schema:
            return [self.value(branch) for branch in branches]
        options = []
        for kind in sorted(types_of(schema, self._root)) or ["string", "number", "boolean", "null", "array", "object"]:
            if kind == "string":
                options.append(f"{lark.fixed((GEMMA_QUOTE,))} {lark.raw_string(schema, (GEMMA_QUOTE,))}")
            elif kind == "array":
                item = self.value(schema.get("items"))
                options.append(f'"[" ({item} ("," {item})*){"" if schema.get("minItems") else "?"} "]"')
            elif kind == "object":
                options.append(f'"{{" {self._fields(schema)} "}}"')
            else:
                options.append(lark.json({**schema, "type": kind}, self._root))
        return options

    def _fields(self, schema: Mapping[str, Any]) -> str:
        members = _members(schema)
        if not members and schema.get("additionalProperties") is not False:
            field = f"/[A-Za-z0-9_.-]+:/ {self.value(schema.get('additionalProperties'))}"
            return f'({field} ("," {field})*)?'
        # Gemma writes keys in sorted order. `first` starts at any key up to a required one; `rest` follows a key.
        first = rest = '""'
        for key, inner, required in sorted(members, key=lambda member: member[0].lower(), reverse=True):
            field = f"{_quoted(key + ':')} {self.value(inner)}"
            first = self._lark.rule(f"{field} {rest}" + ("" if required else f" | {first}"))
            rest = self._lark.rule(f'("," {field}){"" if required else "?"} {rest}')
        return first
