from hypothesis import given, settings
from hypothesis import strategies as st
from text_samples import byte_metadata

from pumice.text.detokenizer import Detokenizer
from pumice.text.tokenizer import Tokenizer

TOKENIZER = Tokenizer(byte_metadata())


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.text("ab😀é.", max_size=30), st.lists(st.text("ab😀é.", max_size=4), max_size=4), st.integers(1, 5))
def test_text_ends_exactly_before_the_first_stop_to_complete(text, stops, step):
    expected, word = text, None
    for end in range(len(text), 0, -1):
        if ending := [stop for stop in stops if stop and text[:end].endswith(stop)]:
            word = max(ending, key=len)
            expected = text[: end - len(word)]
    tokens, detokenizer = TOKENIZER.encode(text), Detokenizer(TOKENIZER, stops)
    pieces = [detokenizer.push(tokens[start : start + step]) for start in range(0, len(tokens), step)]
    assert "".join(pieces) + detokenizer.finish() == expected
    assert detokenizer.stop_word == word


def test_only_a_possible_stop_is_held_back():
    detokenizer = Detokenizer(TOKENIZER, ["END"])
    assert [detokenizer.push([token]) for token in TOKENIZER.encode("aENEx")] == ["a", "", "", "EN", "Ex"]


def test_half_a_character_at_the_end_is_marked():
    detokenizer = Detokenizer(TOKENIZER)
    assert (detokenizer.push(TOKENIZER.encode("a😀")[:-1]), detokenizer.finish()) == ("a", "\ufffd")


def test_control_tokens_print_only_if_shown_and_can_be_stops():
    tokens = [*TOKENIZER.encode("a<|im_start|>b<table>"), TOKENIZER.size + 3]
    assert Detokenizer(TOKENIZER).push(tokens) == "ab<table>"
    assert Detokenizer(TOKENIZER, shown=frozenset(tokens)).push(tokens) == "a<|im_start|>b<table>"
    assert Detokenizer(TOKENIZER, ["<|im_start|>"]).push(tokens) == "a"
