"""Translates an ollama model's TEMPLATE, which is in Go's template language, into a Jinja chat template.

No library for Python runs that language. A translation also keeps the sandbox, and the detection of tool formats and
reasoning tags from a template's source. For that reason the result names only what the original uses.
"""

import ast
import re
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import count

_MAX_LENGTH = 100_000
_QUOTED = r""""(?:[^"\\\n]|\\.)*"|`[^`]*`"""
_ACTION = re.compile(rf"\{{\{{(-\s)?(\s*/\*.*?\*/|(?:{_QUOTED}|[^\"`])*?)(\s-)?\}}\}}", re.DOTALL)
_WORD = re.compile(rf"{_QUOTED}|:=|[(|,=]|\)[\w.]*|[^\s()|,=:\"`]+|\S")
_PATH = re.compile(r"(\$\w*)?((?:\.[A-Za-z]\w*)*)|\.")
_SPACE = " \t\r\n"
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
# The fields of ollama's messages and tools. Any other is the key of a map, such as a call's argument.
_FIELDS = {
    **{name: name.lower() for name in ("Role", "Content", "Thinking", "Function", "Name", "Arguments", "ID", "Index")},
    **{name: name.lower() for name in ("Type", "Description", "Parameters", "Properties", "Required", "Items", "Enum")},
    **{"ToolCalls": "tool_calls", "ToolName": "name", "ToolCallID": "tool_call_id", "AnyOf": "anyOf"},
}
_COMPARISONS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def to_jinja(source: str) -> str:
    """Raises a ValueError that names what it cannot translate."""
    if len(source) > _MAX_LENGTH:
        raise ValueError(f"it is longer than {_MAX_LENGTH:,} characters")
    try:
        translator = _Translator(source)
    except (IndexError, SyntaxError, RecursionError):
        raise ValueError("it has a syntax error") from None
    used, body = translator.fields, translator.body
    # In Phi-4-mini's format the tools come as text, with the first message.
    tools = "messages[0].tools" if "<|/tool|>" in source else "tools"
    values = {"Tools": f"{tools} or []"} if "Tools" in used else {}
    if used & {"Think", "IsThinkSet"}:  # ollama turns thinking on for a template that shows it.
        is_set = "true" if "Thinking" in used else "enable_thinking is defined"
        values |= {"Think": f"enable_thinking | default({is_set})", "IsThinkSet": is_set}
    if "ThinkLevel" in used:
        values["ThinkLevel"] = "reasoning_effort | default('')"
        if "Think" in values:  # A level needs thinking to be on.
            values["Think"] = f"reasoning_effort is defined or {values['Think']}"
    parts = ["go_prelude"]
    parts += ["go_yesterday"] * ("yesterday()" in body) + ["go_typescript"] * ("typescript(" in body)
    if "Messages" in used:
        # Many templates write a message's text or else its calls, so a message that has both becomes two.
        parts += ["go_text_then_calls"] * bool(re.search(r"else if [$\w]*\.ToolCalls", source)) + ["go_messages"]
    else:
        parts.append("go_turns")
        body += "" if "Response" in used else "{{ root.Response }}"
    given = ", ".join(f"'{name}': {value}" for name, value in values.items())
    opening = (
        f"{{% set go = namespace() %}}{{% set given = {{{given}}} %}}{{% macro execute(root) %}}{body}{{% endmacro %}}"
    )
    return opening + bundled(*parts)


def bundled(*names: str) -> str:
    """Joins files of the `templates` folder into one template."""
    folder = files(__package__) / "templates"
    return "".join((folder / f"{name}.jinja").read_text("utf-8").rstrip("\n") for name in names)


@dataclass
class _Block:
    ending: str
    dot: str  # This Jinja expression stands for Go's `.`.
    variables: dict[str, str] = field(default_factory=dict)


class _Translator:
    """Go's variables become attributes of the namespace `go`, since an assignment in a Jinja loop is lost after it."""

    def __init__(self, source: str) -> None:
        self.fields: set[str] = set()
        self._blocks = [_Block("", "root", {"$": "root"})]
        self._numbers = count()
        self._words: list[str] = []  # The rest of the action, last first.
        parts, start, trims = [], 0, False
        while (opening := source.find("{{", start)) >= 0:
            if not (action := _ACTION.match(source, opening)):
                raise ValueError("it has a {{ that is never closed")
            text = source[start:opening]
            parts += [_text(text.lstrip(_SPACE * trims).rstrip(_SPACE if action[1] else "")), self._action(action[2])]
            start, trims = action.end(), bool(action[3])
        if len(self._blocks) != 1:
            raise ValueError("it lacks an {{ end }}")
        self.body = "".join([*parts, _text(source[start:].lstrip(_SPACE * trims))])

    def _action(self, text: str) -> str:
        if text.lstrip().startswith("/*"):
            return ""
        self._words = _WORD.findall(text)[::-1]
        statement = self._statement()
        if self._words:
            raise ValueError(f"it has an unexpected {self._words[-1]:.40}")
        return statement

    def _statement(self) -> str:
        if self._take("end"):
            ending = self._blocks.pop().ending
            if not self._blocks:
                raise ValueError("it has an {{ end }} too many")
            return ending
        if self._take("else"):
            self._blocks[-1].dot = self._blocks[-2].dot
            if self._words[-1:] not in (["if"], ["with"]):
                return "{% else %}"
            opening, inner = self._statement(), self._blocks.pop()
            inner.ending += self._blocks[-1].ending
            inner.variables = self._blocks[-1].variables | inner.variables
            self._blocks[-1] = inner
            return "{% else %}" + opening
        if self._words[-1] in ("break", "continue"):
            return f"{{% {self._words.pop()} %}}"
        keyword = self._words.pop() if self._words[-1] in ("if", "with", "range") else ""
        names, declares = self._targets()
        value = self._pipeline()
        if not keyword:
            return self._assign(names[0], value, declares) if names else f"{{{{ show({value}) }}}}"
        own = f"v{next(self._numbers)}"
        if keyword == "range":
            self._blocks.append(_Block("{% endfor %}", own))
            # Go goes through a map in the order of its keys.
            keys = f"{own}_all | sort(case_sensitive=true) if {own}_all is mapping else range({own}_all | length)"
            opening = f"{{% set {own}_all = {value} or [] %}}{{% for {own}_key in ({keys}) %}}"
            pairs = zip(reversed(names), (own, f"{own}_key"), strict=False)
            assignments = "".join(self._assign(name, each, declares) for name, each in pairs)
            return f"{opening}{{% set {own} = {own}_all[{own}_key] %}}{assignments}"
        self._blocks.append(_Block("{% endif %}", own if keyword == "with" else self._blocks[-1].dot))
        assignments = "".join(self._assign(name, own, declares) for name in names)
        return f"{{% set {own} = {value} %}}{assignments}{{% if {own} %}}"

    def _targets(self) -> tuple[list[str], bool]:
        """The variables before a `:=` or an `=`, and whether it declares them."""
        names = []
        while self._words[-2:-1] in ([","], [":="], ["="]):
            names.append(self._words.pop())
            if (sign := self._words.pop()) != ",":
                return names, sign == ":="
        return names, False

    def _assign(self, name: str, value: str, declares: bool) -> str:
        if declares:
            self._blocks[-1].variables[name] = f"go.v{next(self._numbers)}"
        return f"{{% set {self._variable(name)} = {value} %}}"

    def _variable(self, name: str) -> str:
        for block in reversed(self._blocks):
            if name in block.variables:
                return block.variables[name]
        raise ValueError(f"it has the undefined variable {name:.40}")

    def _pipeline(self) -> str:
        """Each command's value is the last argument of the next."""
        value = self._command([])
        while self._take("|"):
            value = self._command([value])
        return value

    def _command(self, piped: list[str]) -> str:
        is_call = self._words[-1].isidentifier() and self._words[-1] not in _CONSTANTS
        function, arguments = self._words.pop() if is_call else "", []
        while self._words and self._words[-1][0] not in "|)":
            arguments.append(self._operand())
        return _call(function, arguments + piped)

    def _operand(self) -> str:
        word = self._words.pop()
        if word == "(":
            return self._fields(f"({self._pipeline()})", self._words.pop()[1:])
        if word[0] in '"`':
            return _literal(ast.literal_eval(word) if word[0] == '"' else word[1:-1])
        if path := _PATH.fullmatch(word):
            return self._fields(self._variable(path[1]) if path[1] else self._blocks[-1].dot, path[2] or "")
        if re.fullmatch(r"-?\d+(\.\d+)?", word):
            return f"({word})"
        return _CONSTANTS.get(word) or _call(word, [])

    def _fields(self, value: str, path: str) -> str:
        """A field that is absent is empty, as those of Go's structs are."""
        for name in path.split(".")[1:]:
            self.fields.add(name)
            # Looking a name up in a dict would also find its methods, such as `items`.
            value = f"dict({value} or ()).get({_literal(_FIELDS.get(name, name))}, '')"
        return value

    def _take(self, word: str) -> bool:
        return self._words[-1:] == [word] and bool(self._words.pop())


def _call(function: str, arguments: list[str]) -> str:
    match function, arguments:
        case "", [value]:
            return value
        case "and" | "or", [_, *_]:
            return f"({f' {function} '.join(arguments)})"
        case "not", [value]:
            return f"(not {value})"
        case "eq", [value, *others]:
            return f"({value} in [{', '.join(others)}])"
        case _, [left, right] if function in _COMPARISONS:
            return f"({left} {_COMPARISONS[function]} {right})"
        case "len", [value]:
            return f"({value} | length)"
        case "index", [value, *keys]:
            return value + "".join(f"[{key}]" for key in keys)
        case "slice", [value, *bounds] if len(bounds) <= 2:
            return f"{value}[{':'.join([*bounds, '', ''][:2])}]"
        case "print", _:
            return f"([{', '.join(f'show({each})' for each in arguments)}] | join)"
        case "println", _:
            return f"([{', '.join(f'show({each})' for each in arguments)}] | join(' ') ~ '\\n')"
        case "printf", [form, *values] if form[0] == "'":
            return _formatted(form, values)
        case "json", [value]:
            return f"json({value})"
        case "currentDate", _:
            return "strftime_now('%Y-%m-%d')"
        case "yesterdayDate", _:
            return "yesterday()"
        case "toTypeScriptType", [value]:
            return f"typescript({value})"
    raise ValueError(f"it has {function or 'a call'!s:.40} in a form that is not supported")


def _formatted(form: str, values: list[str]) -> str:
    verbs = re.findall(r"%(.)", form.replace("%%", ""))
    if len(verbs) != len(values) or not set(verbs) <= set("sdvq"):
        raise ValueError(f"it has printf {form:.40}, and only %s, %d, %v and %q are supported")
    shown = [f"{'json' if verb == 'q' else 'show'}({each})" for verb, each in zip(verbs, values, strict=True)]
    plain = re.sub("%(.)", lambda verb: verb[0] if verb[1] == "%" else "%s", form)
    return f"({plain} | format({', '.join(shown)}))"


def _text(text: str) -> str:
    return f"{{{{ {_literal(text)} }}}}" if text else ""


def _literal(text: str) -> str:
    """Double quotes stay as they are, because tool formats are detected by them."""
    escaped = text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n").replace("\r", "\\r")
    return f"'{escaped}'"
