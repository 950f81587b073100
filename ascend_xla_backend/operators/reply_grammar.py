"""A Lark grammar of the replies that `words.read_reply` takes, for servers that can enforce one.

It keeps a small model to well-formed JSON and to the vocabulary. The reply is checked all the same.
"""

import json
from collections.abc import Iterable

from ascend_xla_backend.operators.formula.vocabulary import METHODS, NAMES, PROPERTIES

_DTYPES = "float32", "float16", "bfloat16", "int32", "int8", "bool"


def _any_of(texts: Iterable[str]) -> str:
    return " | ".join(json.dumps(text) for text in sorted(texts))


# The formula is inside a JSON string, so each of its lines ends in a backslash and an n.
REPLY_GRAMMAR = rf"""
start: "{{" name ", \"inputs\": {{" inputs "}}, \"formula\": \"" formula "\"" more "}}"
name: "\"name\": \"" NAME "\""
inputs: input (", " input)~0..7
input: "\"" NAME "\": {{\"shape\": [" sizes? "], \"dtype\": \"" DTYPE "\", \"range\": [" range "]}}"
sizes: SIZE (", " SIZE)~0..5
range: "-"? NUMBER ", " "-"? NUMBER
more: (", \"tolerance\": " NUMBER)? (", \"chip\": \"" CHIP "\"")? (", \"target_us\": " NUMBER)?

formula: "def " heading (assignment | inner)~0..16 "\\n    return " values
inner: "\\n    def " heading ("\\n        " names " = " values)~0..16 "\\n        return " values
assignment: "\\n    " names " = " values
heading: NAME "(" names "):"
names: NAME (", " NAME)~0..7

values: value (", " value)~0..7
value: term (OPERATOR term)~0..7
term: "-"? atom trailer~0..3
atom: NAME | NUMBER | KNOWN | CONSTANT | "(" values ")" | "[" values "]"
trailer: "(" arguments? ")" | "[" index (", " index)~0..5 "]" | ATTRIBUTE
arguments: argument (", " argument)~0..7
argument: (NAME "=")? (value | SUBSCRIPTS)
index: value | value? ":" value? (":" value)? | "..."

NAME: /[a-z_][a-z0-9_]{{0,23}}/
SIZE: /[1-9][0-9]{{0,6}}/
NUMBER: /(0|[1-9][0-9]{{0,8}})(\.[0-9]{{1,9}})?(e-?[0-9]{{1,2}})?/
CHIP: /[0-9A-Za-z_]{{1,16}}/
SUBSCRIPTS: /'[a-z,.>-]{{1,40}}'/
OPERATOR: / (\+|-|\*|\/|\*\*|\/\/|%|@|&|\||<|<=|>|>=|==|!=) /
CONSTANT: "True" | "False" | "None"
DTYPE: {_any_of(_DTYPES)}
KNOWN: {_any_of(NAMES)}
ATTRIBUTE: {_any_of(f".{name}" for name in METHODS | PROPERTIES)}
"""
