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


class Template:
    """`text` is the YAML that is left, with a word in place of each tag that writes a value."""

    def __init__(self, source: str) -> None:
        # These hold the line numbers of tags, by the place in `text` of a line that they affect.
        self._decided_by: dict[int, int] = {}
        self._written_under: dict[int | None, int] = {}
        lines: list[str] = []
        blocks: list[int] = []
        parents: list[tuple[int, int]] = []  # The indent and place of the lines above this one.
        for place, line in enumerate(_marked("\n".join(source.splitlines())).split("\n")):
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
        return f"__erb_{'open' if depth > 0 else 'close'}_{number}__" * abs(depth)

    return _TAG.sub(mark, source)
