"""Which characters this machine's fonts cannot draw. Typst and Vega draw a box for them, and say nothing."""

import json
import unicodedata

_MOST_SHOWN = 12
_SAMPLE = b"#for character in json(bytes(sys.inputs.characters)) { par(character) }"


def missing_glyphs(text: str) -> list[str]:
    """A note that names them, if there are any. PDF/A forbids a missing glyph, so a sample in that form finds each."""
    import typst

    characters = [character for character in dict.fromkeys(text) if _needs_checking(character)]
    if not characters:
        return []
    try:
        typst.compile(_SAMPLE, sys_inputs={"characters": json.dumps(characters)}, pdf_standards="a-2b", timestamp=0)
    except typst.TypstError as error:
        missing = [character for character in characters if character in error.diagnostic]
    else:
        return []
    if not missing:
        return []
    return [
        f"No font on this machine has {len(missing)} of the characters ({' '.join(missing[:_MOST_SHOWN])}), so they "
        "show as boxes. Install a font that has them, such as Noto. Word and HTML files use the reader's own fonts"
    ]


def _needs_checking(character: str) -> bool:
    """Whether it is a letter, digit, punctuation mark or symbol that some fonts lack."""
    is_box_drawing = "─" <= character <= "╿"  # Typst has these built in, and draws its own messages with them.
    return not character.isascii() and not is_box_drawing and unicodedata.category(character)[0] in "LNPS"
