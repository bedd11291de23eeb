"""The bytecode scanner gives the same answers on every supported version of Python."""

import dis

import pytest

from triton_ops.patching import bytecode


def compile_forward(body):
    source = "def forward(self, x, mask=None):\n" + body
    scope = {}
    exec("def outer(count):\n " + source.replace("\n", "\n  ") + "\n return forward", scope)
    return scope["outer"](0).__code__


def test_opcode_tables_cover_this_interpreter():
    # Opcodes from 256 exist only inside the compiler, and `dis` hides instrumentation.
    opnames = {name for name, opcode in dis.opmap.items() if opcode < 256}
    unknown = opnames - bytecode.REJECTED_OPCODES.keys() - bytecode.NORMALIZED_OPCODES.keys()
    assert {name for name in unknown if not name.startswith("INSTRUMENTED_")} == set()


def test_find_untraceable_operation_reports_unknown_opcode(monkeypatch):
    monkeypatch.delitem(bytecode.NORMALIZED_OPCODES, "UNARY_INVERT")
    reason = bytecode.find_untraceable_operation(compile_forward("return ~x.unknown_opcode"))
    assert reason == "has the unknown opcode UNARY_INVERT"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("self.count = 1", "assigns to an attribute"),
        ("del self.count", "deletes an attribute"),
        ("global COUNT; COUNT = 1", "assigns to a global"),
        ("global COUNT; del COUNT", "assigns to a global"),
        ("nonlocal count; count = 1", "assigns to a nonlocal"),
        ("import math", "imports"),
        ("with x: pass", "has a with or try block"),
        ("try: x()\nfinally: mask()", "has a with or try block"),
        ("match x:\n case (a, b): pass", "matches a pattern"),
        ("match x:\n case int(): pass", "matches a pattern"),
        ("class Local: pass", "defines a class"),
        ("return x is mask", "compares with `is`"),
        ("return x is True", "compares with `is`"),
        ("return x is tuple", "compares with `is`"),
        ("return x is (mask if self.flag else None)", "compares with `is`"),
        ("return lambda: x is mask", "compares with `is`"),
        ("return mask is None, self.bias is not None", None),
        ("return tuple(a for a in x), all(a for a in x), any(a for a in x)", None),
        ("return list(a for a in x), set(a for a in x), [a for a in x], {a: 1 for a in x}", None),
        ("assert x; a, *b = x[1:2]; return f'{a!r:3}', super().forward(*b, k=-1, **mask)", None),
    ],
)
def test_find_untraceable_operation_returns_reason(body, expected):
    assert bytecode.find_untraceable_operation(compile_forward(body)) == expected


@pytest.mark.parametrize("template", ["return g(x, {} is None)", "if {} is not None: return x"])
@pytest.mark.parametrize(
    ("setup", "operand", "expected"),
    [
        ("pass", "mask", False),
        ("y = x", "mask", False),
        ("pass", "self.bias", False),
        ("y = tuple(a for a in x)", "self.bias", False),
        ("pass", "self.child(x)", True),
        ("pass", "mask[0]", True),
        ("y = self.child(x)", "y", True),
        ("y, mask = self.child(x)", "mask", True),
        ("pass", "(self.child(x) if self.flag else mask)", True),
        ("pass", "(self.child(x) or self.bias)", True),
        ("y = lambda mask: mask is None", "mask", True),
    ],
)
def test_compares_result_with_none_detects_call_results(template, setup, operand, expected):
    code = compile_forward(f"{setup}\n{template.format(operand)}")
    assert bytecode.compares_result_with_none(code, True) == expected


def test_compares_result_with_none_flags_unknown_arguments():
    assert bytecode.compares_result_with_none(compile_forward("return mask is None"), False)
