"""Finds which parts of a YAML file depend on its ERB, without running any Ruby."""

import re

import yaml

_TAG = re.compile(r"<%(?:(?!<%).)*?%>|<%[^\n]*", re.DOTALL)
_MARK = re.compile(r"__erb_(output|open|close)_(\d+)__")
_STRING_OR_COMMENT = re.compile(r""""[^"]*"|'[^']*'|#.*""")
# After a statement, `if` and its kind open no block.
_OPENS = re.compile(
    r"(?:^|[;=(])[ \t]*(?:if|unless|case|begin|def|(?:while|until|for)(?![^\n;]*\bdo\b))\b"
    r"|(?<![.:])\bdo\b(?!:)|\{",
    re.MULTILINE,
)
_CLOSES = re.compile(r"(?<![.:])\bend\b(?!:)|\}")
_BRANCH = re.compile(r"\s*(?:else|elsif|when|in)\b")
_INNERMOST_BLOCK = re.compile(
    r"__erb_open_(\d+)__((?:(?!__erb_(?:open|close)_).)*)__erb_close_\d+__", re.DOTALL
)
_KEY = re.compile(r"""^[ \t]*(?:"[^"\n]*"|'[^'\n]*'|[^\s"'\[{#].*?):(?:\s|$)""", re.MULTILINE)


class Template:
    """`text` is the YAML that is left, with a word in place of each tag that writes a value."""

    def __init__(self, source: str) -> None:
        # These hold the line numbers of tags, by the place in `text` of a line that they affect.
        self._decided_by: dict[int, int] = {}
        self._written_under: dict[int | None, int] = {}
        lines: list[str] = []
        blocks: list[int] = []
        parents: list[tuple[int, int]] = []  # The indent and place of the lines above this one.
        text = _with_values_joined(_marked("\n".join(source.splitlines())))
        for place, line in enumerate(text.split("\n")):
            tags = blocks[:1]
            for kind, number in _MARK.findall(line):
                if kind == "close":
                    del blocks[-1:]
                elif kind == "open":
                    blocks.append(int(number))
                    tags.append(int(number))
            line = _MARK.sub(lambda mark: mark[0] if mark[1] == "output" else "", line)
            if tags:
                self._decided_by[place] = tags[0]
            if (content := line.strip()) and not content.startswith("#"):
                indent = len(line) - len(line.lstrip())
                above = [it for it in parents if it[0] < indent]
                if (mark := _MARK.match(content)) and not re.search(r":(\s|$)", content):
                    self._written_under.setdefault(above[-1][1] if above else None, int(mark[2]))
                    line = ""
                else:
                    parents = [*above, (indent, place)]
            lines.append(line)
        self.text = "\n".join(lines)

    def is_tag(self, text: str) -> bool:
        return bool(_MARK.fullmatch(text))

    def line_under(self, key: yaml.Node | None) -> int | None:
        """The line of a tag that writes whole lines under this key, or at the top of the file."""
        return self._written_under.get(key.start_mark.line if key else None)

    def line_in(self, *nodes: yaml.Node) -> int | None:
        """The first line with a tag that has a say in these."""
        found, left, seen = list[int | None](), list(nodes), set[yaml.Node]()
        while left:
            if (node := left.pop()) in seen:  # An alias may lead back to it.
                continue
            seen.add(node)
            if isinstance(node, yaml.ScalarNode):
                found += [int(number) for _, number in _MARK.findall(node.value)]
            else:
                left += [it for m in node.value for it in (m if isinstance(m, tuple) else [m])]
            found += self._decided_by.get(node.start_mark.line), self.line_under(node)
        return min(filter(None, found), default=None)


def _marked(source: str) -> str:
    """Each tag becomes words that say what it does and which line it is on."""
    number, position = 1, 0

    def mark(tag: re.Match[str]) -> str:
        nonlocal number, position
        number, position = number + source.count("\n", position, tag.start()), tag.start()
        if tag[0].startswith("<%#"):
            return ""
        if tag[0].startswith("<%=") or not tag[0].endswith("%>"):
            return f"__erb_output_{number}__"
        code = _STRING_OR_COMMENT.sub("", tag[0][2:-2].strip("-"))
        depth = len(_OPENS.findall(code)) - len(_CLOSES.findall(code))
        if not depth and _BRANCH.match(code):  # Two branches on one line are no YAML.
            line = _line_up_to(source, tag.start())
            return "\n" + line[: len(line) - len(line.lstrip())]
        return f"__erb_{'open' if depth > 0 else 'close'}_{number}__" * abs(depth)

    return _TAG.sub(mark, source)


def _with_values_joined(text: str) -> str:
    """A block that chooses a value becomes one word, as if a single tag had written it."""

    def join(block: re.Match[str]) -> str:
        word, body = f"__erb_output_{block[1]}__", block[2]
        if not (content := body.lstrip()):
            return block[0]
        if _MARK.sub("", _line_up_to(block.string, block.start())).strip():  # As after a key.
            return block[0] if _KEY.search(body.partition("\n")[2]) else word
        if _KEY.search(body) or content.startswith(("-", "#")) or _MARK.match(content):
            return block[0]
        return body.removesuffix(content) + word

    while (joined := _INNERMOST_BLOCK.sub(join, text)) != text:
        text = joined
    return text


def _line_up_to(text: str, position: int) -> str:
    return text[text.rfind("\n", 0, position) + 1 : position]
