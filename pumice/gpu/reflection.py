"""Reads a shader's interface from its SPIR-V, so that the host names constants and arguments as the GLSL does."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

NAME, MEMBER_NAME, TYPE_INT, TYPE_FLOAT, TYPE_STRUCT, TYPE_POINTER = 5, 6, 21, 22, 30, 32
FUNCTION, VARIABLE, DECORATE, MEMBER_DECORATE = 54, 59, 71, 72
ENTRY_POINT, EXECUTION_MODE, CAPABILITY = 15, 16, 17
DENORM_PRESERVE_CAPABILITY, DENORM_PRESERVE_MODE = 4464, 4459
SPEC_ID, OFFSET, PUSH_CONSTANT = 1, 35, 9
HEADER_WORDS = 5


@dataclass(frozen=True)
class Interface:
    constant_ids: dict[str, int]  # by lower-case name
    arguments: tuple[str, ...]  # the push constants, in order
    packing: struct.Struct


def _declarations(spirv: bytes) -> Iterator[tuple[int, memoryview]]:
    words, at = memoryview(spirv).cast("I"), HEADER_WORDS
    while (opcode := words[at] & 0xFFFF) != FUNCTION:
        length = words[at] >> 16
        yield opcode, words[at + 1 : at + length]
        at += length


def _text(words: memoryview) -> str:
    return words.tobytes().partition(b"\0")[0].decode()


@cache
def keeping_subnormals(spirv: bytes) -> bytes:
    """The module, now asking that fp16 subnormals be kept."""
    start = end = 4 * HEADER_WORDS
    for opcode, operands in _declarations(spirv):
        end += 4 + operands.nbytes
        if opcode == ENTRY_POINT:
            break
    capability = struct.pack("<2I", 2 << 16 | CAPABILITY, DENORM_PRESERVE_CAPABILITY)
    mode = struct.pack("<4I", 4 << 16 | EXECUTION_MODE, operands[1], DENORM_PRESERVE_MODE, 16)
    return spirv[:start] + capability + spirv[start:end] + mode + spirv[end:]


@cache
def read_interface(spirv: bytes) -> Interface:
    names: dict[int, str] = {}
    member_names, spec_ids, offsets, codes, members, pointees = {}, {}, {}, {}, {}, {}
    block = None
    for opcode, operands in _declarations(spirv):
        if opcode == NAME:
            names.setdefault(operands[0], _text(operands[1:]))  # a constant that another equals has both names
        elif opcode == MEMBER_NAME:
            member_names[operands[0], operands[1]] = _text(operands[2:])
        elif opcode == DECORATE and operands[1] == SPEC_ID:
            spec_ids[operands[0]] = operands[2]
        elif opcode == MEMBER_DECORATE and operands[2] == OFFSET:
            offsets[operands[0], operands[1]] = operands[3]
        elif opcode in (TYPE_INT, TYPE_FLOAT):
            codes[operands[0]] = "f" if opcode == TYPE_FLOAT else "i" if operands[2] else "I"
        elif opcode == TYPE_STRUCT:
            members[operands[0]] = operands[1:].tolist()
        elif opcode == TYPE_POINTER:
            codes[operands[0]], pointees[operands[0]] = "Q", operands[2]
        elif opcode == VARIABLE and operands[2] == PUSH_CONSTANT:
            block = pointees[operands[0]]
    assert block is not None, "every kernel takes push constants"
    layout = "<"
    for index, member in enumerate(members[block]):
        layout += "x" * (offsets[block, index] - struct.calcsize(layout)) + codes[member]
    return Interface(
        constant_ids={names[result].lower(): spec_id for result, spec_id in spec_ids.items() if result in names},
        arguments=tuple(member_names[block, index] for index in range(len(members[block]))),
        packing=struct.Struct(layout),
    )
