"""Makes a user's name safe to print, and to encode."""


def printable(text: str) -> str:
    """Escapes the characters that do not print, such as lone surrogates, as `repr` does."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
