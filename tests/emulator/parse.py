"""Parses the text of a PTX kernel into basic blocks."""

import re
from typing import NamedTuple

# Every thread of a program must reach these instructions together.
COLLECTIVE_OPS = {"bar", "barrier", "shfl", "redux", "vote", "ldmatrix", "stmatrix", "mma"}
JUMP_OPS = {"bra", "brx", "ret", "exit"}
_TYPE_PATTERN = re.compile(r"[bsuf]\d+(x2)?|bf16(x2)?|e\dm\d(x2)?|tf32|pred")


class Instruction(NamedTuple):
    predicate: str | None  # "%p1" or "!%p1"
    op: str
    modifiers: tuple[str, ...]  # the dot-separated suffixes of the opcode
    types: tuple[str, ...]  # the modifiers that name a type
    args: tuple  # each a string, a tuple of them for {a, b}, or a list [base, offset]
    text: str


class Program(NamedTuple):
    blocks: list[list[Instruction]]
    labels: dict[str, int | list[str]]  # a block's index, or a jump table
    params: dict[str, int]  # the width of each parameter in bits, in order
    register_bits: dict[str, int]  # by register name without its numeric suffix
    n_threads: int


def _parse_operand(text):
    if text[0] == "{":
        return tuple(part.strip() for part in text[1:-1].split(","))
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return [base.strip(), int(offset or "0", 0)]
    return text


def _parse_instruction(text):
    predicate, name, operands = re.match(r"(?:@(\S+) )?([\w.:]+) ?(.*)", text).groups()
    op, *modifiers = name.replace("::cta", "").split(".")
    types = [mod for mod in modifiers if _TYPE_PATTERN.fullmatch(mod)]
    args = re.findall(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+", operands)
    args = tuple(map(_parse_operand, args))
    return Instruction(predicate, op, tuple(modifiers), tuple(types), args, text)


def parse(ptx):
    """Return the `Program` of the kernel in the source text `ptx`."""
    ptx = re.sub(r"//.*|^\s*\.(loc|file)\b.*", "", ptx, flags=re.M).split(".section")[0]
    header, body = re.search(r"\.entry(.*?)\n\{(.*)\}", ptx, re.S).groups()
    params = {n: int(b) for b, n in re.findall(r"\.param \.[a-z](\d+)[^,)]*?(\w+)\s*[,)]", header)}
    n_threads = int(re.search(r"\.(?:req|max)ntid (\d+)", header)[1])
    blocks, labels, bits = [[]], {}, {}
    targets = set(re.findall(r"\$L__BB\w+", body))
    for text in body.split(";"):
        while match := re.match(r"\s*(?:[{}]|([$\w]+):(?!:))", text):
            text, label = text[match.end() :], match[1]
            if label in targets:
                if blocks[-1]:
                    blocks.append([])
                labels[label] = len(blocks) - 1
            elif label and text.lstrip().startswith(".branchtargets"):
                labels[label] = re.findall(r"\$\w+", text)
        text = " ".join(text.split())
        if match := re.match(r"\.reg ?\.(pred|[a-z]+(\d+)(x2)?) (.*)", text):
            for name in match[4].split(","):
                prefix = re.sub(r"<\d+>", "", name.strip())
                bits[prefix] = int(match[2] or 1) * (2 if match[3] else 1)
        elif text and text[0] != ".":
            blocks[-1].append(_parse_instruction(text))
            if blocks[-1][-1].op in JUMP_OPS:
                blocks.append([])
    return Program(blocks, labels, params, bits, n_threads)
