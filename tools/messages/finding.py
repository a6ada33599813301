"""Finds every text in the source that the canvas might show, as a template with named slots.

Any string of two words or more counts, in any module that the nodes import, unless its place shows that it is
something else. A needless translation costs little, and a missing one is seen by users.
"""

import ast
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .phrases import PHRASES

# The strings in these calls and keywords are help, patterns, logs for developers, or looked for and not said.
_SILENT_CALLS = re.compile(
    r"(re|logging)\..*|(.*\.)?(rearrange|reordered|namedtuple|cast|derive_seed|AssertionError|TypeVar|(starts|ends)with"
    r"|r?partition|r?split|remove(pre|suf)fix|option|argument|_number|Input|Output|\w+_input|list_inputs)"
)
_SILENT_KEYWORDS = {"tooltip", "description", "display_name", "placeholder", "metavar", "flag", "help"}
_SILENT_FUNCTIONS = {"define_schema", "__repr__"}
_NOT_ENGLISH = re.compile(
    r"\(\?|\[0-9|\[\^|\\[sSwd]| -> |\| None$|\w\[\[|\[\w+\[|^\W*import |^(\w+:\w+ ){3}|[\u4e00-\u9fff]"
)

# A slot holds a user's own text or an option's value if what fills it is called one of these, or if it follows
# one of these words. Any other may hold a phrase of ours.
_USERS_TEXT = re.compile(
    r"(\w+_)?(path|folders?|root|pattern|prefix|suffix|stem|prompt|caption|dataset|executable|filename|layer|keys?"
    r"|text|typed|cell|column|nearest|unused|unfilled|aside|readlink|parent|output|spare|values|alike|ours|theirs"
    r"|control|field|subjects|spacing|solver|attention|preset|mode|action|default_reward)(_name)?"
)
_BEFORE_USERS_TEXT = ('"', "\u201c", "the column ", "column called ", "he reward ", "the type ")
# Here the slots of these names quote a user's file, in words that may be spelt like one of ours.
_QUOTING = {
    "h3/pipeline/remake/one_shot.py": {"shown"},
    "h3/request/prompts.py": {"flag", "section"},
    "h3/request/shot_list.py": {"name"},
    "h3/training/data/prompts.py": {"kind", "others", "found"},
    "h3/training/data/row_media.py": {"kind"},
    "h3/training/grpo/rewards.py": {"name", "names"},
    "h3/weights/formats.py": {"name"},
}
# And here a path may be our own name for a list that was typed into a node.
_NOT_QUOTING = {"h3/base/records.py": {"path", "path_name"}}
_BETTER_NAMES = {"len": "count", "opening": "prompt", "tagged": "prompt"}
_PASSING_ON = {"join", "str", "float", "int", "abs", "list", "sorted", "round", "max", "min", "upper", "lower"}
_FORMAT_FIELD = re.compile(r"\{(\w*)(?:[:!][^{}\"]*)?\}")


class Slot(NamedTuple):
    name: str
    is_verbatim: bool = False


class Message(NamedTuple):
    english: str
    verbatim: frozenset[str]
    source: str


Parts = tuple[str | Slot, ...]


def find_messages(root: Path) -> list[Message]:
    """Lists the pack's messages. Two that differ only in their slots' names are one, as they look alike."""
    found = [(parts, "tools/messages/phrases.py") for phrase in PHRASES for parts in _format_parts(phrase)]
    for path, tree in _modules_behind_the_nodes(root):
        source = path.relative_to(root).as_posix()
        for parts in templates_in(tree):
            names = {part.name for part in parts if isinstance(part, Slot) and part.is_verbatim}
            names = (names | _QUOTING.get(source, set())) - _NOT_QUOTING.get(source, set())
            found.append((_with_verbatim(parts, names), source))
    distinct: dict[tuple[str | None, ...], tuple[Parts, str]] = {}
    for parts, source in found:
        looks = tuple(part if isinstance(part, str) else None for part in parts)
        first, source = distinct.get(looks, (parts, source))
        distinct[looks] = tuple(map(_merged, first, parts)), source
    return [_message(parts, source) for parts, source in distinct.values()]


def _with_verbatim(parts: Parts, names: set[str]) -> Parts:
    return tuple(Slot(part.name, part.name in names) if isinstance(part, Slot) else part for part in parts)


def _merged(first: str | Slot, other: str | Slot) -> str | Slot:
    if isinstance(first, Slot) and isinstance(other, Slot):
        return Slot(first.name, first.is_verbatim and other.is_verbatim)
    return first


def _modules_behind_the_nodes(root: Path) -> list[tuple[Path, ast.Module]]:
    trees: dict[Path, ast.Module] = {}
    waiting = list((root / "nodes").rglob("*.py"))
    while waiting:
        path = waiting.pop()
        if path in trees or not path.is_file():
            continue
        trees[path] = ast.parse(path.read_bytes())
        for node in ast.walk(trees[path]):
            if isinstance(node, ast.ImportFrom) and node.level:
                source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                waiting += [source.with_suffix(".py"), source / "__init__.py"]
                waiting += [source / f"{alias.name}.py" for alias in node.names if alias.name.islower()]
    return [(path, trees[path]) for path in sorted(trees, key=Path.as_posix)]


def templates_in(node: ast.AST) -> Iterator[Parts]:
    """Yields the templates of the messages in a piece of source, a line at a time."""
    if isinstance(node, ast.JoinedStr | ast.Constant):
        for parts in _alternatives(node):
            yield from filter(_is_message, _lines(parts))
        for value in getattr(node, "values", ()):
            if isinstance(value, ast.FormattedValue) and not _is_a_choice_of_words(value.value):
                yield from templates_in(value.value)
        return
    for child in _speaking_children(node):
        yield from templates_in(child)


def _speaking_children(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
        return []
    if isinstance(node, ast.Compare):
        return [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.Constant)]
    if isinstance(node, ast.FunctionDef) and node.name in _SILENT_FUNCTIONS:
        return []
    if isinstance(node, ast.keyword) and node.arg in _SILENT_KEYWORDS:
        return []
    if isinstance(node, ast.Call) and _SILENT_CALLS.fullmatch(ast.unparse(node.func)):
        return [node.func, *node.keywords]
    return list(ast.iter_child_nodes(node))


def _is_a_choice_of_words(node: ast.expr) -> bool:
    if isinstance(node, ast.BoolOp):
        return any(map(_is_text, node.values))
    return isinstance(node, ast.IfExp) and any(map(_is_text, (node.body, node.orelse)))


def _is_text(node: ast.expr) -> bool:
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


def _alternatives(node: ast.expr) -> list[Parts]:
    """Lists what an expression can read as. A choice within a sentence gives whole sentences to translate."""
    if isinstance(node, ast.Constant):
        return _format_parts(node.value) if isinstance(node.value, str) else []
    if isinstance(node, ast.JoinedStr):
        choices = [
            [(str(each.value),)] if isinstance(each, ast.Constant) else _alternatives(each)
            for each in node.values
        ]
        return [sum(parts, ()) for parts in itertools.product(*choices)]
    if isinstance(node, ast.FormattedValue):
        if node.conversion == ord("r"):
            return [(Slot(_name_of(node.value), True),)]
        return _alternatives(node.value) or [(Slot("value"),)]
    if isinstance(node, ast.IfExp) and _is_a_choice_of_words(node):
        return _alternatives(node.body) + _alternatives(node.orelse)
    if isinstance(node, ast.BoolOp) and _is_a_choice_of_words(node):
        return [parts for each in node.values for parts in _alternatives(each)]
    name = _name_of(node)
    if name == "some_of":
        return [(Slot("names", True),), (Slot("names", True), " and ", Slot("count"), " more")]
    return [(Slot(name, bool(_USERS_TEXT.fullmatch(name))),)]


def _format_parts(text: str) -> list[Parts]:
    """Reads a plain string, which may be one for `str.format`."""
    parts: list[str | Slot] = []
    for index, piece in enumerate(_FORMAT_FIELD.split(text)):
        parts.append(Slot(piece or "value", bool(_USERS_TEXT.fullmatch(piece))) if index % 2 else piece)
    return [tuple(parts)]


def _name_of(node: ast.expr) -> str:
    """Names a slot after what fills it."""
    match node:
        case ast.Name(id=name):
            name = name.strip("_").lower()
            return _BETTER_NAMES.get(name, name)
        case ast.Attribute(value=owner, attr="name") if _name_of(owner) != "self":
            return f"{_name_of(owner)}_name"
        case ast.Attribute(attr=name):
            return name.strip("_").lower()
        case ast.Subscript(slice=ast.Constant(value=str(name))) if name.isidentifier():
            return name
        case ast.Call(func=function, args=[first, *_]) if _name_of(function) in _PASSING_ON:
            return _name_of(first)
        case ast.Call(func=function):
            return _name_of(function)
        case ast.Subscript(value=inner) | ast.BinOp(left=inner) | ast.BoolOp(values=[inner, *_]):
            return _name_of(inner)
    return "value"


def _lines(parts: Parts) -> Iterator[Parts]:
    """Splits a template at its line breaks, and tidies each line into words and slots by turns."""
    lines: list[list[str | Slot]] = [[""]]
    for part in parts:
        if isinstance(part, Slot):
            is_users = str(lines[-1][-1]).endswith(_BEFORE_USERS_TEXT)
            lines[-1] += [Slot(part.name or "value", part.is_verbatim or is_users), ""]
        else:
            first, *others = part.split("\n")
            lines[-1][-1] = f"{lines[-1][-1]}{first}"
            lines += [[other] for other in others]
    if _NOT_ENGLISH.search("".join(part for part in parts if isinstance(part, str))):
        return
    for line in lines:
        line[0] = str(line[0]).lstrip()
        line[-1] = str(line[-1]).rstrip()
        yield tuple(line)


def _is_message(parts: Parts) -> bool:
    sample = "".join(part if isinstance(part, str) else "0" for part in parts)
    return " " in sample and bool(re.search("[A-Za-z]", sample))


def _message(parts: Parts, source: str) -> Message:
    english, names, verbatim = "", [], set()
    for part in parts:
        if isinstance(part, str):
            english += part.replace("{", "{{").replace("}", "}}")
            continue
        names.append(part.name)
        name = part.name if names.count(part.name) == 1 else f"{part.name}_{names.count(part.name)}"
        english += f"{{{name}}}"
        if part.is_verbatim:
            verbatim.add(name)
    return Message(english, frozenset(verbatim), source)
