"""Text from traces, models and engines, made safe for a terminal."""

# Control characters become their visible Unicode pictures, so that escape sequences stay text.
_VISIBLE = {code: 0x2400 + code for code in range(0x20)} | {0x7F: 0x2421}
# C1 controls, line separators and bidirectional overrides have no pictures.
_VISIBLE |= dict.fromkeys([*range(0x80, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A)], 0xFFFD)


def printable(text: str) -> str:
    """One line: newlines and tabs become visible too."""
    return text.translate(_VISIBLE)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
